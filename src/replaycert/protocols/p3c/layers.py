"""The global layer rule: where an operation is recovered before any answer is carried over."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from replaycert.protocols.methods.statistics import mean_intervals
from replaycert.protocols.p3c.wire import FEWEST_LAYERS, ONSET, SEED, SUPPORT, Float64s


class Curves(NamedTuple):
    """What one sweep shows. Each is [layer]."""

    recovery: Float64s
    answer_transfer: Float64s


class Localisation(NamedTuple):
    """The first four have a value for each layer. The bounds are those of recovery."""

    recovery: list[float]
    lower: list[float]
    upper: list[float]
    answer_transfer: list[float]
    onset: int | None
    """The first of two adjacent layers at which answer transfer has begun."""
    layers: list[int]
    """Empty if no interval meets the rule."""


def localise(by_symbol: Sequence[Sequence[Curves]]) -> Localisation:
    """Symbols weigh alike, however many sweeps each has."""
    averaged = [_mean(sweeps) for sweeps in by_symbol]
    overall = _mean(averaged)
    lower, upper = mean_intervals(np.stack([each.recovery for each in averaged]), SEED).T
    is_supported = (overall.recovery >= SUPPORT * overall.recovery.max()) & (lower > 0)
    onset = _onset(overall.answer_transfer)
    return Localisation(
        recovery=overall.recovery.tolist(),
        lower=lower.tolist(),
        upper=upper.tolist(),
        answer_transfer=overall.answer_transfer.tolist(),
        onset=onset,
        layers=best_interval(overall.recovery, is_supported[:onset].tolist()),
    )


def best_interval(recovery: Float64s, is_allowed: Sequence[bool]) -> list[int]:
    """By highest mean, then earliest start, then least width. Empty if there is none."""
    ranked = [
        (-recovery[start:end].mean(), start, end)
        for start in range(len(is_allowed))
        for end in range(start + FEWEST_LAYERS, len(is_allowed) + 1)
        if all(is_allowed[start:end])
    ]
    if not ranked:
        return []
    _, start, end = min(ranked)
    return list(range(start, end))


def _mean(curves: Sequence[Curves]) -> Curves:
    return Curves(
        recovery=np.mean([each.recovery for each in curves], axis=0),
        answer_transfer=np.mean([each.answer_transfer for each in curves], axis=0),
    )


def _onset(answer_transfer: Float64s) -> int | None:
    has_begun = (answer_transfer >= ONSET * answer_transfer.max()) & (answer_transfer > 0)
    for layer in range(len(has_begun) - 1):
        if has_begun[layer] and has_begun[layer + 1]:
            return layer
    return None
