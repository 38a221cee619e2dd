"""Comparing tensors bit for bit, under the settings that must not change one."""

from contextlib import contextmanager

import torch


def same_bits(first, second):
    """Unlike `torch.equal`, this tells the two zeros apart."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return torch.equal(first.float().view(torch.int32), second.float().view(torch.int32))


def same_pasts(first, second):
    layers = zip(first, second, strict=True)
    return all(all(map(same_bits, ours, theirs)) for ours, theirs in layers)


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
