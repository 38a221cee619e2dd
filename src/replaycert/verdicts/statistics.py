"""Quantiles and the bootstrap, pinned so that every release and machine gives the same figures."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

RESAMPLES = 10_000
DRAWS_AT_ONCE = 2**16

N = TypeVar("N", int, float)


def rank(count: int, per_mille: int) -> int:
    """The nearest rank, from 1."""
    return max(1, -(-count * per_mille // 1000))


def quantile(values: Sequence[N], per_mille: int) -> N | None:
    return sorted(values)[rank(len(values), per_mille) - 1] if values else None


def median(values: Sequence[N]) -> float | None:
    ordered, count = sorted(values), len(values)
    return (ordered[(count - 1) // 2] + ordered[count // 2]) / 2 if values else None


def interval(values: Sequence[float]) -> tuple[float, float] | None:
    """The central 95% of a statistic's resampled values."""
    ordered, count = sorted(values), len(values)
    return (ordered[rank(count, 25) - 1], ordered[rank(count, 975) - 1]) if values else None


def resamples(size: int, seed: int) -> Iterator[NDArray[np.int64]]:
    """How often each of `size` things is drawn in each resample, in blocks of [resamples, size].

    Draw i is `u * size >> 32`, where u is the i-th little-endian 32-bit word of BLAKE3's output.
    """
    stream = blake3(seed.to_bytes(8, "little"), derive_key_context="replaycert v1 bootstrap")
    block = max(1, DRAWS_AT_ONCE // size)
    for first in range(0, RESAMPLES, block):
        count = min(block, RESAMPLES - first)
        words = stream.digest(4 * size * count, seek=4 * size * first)
        draws = np.frombuffer(words, "<u4").astype(np.int64).reshape(count, size)
        draws *= size
        draws >>= 32
        draws += size * np.arange(count)[:, None]
        yield np.bincount(draws.ravel(), minlength=count * size).reshape(count, size)
