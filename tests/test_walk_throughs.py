"""Each user's page, run as they would run it."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.real_model


def follow(page, folder):
    """Every block of shell and of Python, in order, in one shell. Returns what they print."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        text = (ROOT / "docs" / page).read_text("utf-8").replace("8765", str(free.getsockname()[1]))
    blocks = re.findall(r"^```(sh|py)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    script = "".join(
        code if kind == "sh" else f"python - <<'PY'\n{code}PY\n" for kind, code in blocks
    )
    (folder / "examples").symlink_to(ROOT / "examples")
    settings = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "no_proxy": "127.0.0.1",
    }
    with (folder / "printed").open("w") as printed:
        shell = subprocess.Popen(
            ["bash", "-e", "-c", script],
            cwd=folder,
            env=os.environ | settings,
            stdout=printed,
            start_new_session=True,
        )
    try:
        assert shell.wait() == 0, (folder / "printed").read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    return (folder / "printed").read_text("utf-8")


def test_an_engineer_gets_a_reply_that_keeps_the_policy(tmp_path):
    reply, provenance = follow("for-engineers.md", tmp_path).split("{'status'")
    assert "paris" not in reply.lower()
    assert provenance.startswith(": 'committed', 'source': 'model'")
    assert "«" in provenance


def test_a_researcher_gets_a_curve_and_a_vector_that_passes(tmp_path):
    printed = follow("for-researchers.md", tmp_path)
    assert "12 of 12 answers flipped" in printed
    assert list((tmp_path / "flips/plots").glob("*.svg"))
    assert printed.splitlines()[-1].startswith("No")


def test_an_auditor_gets_a_page_and_an_exact_replay(tmp_path):
    printed = follow("for-auditors.md", tmp_path)
    assert re.findall(r"\d exact", printed) == ["2 exact", "1 exact", "1 exact"]
    assert "complete only up to its checkpoint" in printed
    assert "(50%) would have been caught with a chance of at least 50.0%" in printed
    assert "Is the sky green?" in (tmp_path / "evidence.html").read_text("utf-8")
