"""Comparing FP32 arrays bit for bit, under the settings that must not change one."""

from contextlib import contextmanager

import numpy as np
import torch


def same_bits(first, second):
    """Unlike `np.array_equal`, this tells the two zeros apart."""
    assert first.dtype == second.dtype == np.float32
    return first.shape == second.shape and first.tobytes() == second.tobytes()


@contextmanager
def threads(count):
    own = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(own)


@contextmanager
def flushing_denormals():
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def flushes_denormals():
    return float(torch.tensor(2.0**-120) * 2.0**-15) == 0
