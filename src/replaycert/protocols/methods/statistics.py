"""Quantiles, the bootstrap and exact tests, pinned so that every release gives the same figures."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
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


def mean_intervals(values: NDArray[np.float64], seed: int) -> NDArray[np.float64]:
    """Resample the rows, and give each column's mean its 95% interval: [few, n] -> [n, 2]."""
    means = np.sort(values.T @ _shares(len(values), seed).T)
    return means[:, [rank(RESAMPLES, 25) - 1, rank(RESAMPLES, 975) - 1]]


@lru_cache(maxsize=16)
def _shares(size: int, seed: int) -> NDArray[np.float64]:
    return np.concatenate(list(resamples(size, seed)), dtype=np.float64) / size


def sign_flip(values: NDArray[np.float64]) -> float:
    """The share of all sign assignments whose sum is at least the observed one.

    Flipping a subset keeps the sum as high exactly when the subset's own sum is not positive. So
    each half's subsets are summed, and their pairs counted.
    """
    left, right = (
        (np.arange(2 ** len(half))[:, None] >> np.arange(len(half)) & 1) @ half
        for half in np.array_split(values, 2)
    )
    tie = 1e-13 * np.abs(values).sum()
    return float(np.sort(right).searchsorted(tie - left, "right").sum() / 2 ** len(values))


def holm(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values, kind="stable")
    stepped = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return [float(p) for p in stepped.clip(max=1)[order.argsort()]]


def lower_bound(successes: int, trials: int) -> float:
    """The exact one-sided 95% lower bound of a rate, by Clopper and Pearson."""
    from scipy.special import betaincinv  # slow to import, and few logs need it

    return float(betaincinv(successes, trials - successes + 1, 0.05)) if successes else 0.0
