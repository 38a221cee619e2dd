"""No acknowledged run is lost, and the store verifies afterwards. The checks are in crashing.py."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def crash(how, folder, *work, **environment):
    command = [sys.executable, "-m", "tests.audit.crashing", how, folder, *work]
    done = subprocess.run(
        command, cwd=HERE.parents[1], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return map(int, done.stdout.split())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs LD_PRELOAD")
@pytest.mark.parametrize("how", ["kill", "full disk"])
@pytest.mark.parametrize(
    ("work", "writes"), [("run", 100), ("rotation", 20), ("backup", 20), ("erasure", 100)]
)
def test_a_fault_at_each_write(work, writes, how, tmp_path):
    shim = tmp_path / "fault.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, HERE / "fault.c", "-ldl"], check=True)
    points, interrupted = crash(how, tmp_path, work, LD_PRELOAD=str(shim))
    assert points > writes
    assert interrupted > 0


@pytest.mark.slow
def test_200_kills_at_random_moments(store):
    acknowledged, interrupted = crash("random", store)
    assert acknowledged > 0
    assert interrupted > 0
