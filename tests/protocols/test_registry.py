"""A study is one package and one line of registration."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from replaycert.protocols.registry import COMMANDS, STUDIES

SOURCE = Path(__file__).parents[2] / "src/replaycert"


@pytest.mark.parametrize("folder", ["verify", "audit", "protocols/frame"])
def test_the_verifier_and_the_frame_name_no_study(folder):
    naming = re.compile(rf"""(protocols\.|["'])({"|".join(STUDIES)})\b|P3C""")
    found = [
        path.name for path in (SOURCE / folder).glob("*.py") if naming.search(path.read_text())
    ]
    assert found == []


def test_the_help_lists_the_studies_and_imports_none():
    script = """
import sys
from replaycert.cli.main import replaycert
for words in ["--help"], ["study", "--help"]:
    replaycert.main(words, standalone_mode=False)
print([name for name in sys.modules if name.startswith("replaycert.protocols.frame")])
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert all(listing.summary in " ".join(printed.split()) for listing in COMMANDS.values())
    assert printed.endswith("[]\n")


@pytest.mark.slow
def test_a_new_study_runs_and_verifies(model, store, tmp_path):
    source = shutil.copytree(SOURCE, tmp_path / "replaycert")
    shutil.copytree(Path(__file__).parent / "example_study", source / "protocols/surprise")
    registry = source / "protocols/registry.py"
    listed = 'COMMANDS = {"study surprise": Listing("surprise.study.surprise", ""),'
    registry.write_text(registry.read_text().replace("COMMANDS = {", listed))

    def command(*arguments, path=tmp_path):
        script = "from replaycert.cli.main import main; main()"
        done = subprocess.run(
            [sys.executable, "-c", script, *arguments, "--json"],
            env=os.environ | {"PYTHONPATH": str(path)},
            capture_output=True,
            text=True,
        )
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    report = command("study", "surprise", "the sky is", "grey", "--model", model)
    assert report["status"] == "pass"
    assert -3 < report["score"] < 0
    [found] = command("verify", store)["studies"]
    assert (found["kind"], found["status"]) == ("surprise", "pass")
    assert "newer release" in command("verify", store, path=SOURCE.parent)["error"]
