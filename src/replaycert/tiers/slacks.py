"""How far each condition is past its threshold, and how that moves with the scores and the leads.

The shipped conditions are linear, so they give their own slopes. A user's are plain NumPy in any
unit: they are differentiated numerically, and restated as distances in nats, which finders aim by.
"""

import numpy as np
import scipy

from replaycert.abi.action import Array
from replaycert.certs.custom_conditions import CustomConditions, conditions_of
from replaycert.certs.utility import Condition, Observed, Utility
from replaycert.lazy import cached_property

NUDGE = 1e-4
FAR = 30.0
"""In nats: the distance of a lead that the scores hardly move."""
CLOSE = 1e-4


class Slacks:
    """Of one cell. Each call takes the candidates' scores and the leads of decoding."""

    def __init__(self, utility: Utility, steps: int, judges_effect: bool = True) -> None:
        self._utility, self._judges_effect = utility, judges_effect
        self._listed, self._steps = len(utility.shape.lengths), steps
        self._custom = conditions_of(utility.protocol, utility.shape)
        self._custom_gates: tuple[str, ...] | None = None

    def read(
        self, scores: Array, unsteered: Array, steps: Array
    ) -> tuple[Array, tuple[str, ...], Array]:
        """The slacks, the gate of each, and their slopes: [slacks, candidates + steps]."""
        shipped = self._shipped(scores, unsteered, steps)
        slacks = [each.values - each.threshold for each in shipped]
        gates, slopes = _gates_of(shipped), self._shipped_slopes
        if self._custom:
            self._custom_gates = self._custom_gates or _gates_of(self._custom.at(scores, unsteered))
            distances, own = _Surface(self._custom, self._custom_gates, unsteered).near(scores)
            slacks, gates = [*slacks, distances], gates + self._custom_gates
            slopes = np.concatenate([slopes, np.pad(own, [(0, 0), (0, self._steps)])])
        return np.concatenate(slacks), gates, slopes

    @cached_property
    def _shipped_slopes(self) -> Array:
        size = self._listed + self._steps
        scores, steps = np.split(np.eye(size), [self._listed])
        linear = self._shipped(scores, np.zeros_like(scores), steps)
        return np.concatenate([np.zeros((0, size)), *(each.values for each in linear)])

    def _shipped(self, scores: Array, unsteered: Array, steps: Array) -> list[Condition]:
        """`margin` implies `top1`."""
        target = self._utility.shape.target
        observed = Observed(scores, unsteered, target, steps, self._judges_effect)
        return [each for each in self._utility.conditions(observed) if each.name != "top1"]


class _Surface:
    """A user's leads and their thresholds, as functions of the scores."""

    def __init__(self, custom: CustomConditions, gates: tuple[str, ...], unsteered: Array) -> None:
        self._custom, self._gates, self._unsteered = custom, gates, unsteered

    def near(self, scores: Array) -> tuple[Array, Array]:
        """Each lead's signed distance from its threshold, and slopes whose largest is 1."""
        leads, thresholds = self._at(scores)
        slopes = np.zeros((len(leads), len(scores)))
        for index, nudge in enumerate(NUDGE * np.eye(len(scores))):
            # Apart, since a small probability would be lost beside its threshold.
            of_leads, of_thresholds = self._at(scores + nudge) - self._at(scores - nudge)
            slopes[:, index] = (of_leads - of_thresholds) / (2 * NUDGE)
        slopes[~np.isfinite(slopes)] = 0
        sizes = np.abs(slopes).max(axis=1)
        slopes /= np.where(sizes > 0, sizes, 1)[:, None]
        slacks = np.where(np.isfinite(leads), leads - thresholds, np.nan)
        distances = [
            self._distance(scores, row, slack, size, slope)
            for row, (slack, size, slope) in enumerate(zip(slacks, sizes, slopes, strict=True))
        ]
        return np.array(distances), slopes

    def _distance(self, scores: Array, row: int, slack: float, size: float, slope: Array) -> float:
        """By its slope, unless the threshold comes sooner than that says."""
        if np.isnan(slack):
            return np.nan
        sign = 1.0 if slack >= 0 else -1.0
        if not size:
            return sign * FAR
        way = -sign * slope / (slope @ slope)

        def left(length: float) -> float:
            lead, threshold = self._at(scores + length * way)[:, row]
            return float(np.nan_to_num(sign * (lead - threshold), nan=-1.0))

        length = min(abs(slack) / size, FAR)
        if length > CLOSE and left(length - CLOSE) < 0:
            length = scipy.optimize.brentq(left, 0, length - CLOSE, xtol=CLOSE, disp=False)
        return sign * length

    def _at(self, scores: Array) -> Array:
        """[2, leads]: each lead, and its threshold."""
        found = self._custom.at(scores, self._unsteered)
        if _gates_of(found) != self._gates:
            raise self._custom.refusal(
                "must yield the same conditions, with as many leads, whatever the steered scores"
            )
        thresholds = np.repeat([c.threshold for c in found], [len(c.values) for c in found])
        return np.stack([np.concatenate([each.values for each in found]), thresholds])


def _gates_of(conditions: list[Condition]) -> tuple[str, ...]:
    return tuple(each.name for each in conditions for _ in range(len(each.values)))
