"""From one split's records to its verdicts: 12 components, their union test, and Holm."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np

from replaycert.abi.action import Array
from replaycert.protocols.methods.statistics import holm, mean_intervals, sign_flip
from replaycert.protocols.p3c.family import (
    DIRECTIONS,
    FAMILY,
    FEWEST_STATES,
    NO_OPS,
    RANDOMS,
    SEED,
    SMALLEST_DENOMINATOR,
)

ALPHA = 0.05
SCOPES = (*DIRECTIONS, "aggregate")
METRICS = "real_dM", "recovery", "real_minus_random", "real_minus_shuffled"

Margins = Array
"""[state, direction, layer, record, 3]: patched, clean under A, and clean under B."""


def adjudicate(measured: Mapping[str, Margins]) -> dict[str, dict[str, Any]]:
    """Every member of the family, with p = 1 for those that were not measured."""
    nothing = np.zeros((0, 2, 1, 1, 3))
    judged = {name: judge(measured.get(name, nothing)) for name in FAMILY}
    adjusted = holm([each["p_iut"] for each in judged.values()])
    return {
        name: each | {"p_holm": p, "passed": p <= ALPHA and each["is_clear"]}
        for (name, each), p in zip(judged.items(), adjusted, strict=True)
    }


def judge(margins: Margins, fewest: int = FEWEST_STATES) -> dict[str, Any]:
    """One candidate. `is_clear` is all that a pass needs besides its adjusted p-value."""
    denominators = margins[..., 2] - margins[..., 1]
    margins = margins[(denominators > SMALLEST_DENOMINATOR).all(axis=(1, 2, 3))]
    no_ops = margins[..., -len(NO_OPS) :, :]
    failures = int((no_ops[..., 0] != no_ops[..., 1]).sum())
    found = components(state_effects(margins)) if len(margins) >= fewest else []
    return {
        "p_iut": max((each["p"] for each in found), default=1.0),
        "is_clear": bool(found) and not failures and all(each["lower"] > 0 for each in found),
        "states": len(margins),
        "no_op_failures": failures,
        "components": found,
    }


def state_effects(margins: Margins) -> Array:
    """[state, 12], by scope and then metric. Layers are weighted equally."""
    shift = margins[..., 0] - margins[..., 1]
    recovery = shift / (margins[..., 2] - margins[..., 1])
    real, shuffled, random = recovery[..., 0], recovery[..., 1], recovery[..., 2 : 2 + RANDOMS]
    metrics = shift[..., 0], real, real - random.mean(axis=-1), real - shuffled
    directed = np.stack(metrics, axis=-1).mean(axis=2)
    return np.hstack([directed[:, 0], directed[:, 1], directed.mean(axis=1)])


def components(effects: Array) -> list[dict[str, Any]]:
    bounds = mean_intervals(effects, SEED)
    return [
        {
            "scope": scope,
            "metric": metric,
            "estimate": float(values.mean()),
            "lower": float(lower),
            "upper": float(upper),
            "p": sign_flip(values),
        }
        for (scope, metric), values, (lower, upper) in zip(
            product(SCOPES, METRICS), effects.T, bounds, strict=True
        )
    ]
