"""A row's bits depend on that row alone."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from replaycert.kernels.attention import Scoring, Visibility, attend
from replaycert.kernels.known_answers import KNOWN_ANSWERS, answers, sample
from replaycert.kernels.library import Library
from replaycert.kernels.native.target import chosen_target

from replaycert import BadInput
from replaycert.kernels import functions, known_answers, matrix
from replaycert.kernels import library as library_module
from replaycert.model.source import ModelSource
from tests.bits import flushes_denormals, flushing_denormals, same_bits, threads

ROWS, WIDTH = 61, 1203  # enough numbers for every kernel to use its threads


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def dtype(request):
    return request.param


@pytest.fixture(params=["matmul", "attention", "silu", "logsumexp", "sum", "rms_norm"])
def kernel(request, dtype, library):
    """A function of [rows, WIDTH], with a result for each row."""
    panels = matrix.to_panels(library, sample(131, WIDTH, seed=1), torch.bfloat16, matrix.Arena())
    keys, values = (sample(2, 1, 1, 23, WIDTH // 3, seed=2) / 8).to(dtype)
    weight, form = sample(WIDTH, seed=3).to(dtype), functions.NormForm(1e-5, 0.0, True)

    def attention(rows):
        queries = rows.view(1, len(rows), 3, -1).transpose(1, 2)
        return attend(library, queries, keys, values, Scoring(Visibility(rows[:, :23] > 0), 0.1, 5))

    return {
        "matmul": lambda rows: matrix.linear(library, rows, panels, 131, None),
        "attention": lambda rows: attention(rows)[0],
        "silu": lambda rows: functions.elementwise(library, "silu", rows),
        "logsumexp": lambda rows: functions.reduce(library, "logsumexp", rows),
        "sum": lambda rows: functions.reduce(library, "sum", rows),
        "rms_norm": lambda rows: functions.rms_norm(library, rows, weight, form),
    }[request.param]


@pytest.fixture
def rows(dtype):
    return sample(ROWS, WIDTH).to(dtype)


def test_alone_and_beside_other_rows(kernel, rows):
    together = kernel(rows)
    for size in (1, 2, 5, 14, 33):
        assert same_bits(torch.cat([kernel(part) for part in rows.split(size)]), together)


def test_on_one_thread_and_on_two(kernel, rows, library):
    with threads(1):
        alone = kernel(rows)
    with threads(2):
        assert library.threads() == 2
        assert same_bits(kernel(rows), alone)
        assert same_bits(kernel(rows[:1]), alone[:1])


def test_from_python_threads_at_once(kernel, rows):
    expected, starts = kernel(rows), range(0, ROWS, 2)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda start: kernel(rows[start:]), starts))
    assert all(map(same_bits, results, (expected[start:] for start in starts)))


def test_columns_that_a_row_does_not_see_change_nothing(dtype, library):
    queries, (keys, values) = sample(1, 2, 1, 20).to(dtype), sample(2, 1, 1, 77, 20).to(dtype)
    seen = sample(77, seed=1) > 0
    among = attend(library, queries, keys, values, Scoring(Visibility(seen[None]), 0.1, None))
    only = Scoring(Visibility(seen[None, seen]), 0.1, None)
    assert same_bits(attend(library, queries, keys[:, :, seen], values[:, :, seen], only), among)


@pytest.mark.parametrize("count", [1, 2])
def test_flushing_denormals_changes_no_bit_and_is_restored(count, library):
    with threads(count), flushing_denormals():
        assert flushes_denormals()
        assert answers(library) == KNOWN_ANSWERS
        assert flushes_denormals()
    assert not flushes_denormals()


def test_the_known_answers_show_flushed_denormals(library, monkeypatch):
    monkeypatch.setattr(library, "standard_rounding", flushing_denormals)
    assert answers(library)["matmul"] != KNOWN_ANSWERS["matmul"]


def test_a_machine_that_fails_the_known_answers_is_refused(model, monkeypatch):
    faulty, reduce = Library(chosen_target()), functions.reduce
    monkeypatch.setattr(known_answers, "library", lambda: faulty)
    monkeypatch.setattr(functions, "reduce", lambda *a: reduce(*a).nextafter(torch.tensor(1e9)))
    for _ in range(2):  # a refusal is not remembered as a check that was made
        with pytest.raises(BadInput, match=r"known answers \(rows\)"):
            ModelSource(model).load()
    monkeypatch.setenv("REPLAYCERT_MATMUL", "stock")
    assert ModelSource(model).load().kernels == "stock"


def test_without_torchs_thread_pool_one_thread_gives_the_answers(monkeypatch):
    monkeypatch.setattr(
        library_module, "_openmp", lambda: dict.fromkeys(("GOMP_parallel", "omp_get_thread_num"))
    )
    with threads(2):
        assert answers(Library(chosen_target())) == KNOWN_ANSWERS


def test_an_unknown_cpu_setting_is_refused(monkeypatch):
    monkeypatch.setenv("REPLAYCERT_CPU", "quick")
    with pytest.raises(BadInput, match="REPLAYCERT_CPU"):
        chosen_target()
