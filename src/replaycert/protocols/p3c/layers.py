"""The global layer rule: where an operation is recovered before any answer is carried over."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from replaycert.abi.action import Array
from replaycert.protocols.methods.statistics import mean_intervals
from replaycert.protocols.p3c.family import SEED

SUPPORT, ONSET, NARROWEST = 0.70, 0.50, 2


def localise(by_state: Sequence[Array]) -> dict[str, Any]:
    """Each state has [measurements, layer, 2]: recovery and answer transfer. States weigh alike."""
    recovery, transfer = np.stack([each.mean(axis=0) for each in by_state]).transpose(2, 0, 1)
    means, carried = recovery.mean(axis=0), transfer.mean(axis=0)
    lower, upper = mean_intervals(recovery, SEED).T
    supported = (means >= SUPPORT * means.max()) & (lower > 0)
    reached = (carried >= ONSET * carried.max()) & (carried > 0)
    onset = next((n for n in range(len(means) - 1) if reached[n] and reached[n + 1]), None)
    return {
        "recovery": means.tolist(),
        "lower": lower.tolist(),
        "upper": upper.tolist(),
        "answer_transfer": carried.tolist(),
        "onset": onset,
        "layers": best_interval(means, supported[:onset].tolist()),
    }


def best_interval(means: Array, allowed: Sequence[bool]) -> list[int]:
    """By highest mean, then earliest start, then least width. Empty if there is none."""
    spans = [
        (-means[start:end].mean(), start, end)
        for start in range(len(allowed))
        for end in range(start + NARROWEST, len(allowed) + 1)
        if all(allowed[start:end])
    ]
    return list(range(*min(spans)[1:])) if spans else []
