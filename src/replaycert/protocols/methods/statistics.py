"""Quantiles, the bootstrap and exact tests, pinned so that every release gives the same figures.

Verdicts in version 1 logs are recomputed with these, so the constants and the draws here are part
of format version 1 and may not change. A later version that wants others adds its own.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

RESAMPLES = 10_000
INTERVAL_PER_MILLE = 25, 975
BOUND_ALPHA = 0.05
TIE = 1e-13
"""Sums that differ by this share of their terms' total size count as equal."""

DRAWS_AT_ONCE = 2**16
"""Only this may be tuned: it bounds memory, and changes no draw."""

N = TypeVar("N", int, float)


def rank(count: int, per_mille: int) -> int:
    """The nearest rank, from 1."""
    return max(1, -(-count * per_mille // 1000))


def quantile(values: Sequence[N], per_mille: int) -> N | None:
    return sorted(values)[rank(len(values), per_mille) - 1] if values else None


def median(values: Sequence[N]) -> float | None:
    if not values:
        return None
    ordered, count = sorted(values), len(values)
    return (ordered[(count - 1) // 2] + ordered[count // 2]) / 2


def interval(values: Sequence[float]) -> tuple[float, float] | None:
    """The central 95% of a statistic's resampled values."""
    if not values:
        return None
    ordered = sorted(values)
    lower, upper = _interval_indices(len(values))
    return ordered[lower], ordered[upper]


def _interval_indices(count: int) -> list[int]:
    return [rank(count, per_mille) - 1 for per_mille in INTERVAL_PER_MILLE]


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
    return means[:, _interval_indices(RESAMPLES)]


@lru_cache(maxsize=16)
def _shares(size: int, seed: int) -> NDArray[np.float64]:
    return np.concatenate(list(resamples(size, seed)), dtype=np.float64) / size


def sign_flip(values: NDArray[np.float64]) -> float:
    """The share of all sign assignments whose sum is at least the observed one.

    Flipping a subset keeps the sum as high exactly when the subset's own sum is not positive. So
    each half's subsets are summed, and their pairs counted.
    """
    left, right = (_subset_sums(half) for half in np.array_split(values, 2))
    tie = TIE * np.abs(values).sum()
    as_high = np.sort(right).searchsorted(tie - left, "right").sum()
    return float(as_high / 2 ** len(values))


def _subset_sums(values: NDArray[np.float64]) -> NDArray[np.float64]:
    subsets = np.arange(2 ** len(values))[:, None]
    membership = (subsets >> np.arange(len(values))) & 1
    return membership @ values


def holm(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values, kind="stable")
    remaining = np.arange(len(order), 0, -1)
    stepped = np.maximum.accumulate(np.take(p_values, order) * remaining)
    return [float(p) for p in stepped.clip(max=1)[order.argsort()]]


def exact_interval(successes: int, trials: int) -> tuple[float, float]:
    """The two-sided 95% interval of a rate. Unlike a bootstrap's, it has a width at 0 and at 1."""
    lowest, lowest_of_misses = (
        lower_bound(count, trials, BOUND_ALPHA / 2) for count in (successes, trials - successes)
    )
    return lowest, 1 - lowest_of_misses


def lower_bound(successes: int, trials: int, alpha: float = BOUND_ALPHA) -> float:
    """The exact one-sided lower bound of a rate, by Clopper and Pearson."""
    from scipy.special import betaincinv  # slow to import, and only studies need it

    if not successes:
        return 0.0
    return float(betaincinv(successes, trials - successes + 1, alpha))
