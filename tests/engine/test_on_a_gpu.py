"""`--device cuda`, with the emulator for a card."""

import gc
import sys
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
import torch

from replaycert import BadInput, Runtime, verify_log
from replaycert.certs.protocol import PRECISIONS
from replaycert.engine import known_gpu_answers, scheduler
from replaycert.engine.known_answers import sample
from replaycert.engine.loading import load
from replaycert.engine.rows import Context, Gradient, Rows, Site, Write
from replaycert.kernels.cpu.library import library
from replaycert.kernels.gpu import attention, attention_gradient, buffer, matmul
from replaycert.kernels.gpu.device import DeviceFault
from replaycert.kernels.gpu.emulator import Emulator
from replaycert.kernels.gpu.rows import RUN_ROWS
from replaycert.kernels.gpu.stage import LIST_MEMBERS
from replaycert.model.source import ModelSource
from tests import gpu_check, raw_bits
from tests.bits import same_bits
from tests.cells import EASY_FLAGS, GIVEN
from tests.emulated import as_the_gpu, shared_emulator
from tests.engine.asking import run
from tests.engine.test_recorded_bits import assert_recorded

HIDDEN = 64
IDS = list(range(100, 121))


@pytest.fixture(autouse=True)
def gpu():
    with as_the_gpu(shared_emulator()):
        yield shared_emulator()


@pytest.fixture
def own_gpu():
    """No other test's memory is freed on it meanwhile."""
    device = Emulator(capacity=2**26)
    with as_the_gpu(device):
        known_gpu_answers.checked_gpu(0)
        gc.collect()
        yield device


@pytest.fixture
def small(model_of):
    return model_of("qwen3", hidden_size=HIDDEN, saved_as=torch.bfloat16)


@pytest.fixture
def on_gpu(small):
    with closing(load(ModelSource(small, device="cuda"))) as engine:
        yield engine


@pytest.fixture
def on_cpu(small):
    with closing(load(ModelSource(small))) as engine:
        yield engine


def spoil(gpu, address):
    byte = np.zeros(1, np.uint8)
    gpu.download(address, byte)
    gpu.upload(address, byte ^ 1)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_a_tiny_model_gives_its_recorded_bits(family, gpu):
    before = gpu.launches
    assert_recorded(raw_bits.measure([family], lengths=["short"], device="cuda"))
    assert gpu.launches > before


@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")], ids="-".join)
@pytest.mark.parametrize("name", gpu_check.RUNS)
def test_each_device_commits_and_replays_the_others_runs(name, devices, store, tmp_path):
    model = gpu_check.save_model(tmp_path / "model")
    assert gpu_check.crossing(model, store, name, *devices) is None


def test_the_commands_take_the_device(cli, model, store, gpu):
    before = gpu.launches
    assert cli("run", *EASY_FLAGS, "--model", model, "--device", "cuda").code == 0
    assert gpu.launches > before
    assert verify_log(store, replay=True).replayed == {"exact": 1}


def test_the_check_prints_each_figure_and_fails_on_other_bits(monkeypatch, capsys):
    monkeypatch.setattr(raw_bits, "FAMILIES", {"llama": raw_bits.FAMILIES["llama"]})
    monkeypatch.setattr(raw_bits, "SAVED_AS", {"llama": torch.float16})
    monkeypatch.setattr(gpu_check, "silence_loading", lambda: None)
    monkeypatch.setattr(sys, "argv", ["", "--emulator", "--parts", "bits", "benchmark"])
    with pytest.raises(SystemExit, match="1"):
        gpu_check.main()
    printed = capsys.readouterr().out
    assert "FAILED llama's" in printed
    assert printed.count("; target: at ") == 5


def test_rows_that_are_cut_into_passes_get_their_writes_captures_and_gradients(
    on_gpu, on_cpu, monkeypatch
):
    monkeypatch.setattr(scheduler, "ROWS_ALONE", 1)
    monkeypatch.setattr(scheduler, "LEAST_SHARE", 5)
    write = Write(Site(1), [20, 2, 11, 3], sample(4, HIDDEN) / 100)
    asked = {"captures": [Site(2), Site(3)], "logits_from": 8, "logits_of": np.array([3, 130])}
    rows = Rows(Context("bf16"), IDS, writes=[write], differentiable=True, **asked)
    [found], [expected] = on_gpu.client().run(rows), on_cpu.client().run(rows)
    assert same_bits(found.logits, expected.logits)
    assert all(same_bits(found.captured[site], expected.captured[site]) for site in rows.captures)
    assert found.fired == [1]
    given = sample(*found.logits.shape)
    [[pulled]] = on_gpu.client().pull_back(Gradient(found, given))
    [[slope]] = on_cpu.client().pull_back(Gradient(expected, given))
    assert slope.any(axis=1).all()
    assert np.allclose(pulled, slope, atol=1e-4 * np.abs(slope).max())


