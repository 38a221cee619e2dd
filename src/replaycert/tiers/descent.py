"""The shortest action that keeps the gates in FP32, by sequential quadratic programming.

Each update linearises the conditions that bind, and moves towards the shortest action that meets
them. Nothing here depends on a budget, so more starts can only find less.
"""

from collections.abc import Generator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from replaycert.abi.action import Array
from replaycert.abi.projection import project
from replaycert.certs.protocol import Protocol
from replaycert.engine.probe import Query, Reading
from replaycert.tiers.steps import least_change, unit

T = TypeVar("T")
Queries = Generator[Query, Any, T]

UPDATES = 64
PATIENCE = 10
PROGRESS = 0.005
"""A descent ends once so many updates have not taken this share off its energy."""
SETTLED_STEP, SETTLED_SLACK = 0.04, 0.01
"""It also ends at a pass by less than this slack, after a step of less than this share."""
AIM = 0.002
FRESH = 3
"""How many conditions get a new gradient at each update. The others that bind keep their last."""
RIDGE = 1e-4
START_NORM = 0.01
FIRST_RADIUS, GROWTH = 0.04, 0.6
"""A step is at most this long, or this share of the action. So norms grow a little at a time."""
WITNESS_AIMS = 0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.45, 0.7, 1.0, 1.0, 1.5, 1.5


class BestAction(NamedTuple):
    action: Array
    shortfall: float
    """0 if it keeps the gates. If not, it is the nearest that the descent came."""

    @property
    def rank(self) -> tuple[float, float]:
        """Lower is better."""
        return self.shortfall, float(np.vdot(self.action, self.action))


def random_start(writable: Array, rng: np.random.Generator) -> Array:
    return START_NORM * unit(writable * rng.standard_normal(writable.shape))


def descend(start: Array, protocol: Protocol, writable: Array) -> Queries[BestAction]:
    """`writable` is [phase, port, hidden], and 0 where nothing is written."""
    path = _Descent(project(start, protocol.limits, protocol.positions), protocol, writable)
    best, last_gain = BestAction(np.zeros(writable.shape), np.inf), 0
    for update in range(UPDATES):
        reading: Reading = yield Query(1, "read", "fp32", path.action)
        slack = float(reading.slacks.min())
        if not np.isfinite(reading.slacks).all():
            break
        here = BestAction(path.action, 0.0 if slack > 0 else AIM - slack)
        if best.shortfall or here.rank < (0, (1 - PROGRESS) * best.rank[1]):
            last_gain = update
        best = min(best, here, key=lambda found: found.rank)
        is_settled = 0 < slack < SETTLED_SLACK and path.last_step < SETTLED_STEP
        if is_settled or update - last_gain == PATIENCE:
            break
        yield from path.advance(reading, AIM + path.caution(slack))
    return best


def find_witness(least: Array, protocol: Protocol, writable: Array) -> Queries[Array | None]:
    """From an action that passes in FP32, aim further until BF16 passes too."""
    path = _Descent(least, protocol, writable)
    for aim in WITNESS_AIMS:
        coarse: Reading = yield Query(1, "read", "bf16", path.action)
        fine: Reading = yield Query(1, "read", "fp32", path.action)
        if coarse.slacks.min() > 0 and fine.slacks.min() > 0:
            return path.action
        if not np.isfinite(fine.slacks).all():
            break
        yield from path.advance(fine, aim)
    return None


class _Descent:
    def __init__(self, action: Array, protocol: Protocol, writable: Array) -> None:
        self.action = action
        self.last_step = np.inf
        """As a share of the action's norm."""
        self._limits, self._positions = protocol.limits, protocol.positions
        self._writable = writable
        self._gradients: dict[int, Array] = {}
        """Of the conditions that bind, the stalest first."""
        self._pull = 0.7
        """How much of the way to the linearised optimum a step goes."""
        self._last_way = np.zeros_like(action)
        self._promised = -np.inf

    def caution(self, slack: float) -> float:
        """How much further to aim, given how far the last step fell short of its promise."""
        return float(np.clip(self._promised - slack, 0, 0.5)) / 2

    def advance(self, reading: Reading, aim: float) -> Queries[None]:
        slacks = _distinct(reading)
        yield from self._refresh(slacks)
        known = list(self._gradients)
        gradients = np.stack(list(self._gradients.values()))

        def nearest_to(origin: Array) -> tuple[Array, Array]:
            needs = aim - slacks[known] + np.tensordot(gradients, self.action - origin, axes=3)
            weights = least_change(gradients, needs, RIDGE)
            return origin + np.tensordot(weights, gradients, axes=1), weights

        shortest, weights = nearest_to(np.zeros_like(self.action))
        self._note_way(shortest - self.action)
        step = nearest_to((1 - self._pull) * self.action)[0] - self.action
        radius = max(FIRST_RADIUS, GROWTH * float(np.linalg.norm(self.action)))
        length = min(float(np.linalg.norm(step)), radius)
        moved = project(self.action + length * unit(step), self._limits, self._positions)

        gains = np.tensordot(gradients, moved - self.action, axes=3)
        self._promised = float((slacks[known] + gains).min())
        self._gradients = {c: self._gradients[c] for c, w in zip(known, weights, strict=True) if w}
        self.last_step = length / max(float(np.linalg.norm(moved)), 1e-30)
        self.action = moved

    def _refresh(self, slacks: Array) -> Queries[None]:
        worst = [each for each in np.argsort(slacks).tolist() if np.isfinite(slacks[each])]
        wanted = [*worst[: FRESH - 1], *self._gradients, *worst]
        chosen = list(dict.fromkeys(wanted))[:FRESH]
        found = yield Query(1, "gradient", "fp32", np.eye(len(slacks))[chosen])
        for condition, gradient in zip(chosen, np.nan_to_num(found), strict=True):
            self._gradients.pop(condition, None)
            self._gradients[condition] = gradient * self._writable

    def _note_way(self, way: Array) -> None:
        """Where the boundary curves, whole steps swing from side to side."""
        agreement = np.vdot(way, self._last_way)
        if agreement < 0:
            self._pull *= 0.6
        elif agreement > 0:
            self._pull = min(1.0, 1.25 * self._pull)
        self._last_way = way


def _distinct(reading: Reading) -> Array:
    """A rival's margin and effect have one gradient, so the lower of them stands for both."""
    slacks = reading.slacks.copy()
    margins, effects = (np.equal(reading.gates, gate) for gate in ("margin", "effect_peak"))
    slacks[margins] = np.minimum(slacks[margins], slacks[effects])
    slacks[effects] = np.inf
    return slacks
