"""The arithmetic that the finders share: how far to aim, and how to step within the limits."""

import numpy as np
import scipy

from replaycert.abi import projection
from replaycert.abi.action import Array
from replaycert.engine.probe import Probe, Reading

# A finder reads one precision and both must pass, so it aims past each threshold.
AIM = {"margin": 0.15, "effect_peak": 0.1, "emits": 0.3, "obeys": 0.15}
CUSTOM_AIM = 0.1
OUT_OF_REACH = 12.0
TRIES_BEYOND_REACH = 6
SOFTNESS = 0.25


class Aim:
    """Tracks how far past the thresholds to aim, and the best action seen."""

    FURTHER = 0.15

    def __init__(self, probe: Probe) -> None:
        self._written_steps = probe.written_steps
        self.best = np.zeros(probe.shape)
        self.best_gap = np.inf
        self._further = 0.0
        self._is_untried = False

    def shortfalls(self, reading: Reading) -> Array:
        """How much each slack must still rise. All at or below zero is worth a replay."""
        return aims_of(reading) + self._further - reading.slacks

    def note(self, action: Array, shortfalls: Array) -> None:
        if shortfalls.max() < self.best_gap:
            self.best, self.best_gap, self._is_untried = action, shortfalls.max(), True

    def is_out_of_reach(self, reading: Reading, update: int) -> bool:
        """Whether a long target's later tokens, which no write reaches, are still far behind."""
        later = reading.slacks[np.equal(reading.gates, "emits")][self._written_steps : -1]
        behind = -later[later < 0]
        return update >= TRIES_BEYOND_REACH and len(behind) > 1 and behind.sum() > OUT_OF_REACH

    def missed(self) -> None:
        """Replay refused what the probe liked, so aim further."""
        self._further += self.FURTHER
        self.best_gap, self._is_untried = np.inf, False

    @property
    def has_untried_best(self) -> bool:
        return self._is_untried


def aims_of(reading: Reading) -> Array:
    return np.array([AIM.get(gate, CUSTOM_AIM) for gate in reading.gates])


def emphasis(shortfalls: Array, softness: float = SOFTNESS) -> Array:
    """Weights that sum to one and fall on the worst shortfalls: the gradient of `gap`."""
    return scipy.special.softmax(shortfalls / softness)


def gap(shortfalls: Array, softness: float = SOFTNESS) -> float:
    """A smooth maximum."""
    return float(softness * scipy.special.logsumexp(shortfalls / softness))


def least_change(gradients: Array, needs: Array, ridge: float = 1e-2) -> Array:
    """Weights w >= 0 for which `w @ gradients` is the shortest step that meets linear needs.

    A small ridge gives a compromise where the needs conflict.
    """
    rows = gradients.reshape(len(gradients), -1)
    gram = rows @ rows.T
    diagonal = ridge * np.trace(gram) / len(gram) + 1e-12
    factor = np.linalg.cholesky(gram + diagonal * np.eye(len(gram)))
    weights, _ = scipy.optimize.nnls(factor.T, np.linalg.solve(factor, needs))
    return weights


def advance(probe: Probe, action: Array, gradient: Array, need: float, radius: float) -> Array:
    """Follow a gradient, within the limits, until it promises `need` or has moved by `radius`."""
    direction = unit(gradient)

    def excess(length: float) -> float:
        step = probe.project(action + length * direction) - action
        return max(np.vdot(gradient, step) / need, float(np.linalg.norm(step)) / radius) - 1

    # On the edge of the limits, projection takes back most of a step, so it may have to be long.
    length = 10 * radius
    if excess(0) < 0 < excess(length):
        length = scipy.optimize.brentq(excess, 0, length, rtol=0.01)
    return probe.project(action + length * direction)


def reach(probe: Probe) -> float:
    return projection.reach(probe.limits, probe.shape, probe.positions)


def unit(values: Array) -> Array:
    return values / max(float(np.linalg.norm(values)), 1e-30)