def test_a_pass_has_few_transfers_and_brings_back_only_the_rows_asked_for(on_gpu, gpu, monkeypatch):
    write = Write(Site(1), [20], sample(HIDDEN) / 100)
    rows = [Rows(Context(p), IDS, writes=[write], logits_from=20) for p in PRECISIONS]
    on_gpu.client().run(*rows)
    sizes = {"upload": [], "download": []}

    def counted(name, transfer):
        return lambda address, array: (sizes[name].append(array.nbytes), transfer(address, array))

    for name in sizes:
        monkeypatch.setattr(gpu, name, counted(name, getattr(gpu, name)))
    on_gpu.client().run(*rows)
    assert len(sizes["upload"]) <= 2  # its rows, and all that they point to
    [received] = sizes["download"]
    assert received < 3 * 4 * on_gpu.tokens.vocabulary


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_snapshot_has_the_cpus_digest_and_a_rehash_sees_a_write(precision, on_gpu, on_cpu, gpu):
    ours, theirs = (
        run(each, IDS * 6, precision, keeps=True, logits_from=126).kept for each in (on_gpu, on_cpu)
    )
    digest = on_gpu.backend.seal(ours)
    assert digest == on_cpu.backend.seal(theirs) == on_gpu.backend.inspect(ours, rehashes=True)
    spoil(gpu, ours.cache.blocks[-1].address)
    assert on_gpu.backend.inspect(ours, rehashes=True) != digest


@pytest.mark.parametrize("part", ["the end of a matrix", "the constants"])
def test_the_recheck_reads_the_devices_memory(part, small, gpu, monkeypatch):
    monkeypatch.setattr(buffer, "BYTES_AT_ONCE", 1000)
    with Runtime(small, device="cuda") as runtime:
        assert runtime.recheck()
        backend = runtime._engine.backend
        matrix, constants = backend.panels[-1].bf16, backend.tapes["bf16"].plain.constants_at
        spoil(gpu, constants if part == "the constants" else matrix.address + matrix.size - 1)
        assert not runtime.recheck()
        assert runtime.run(GIVEN).status == "failed_closed"


def test_the_device_holds_one_bf16_copy_sizes_the_kv_cache_and_gets_all_back(small, own_gpu):
    before, source = own_gpu.free_bytes(), ModelSource(small, device="cuda")
    engine = load(source, cache_bytes=0)
    assert all(each.fp32 is each.bf16 for each in engine.backend.panels)
    held = sum(each.size for each in {both.bf16 for both in engine.backend.panels})
    assert held == pytest.approx(source.weight_bytes("portable"), rel=0.1)
    assert engine.scheduler.capacity == pytest.approx((before - held) / 2, abs=2**20)
    run(engine, IDS, keeps=True)
    engine.close()
    del engine
    gc.collect()
    assert own_gpu.free_bytes() == before == own_gpu.total_bytes()


def test_a_model_that_is_too_large_for_the_device_is_refused(small):
    with as_the_gpu(Emulator(capacity=1000)), pytest.raises(BadInput, match=r"too large.*cuda has"):
        ModelSource(small, device="cuda")


def test_keys_that_are_too_wide_are_refused_as_the_model_loads(small, on_cpu, monkeypatch):
    """The CPU has left its program on disk, so no pass of admission would find them."""
    known_gpu_answers.checked_gpu(0)
    monkeypatch.setattr(attention, "WIDEST_HEAD", 2)
    with pytest.raises(BadInput, match=r"keys at most 2 wide.*REPLAYCERT_MATMUL=stock"):
        load(ModelSource(small, device="cuda"))


def test_a_run_that_finds_the_device_full_abstains_and_the_next_commits(small, own_gpu):
    cell = {"prompt": "the sky is", "rule": {"any_text": True, "max_tokens": 2}}
    with Runtime(small, device="cuda") as runtime:
        runtime.load()
        gc.collect()
        ballast = buffer.Buffer(own_gpu, own_gpu.free_bytes())
        assert runtime.run(cell).reason == "memory"
        del ballast
        assert runtime.run(cell).status == "committed"


def test_the_known_answers_come_from_every_kernel(gpu):
    modules = attention, attention_gradient, matmul
    every = {LIST_MEMBERS, RUN_ROWS}.union(*(module.KERNELS for module in modules))
    with mock.patch.object(gpu, "launch", wraps=gpu.launch) as launch:
        assert all(known_gpu_answers._verdicts(gpu, library()).values())
    assert {call.args[0].kernel for call in launch.call_args_list} == every


class Faulty(Emulator):
    def launch(self, launch):
        raise DeviceFault("an illegal address")


class Inexact(Emulator):
    def download(self, address, array):
        super().download(address, array)
        array.reshape(-1).view(np.uint8)[0] ^= 1


@pytest.mark.parametrize(("kind", "said"), [(Faulty, "illegal address"), (Inexact, "elementwise")])
def test_a_device_that_fails_the_known_answers_is_refused(kind, said, small):
    with as_the_gpu(kind()), pytest.raises(BadInput, match=f"{said}.*REPLAYCERT_MATMUL=stock"):
        load(ModelSource(small, device="cuda"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch would run it")
def test_a_stock_certificate_and_a_model_that_does_not_trace_go_to_torch(
    small, model_of, monkeypatch
):
    with monkeypatch.context() as patch, Runtime(small) as runtime:
        patch.setenv("REPLAYCERT_MATMUL", "stock")
        run_id = runtime.certify(
            {"prompt": "the sky is", "rule": {"any_text": True, "max_tokens": 2}}
        ).run_id
    said = "stock kernels need the device cuda"
    with Runtime(small, device="cuda") as runtime, pytest.raises(BadInput, match=said):
        runtime.commit(run_id)
    with pytest.raises(BadInput, match=said):
        load(ModelSource(model_of("bloom"), device="cuda"))
