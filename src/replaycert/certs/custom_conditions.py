"""Running a user's own conditions. Nothing that their code returns is used before it is checked.

Replay logs what they come to, so the run audit needs no user's code, and nor does a reader.
"""

import copy
import math
import numbers
import re
from collections.abc import Iterable
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike

from replaycert.abi.action import Array
from replaycert.certs.custom_utility import CustomUtility
from replaycert.certs.gates import GATES, LeastLead, Replay
from replaycert.certs.protocol import CUSTOM, Protocol
from replaycert.certs.utility import AnswerShape, Condition, Observed, ShippedCondition, Utility
from replaycert.errors import BadInput
from replaycert.wire import v3

ROUNDING = 1e-9
"""NumPy's `exp` and `log` differ in their last bits between machines."""


class CustomConditions:
    """Those of one cell."""

    def __init__(self, custom: CustomUtility, protocol: Protocol, shape: AnswerShape) -> None:
        self._custom, self._target = custom, shape.target
        self._utility: Utility = copy.deepcopy(custom.code).bound(protocol, shape)
        self._shipped = Utility.of(protocol, shape)

    def at(self, scores: ArrayLike, unsteered: ArrayLike) -> list[Condition]:
        """Each under its logged name, with its leads as [leads] of float64."""
        observed = Observed(np.array(scores, float), np.array(unsteered, float), self._target)
        try:
            with np.errstate(all="ignore"):
                yielded = _iterated(self._utility.conditions(observed))
                own = (each for each in yielded if not self._is_shipped(each, observed))
                found = [_checked(each) for each in islice(own, v3.MAX_CONDITIONS + 1)]
        except _Unusable as fault:
            raise self.refusal(str(fault)) from None
        except Exception as error:
            where = "" if observed.rivals else ", on a cell with no rivals,"
            raise self.refusal(f"raised{where} {type(error).__name__}: {error}") from error
        if not 1 <= len(found) <= v3.MAX_CONDITIONS:
            raise self.refusal(
                f"must yield 1 to {v3.MAX_CONDITIONS} conditions of its own, "
                "from a method `conditions(self, observed)`"
            )
        if len({each.name for each in found}) < len(found):
            raise self.refusal("gives two conditions one name")
        return found

    def measure(self, replay: Replay) -> tuple[LeastLead, ...]:
        """What is logged of a replay that has scores."""
        first, second = (self._least_leads(replay) for _ in range(2))
        if first != second:
            raise self.refusal("gives other conditions when it is shown the same scores again")
        if self._utility.parameters() != self._custom.parameters:
            raise self.refusal(f"no longer has the parameters {self._custom.parameters}")
        return first

    def gives_logged(self, replay: Replay) -> bool:
        if not replay.scores:
            return not replay.conditions
        found = self.measure(replay)
        is_as_long = len(found) == len(replay.conditions)
        return is_as_long and all(map(_are_alike, found, replay.conditions))

    def refusal(self, fault: str) -> BadInput:
        return BadInput(f"the Utility {self._custom.name} {fault}")

    def _is_shipped(self, found: object, observed: Observed) -> bool:
        """As `super().conditions` gives it. Our gates would not judge a changed copy."""
        return isinstance(found, ShippedCondition) and any(
            (each.name, each.threshold) == (found.name, found.threshold)
            and np.array_equal(each.values, found.values, equal_nan=True)
            for each in self._shipped.conditions(observed)
        )

    def _least_leads(self, replay: Replay) -> tuple[LeastLead, ...]:
        return tuple(
            LeastLead(each.name, _least(each.values), each.threshold)
            for each in self.at(replay.scores, replay.unsteered)
        )


def conditions_of(protocol: Protocol, shape: AnswerShape | None) -> CustomConditions | None:
    """None under a shipped Utility. Raises `MissingUtility` if the protocol lacks the code."""
    if protocol.custom is None or shape is None:
        return None
    return CustomConditions(protocol.custom, protocol, shape)


def are_derived(protocol: Protocol, shape: AnswerShape | None, *replays: Replay) -> bool:
    """Whether the code gives, from these replays' scores, the conditions that they logged."""
    conditions = conditions_of(protocol, shape)
    return conditions is None or all(map(conditions.gives_logged, replays))


class _Unusable(Exception):
    pass


def _iterated(returned: object) -> Iterable[object]:
    if returned is None:
        return ()
    if not isinstance(returned, Iterable):
        raise _Unusable(f"must `yield` its `Condition`s, and returns a {type(returned).__name__}")
    return returned


def _checked(condition: object) -> Condition:
    if not isinstance(condition, Condition):
        raise _Unusable(f"must yield `Condition`s, and yields a {type(condition).__name__}")
    name, leads, threshold = condition.name, np.asarray(condition.leads), condition.threshold
    if not isinstance(name, str) or not re.fullmatch(v3.OWN_NAME, name):
        raise _Unusable(f"names a condition {name!r}. {v3.OWN_NAME_IN_WORDS}")
    if name.lower() in GATES:
        raise _Unusable(f"names a condition {name!r}, which is the name of a shipped gate")
    if leads.dtype.kind not in "fiu":  # False would reach a threshold of 0
        raise _Unusable(f"must give {name!r} leads that are numbers: `a - b`, and not `a > b`")
    if not leads.size:
        raise _Unusable(f"gives {name!r} no leads. Yield it only where it applies")
    if not isinstance(threshold, numbers.Real) or not math.isfinite(threshold):
        raise _Unusable(f"must give {name!r} one finite threshold, and not {threshold!r}")
    return Condition(CUSTOM + name, leads.astype(float).ravel(), float(threshold))


def _least(leads: Array) -> float | None:
    return float(leads.min()) if np.isfinite(leads).all() else None


def _are_alike(found: LeastLead, logged: LeastLead) -> bool:
    if (found.name, found.holds) != (logged.name, logged.holds):
        return False
    numbers = np.array([(each.lead, each.threshold) for each in (found, logged)], float)
    return np.allclose(numbers[0], numbers[1], ROUNDING, ROUNDING, equal_nan=True)
