"""Keys, values and logits have the recorded bits, whatever the CPU and the threads."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite import binding

from replaycert import Runtime, verify_log
from tests import raw_bits
from tests.bits import threads
from tests.cells import EASY

GENERIC = {"REPLAYCERT_CPU": "generic", "ATEN_CPU_CAPABILITY": "default"}
AVX2 = {"REPLAYCERT_CPU": "avx2", "ATEN_CPU_CAPABILITY": "avx2"}
ASLEEP = {"OMP_WAIT_POLICY": "passive"}  # on a busy machine, threads that spin take minutes
HAS_AVX2 = all(map(binding.get_host_cpu_features().get, ("avx2", "fma")))


def assert_recorded(measured):
    found, recorded = dict(measured), raw_bits.recorded()
    assert found
    assert found == {case: recorded[case] for case in found}


@pytest.mark.parametrize("family", raw_bits.FAMILIES)
def test_alone_on_one_thread(family):
    with threads(1):
        assert_recorded(raw_bits.measure([family]))


@pytest.mark.real_model
@pytest.mark.parametrize("name", ["gpt2", "SmolLM2-135M-Instruct"])
def test_a_real_model(name):
    assert_recorded(raw_bits.measure(real_models=[name]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "count"),
    [
        pytest.param({}, 2, id="native"),
        pytest.param(GENERIC, 1, id="generic"),
        pytest.param(AVX2, 2, id="avx2", marks=pytest.mark.skipif(not HAS_AVX2, reason="no AVX2")),
    ],
)
def test_in_another_process(settings, count, request):
    command = sys.executable, "-m", "tests.raw_bits", "--threads", str(count)
    command += "--lengths", "short", "middling"
    done = subprocess.run(
        command,
        cwd=request.config.rootpath,
        env=os.environ | ASLEEP | settings,
        capture_output=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(b"same") == len(raw_bits.FAMILIES) * 2 * 6


def test_the_script_fails_on_other_bits(monkeypatch, capsys):
    monkeypatch.setattr(raw_bits, "SAVED_AS", {"llama": raw_bits.torch.float16})
    monkeypatch.setattr(sys, "argv", ["", "--families", "llama", "--lengths", "short"])
    monkeypatch.setattr(raw_bits, "silence_loading", lambda: None)
    with pytest.raises(SystemExit, match="1"):
        raw_bits.main()
    assert "DIFFERS" in capsys.readouterr().out


@pytest.mark.slow
def test_a_certificate_commits_on_another_cpu_and_thread_count(model, store):
    with threads(1), Runtime(model) as runtime:
        run_id = runtime.certify(EASY).run_id
    command = (
        Path(sys.executable).with_name("replaycert"),
        "commit",
        run_id,
        "--more",
        "3",
        "--json",
    )
    settings = os.environ | ASLEEP | GENERIC | {"OMP_NUM_THREADS": "2"}
    done = subprocess.run(command, env=settings, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["status"] == "committed"
    assert verify_log(store, replay=True).replayed == {"exact": 1}
