"""What the kernels must leave alone."""

import pytest
import torch
from replaycert.kernels.attention import Scoring, Visibility, attend
from replaycert.kernels.known_answers import KNOWN_ANSWERS, answers, sample
from replaycert.kernels.library import library
from replaycert.kernels.operators import is_exact


def test_an_infinite_value_reaches_only_the_rows_that_see_it():
    queries, keys, values = sample(3, 1, 1, 24, 16)
    scoring = Scoring(Visibility(torch.ones(24, 24, dtype=torch.bool).tril()), 0.25, None)
    clean = attend(library(), queries, keys, values, scoring)
    values[0, 0, 19] = torch.inf
    spoilt = attend(library(), queries, keys, values, scoring)
    assert torch.equal(spoilt[0, :19], clean[0, :19])
    assert not spoilt[0, 19:].isfinite().any()


@pytest.mark.slow
def test_each_thread_gets_its_own_flags_back():
    def flushed():
        return int((torch.full((200_000,), 1e-30) * 1e-10 == 0).sum())

    own = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        flushed()  # starts the pool, whose threads then keep subnormal numbers
        torch.set_flush_denormal(True)
        before = flushed()
        with library().standard_rounding():
            assert flushed() == 0
        assert flushed() == before > 0
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(own)


def test_the_known_answers_hold_under_another_default_type():
    torch.set_default_dtype(torch.float64)
    try:
        assert answers(library()) == KNOWN_ANSWERS
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_scaled_or_accumulating_operator_is_not_exact():
    x = torch.ones(2)
    assert is_exact("rsub", (x, 1.0), {}, x)
    assert not is_exact("rsub", (x, 1.0, 0.3), {}, x)
    assert not is_exact("add", (x, x), {"alpha": 0.3}, x)
    assert not is_exact("index_put_", (x, [x.long()], x, True), {}, x)
