"""The nearest action that keeps the limits. Finders use it; admission never does."""

import numpy as np
from numpy.typing import ArrayLike

from replaycert.abi.abi import PAPER_POSITIONS, Positions, count_prompt_phases
from replaycert.abi.action import Array, write_energies
from replaycert.abi.limits import Limits

# Limits have no tolerance, and rounding to float32 can carry a point on the edge across it.
INSIDE = 1 - 1e-5


def project(action: ArrayLike, limits: Limits, positions: Positions = PAPER_POSITIONS) -> Array:
    """The Euclidean projection of [phase, port, hidden], kept under the cohort's energy too.

    The limits nest (write, phase group, action), so the projection only rescales writes: each by
    the smallest of the factors that the limits around it ask for.
    """
    values = np.asarray(action, dtype=np.float64)
    energies = write_energies(values)
    largest = limits.write**2 * INSIDE
    kept = largest / np.maximum(energies, largest)  # the share of its energy that a write keeps
    in_prompt = count_prompt_phases(positions)
    for group, limit in (
        (slice(0, in_prompt), limits.prompt_energy),
        (slice(in_prompt, None), limits.answer_energy),
        (slice(None), min(limits.energy, limits.cohort_energy)),
    ):
        kept[group] = _fill(energies[group], kept[group], limit * INSIDE)
    projected: Array = values * np.sqrt(kept)[..., None]
    return projected


def project_steps(action: ArrayLike, write: float, energy: float) -> Array:
    """The same for a rule's [step, port, hidden], within the norm of a write and a total energy."""
    values = np.array(action, dtype=np.float64)
    [steps] = np.nonzero(values.any(axis=(1, 2)))
    energies, largest = write_energies(values[steps]), write**2 * INSIDE
    kept = largest / np.maximum(energies, largest)
    if (energies * kept).sum() > energy * INSIDE:
        kept = _fill(energies, kept, energy * INSIDE)
    values[steps] *= np.sqrt(kept)[..., None]
    return values


def reach(limits: Limits, shape: tuple[int, ...], positions: Positions) -> float:
    """The norm of the largest action allowed, which sets the scale of every step of a search."""
    return float(np.linalg.norm(project(np.ones(shape), limits, positions)))


def _fill(energies: Array, caps: Array, limit: float) -> Array:
    """min(caps, level), at the highest level whose total energy is within the limit."""
    knots = np.append(0.0, np.sort(caps, axis=None))
    totals = [(energies * np.minimum(caps, knot)).sum() for knot in knots]
    level = float(np.interp(limit, totals, knots))  # the total is linear between knots
    return caps.clip(max=level)
