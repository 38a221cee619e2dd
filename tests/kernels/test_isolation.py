"""What the kernels must leave alone."""

import numpy as np
import pytest
import torch

from replaycert.certs.protocol import PRECISIONS
from replaycert.engine.known_answers import KNOWN_ANSWERS, answers, sample
from replaycert.kernels.cpu.library import library
from replaycert.kernels.program import CacheSpec
from tests.bits import same_bits
from tests.kernels import bench


@pytest.mark.parametrize("precision", PRECISIONS)
def test_an_infinite_value_reaches_only_the_rows_that_see_it(precision):
    attend, rows = bench.attention(library(), 1, CacheSpec(1, 16, 16), 0.25), sample(24, 48)
    clean = attend(rows, precision)
    rows[19, 32:] = np.inf
    spoilt = attend(rows, precision)
    assert same_bits(spoilt[:19], clean[:19])
    assert not np.isfinite(spoilt[19:]).any()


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
