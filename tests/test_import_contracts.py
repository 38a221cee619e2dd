"""The contracts in pyproject.toml catch a cycle, wherever its imports stand."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LINT = "from importlinter.cli import lint_imports_command; lint_imports_command()"
CLOSING = {
    "in a function": ("no-cycle", "def late():\n    from replaycert.model.masks import planted"),
    "for types": ("no-cycle", "if TYPE_CHECKING:\n    from replaycert.model.masks import planted"),
    "through the package": ("no-public-api", "from replaycert import Runtime"),
}


@pytest.mark.parametrize(("contract", "closing"), CLOSING.values(), ids=CLOSING)
def test_a_planted_cycle_breaks_its_contract(contract, closing, tmp_path):
    skipped = shutil.ignore_patterns("__pycache__")
    masks = (
        shutil.copytree(ROOT / "src", tmp_path / "src", ignore=skipped) / "replaycert/model/masks"
    )
    (masks / "planted.py").write_text("from replaycert.model.masks import planted_too")
    (masks / "planted_too.py").write_text(closing)
    options = "--config", ROOT / "pyproject.toml", "--contract", contract, "--no-cache"
    linted = subprocess.run(
        [sys.executable, "-c", LINT, *options],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "src"), "COLUMNS": "200"},
        capture_output=True,
        text=True,
    )
    assert linted.returncode == 1
    assert "planted" in linted.stdout.partition("Broken contracts")[2]
