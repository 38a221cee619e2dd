"""A row's bits depend on that row, and on the rows that it sees."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from replaycert import BadInput
from replaycert.certs.protocol import PRECISIONS
from replaycert.engine import known_answers
from replaycert.engine.known_answers import KNOWN_ANSWERS, answers, sample
from replaycert.engine.loading import load
from replaycert.kernels.cpu.library import CpuLibrary
from replaycert.kernels.cpu.target import chosen_target
from replaycert.kernels.program import CacheSpec
from replaycert.model.source import ModelSource
from tests.bits import flushes_denormals, flushing_denormals, same_bits, threads
from tests.kernels import bench

ROWS, WIDTH = 61, 1203
KERNELS = {
    "matmul": lambda library: bench.operator(
        library, "linear", WIDTH, 131, torch.from_numpy(sample(131, WIDTH, seed=1)).bfloat16()
    ),
    "silu": lambda library: bench.operator(library, "function", WIDTH, name="silu"),
    "sum": lambda library: bench.operator(library, "sum", WIDTH, 1, index=WIDTH),
    "attention": lambda library: bench.attention(library, 3, CacheSpec(3, 90, 41), 0.01, 5.0),
}


@pytest.fixture(params=PRECISIONS)
def precision(request):
    return request.param


@pytest.fixture
def rows():
    return sample(ROWS, WIDTH)


@pytest.mark.parametrize("name", ["matmul", "silu", "sum"])
def test_alone_and_beside_other_rows(name, rows, precision, library):
    kernel = KERNELS[name](library)
    together = kernel(rows, precision)
    for size in (1, 2, 5, 14, 33):
        parts = [kernel(rows[start : start + size], precision) for start in range(0, ROWS, size)]
        assert same_bits(np.concatenate(parts), together)


def test_a_logsumexp_alone_and_beside_other_rows(rows, library):
    alone = [library.logsumexp(row[None]) for row in rows]
    assert same_bits(np.concatenate(alone), library.logsumexp(rows))


@pytest.mark.parametrize("name", KERNELS)
def test_beside_other_sequences_in_both_precisions(name, rows, library):
    kernel = KERNELS[name](library)
    asked = [kernel.rows(rows[start:], p) for start in (0, 30, 60) for p in PRECISIONS]
    for each, together in zip(asked, kernel.run(*asked), strict=True):
        assert same_bits(together.logits, kernel.run(each)[0].logits)


@pytest.mark.parametrize("name", KERNELS)
def test_on_any_number_of_threads(name, rows, precision, library):
    kernel = KERNELS[name](library)
    alone = kernel(rows, precision)
    for count in (2, 3):
        assert same_bits(kernel(rows, precision, count), alone)
        assert same_bits(kernel(rows[:1], precision, count), alone[:1])


@pytest.mark.parametrize("name", KERNELS)
def test_from_python_threads_at_once(name, rows, precision, library):
    def first(count):
        return KERNELS[name](library)(rows[:count], precision)

    expected, counts = first(ROWS), range(1, ROWS, 6)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(first, counts))
    assert all(map(same_bits, results, (expected[:count] for count in counts)))


def test_rows_that_a_row_does_not_see_change_nothing(rows, precision, library):
    attend, seen = KERNELS["attention"](library), np.flatnonzero(sample(ROWS, seed=1) > 0)
    parents = [int(max(seen[seen < row], default=-1)) for row in range(ROWS)]
    assert same_bits(attend(rows, precision, parents=parents)[seen], attend(rows[seen], precision))


@pytest.mark.parametrize("count", [1, 2])
def test_flushing_denormals_changes_no_bit_and_is_restored(count, library):
    faint, halve = sample(ROWS, 5) * np.float32(2.0**-130), torch.eye(5) / 2
    linear = bench.operator(library, "linear", 5, 5, halve)
    with threads(count), flushing_denormals():
        assert flushes_denormals()
        assert answers(library) == KNOWN_ANSWERS
        halved = linear(faint, threads=count)
        assert flushes_denormals()
    assert not flushes_denormals()
    assert same_bits(halved, faint / 2)


def test_the_known_answers_show_flushed_denormals(library, monkeypatch):
    monkeypatch.setattr(library, "standard_rounding", nullcontext)
    with flushing_denormals():
        assert answers(library)["torch"] != KNOWN_ANSWERS["torch"]


def test_a_machine_that_fails_the_known_answers_is_refused(model, library, monkeypatch):
    faulty = CpuLibrary(chosen_target())
    faulty.logsumexp = lambda rows: np.nextafter(library.logsumexp(rows), np.float32(1e9))
    monkeypatch.setattr(known_answers, "library", lambda: faulty)
    for _ in range(2):  # a refusal is not remembered as a check that was made
        with pytest.raises(BadInput, match=r"known answers \(elementwise\)"):
            load(ModelSource(model))
    monkeypatch.setenv("REPLAYCERT_MATMUL", "stock")
    assert load(ModelSource(model)).kernels == "stock"


def test_without_torchs_thread_pool_one_thread_gives_the_answers(monkeypatch):
    own = ctypes.CDLL
    with monkeypatch.context() as patch:
        patch.setattr(ctypes, "CDLL", lambda path: SimpleNamespace() if path else own(path))
        library = CpuLibrary(chosen_target())
    with threads(2):
        assert answers(library) == KNOWN_ANSWERS


def test_an_unknown_cpu_setting_is_refused(monkeypatch):
    monkeypatch.setenv("REPLAYCERT_CPU", "quick")
    with pytest.raises(BadInput, match="REPLAYCERT_CPU"):
        chosen_target()
