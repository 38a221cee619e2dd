"""Letting a run's last tier go past the cohort's energy, once nothing under it has passed.

Finders stay under `cohort_energy`, the P99 that a cohort is held to. If they always did, no cohort
could miss it. So the last quarter of the last tier's budget may go up to the action's own limit.
"""

from collections import Counter
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from replaycert.abi.action import Array
from replaycert.engine.probe import Finder, Frame, Probe, Proposal, Query, Search

PARTS = 4
"""The budget is cut into so many, and the last may pass the cohort's energy."""
AT_THE_LIMIT = 0.98


def widening(finder: Finder) -> Finder:
    def search(probe: Probe, budget: int) -> Search:
        if probe.is_for_rule or probe.limits.cohort_energy >= probe.limits.energy:
            return finder(probe, budget)
        return _Widening(finder, probe, budget).search()

    return search


class _Widening:
    def __init__(self, finder: Finder, probe: Probe, budget: int) -> None:
        self._finder = finder
        self._probe = probe
        self._budget = budget
        self._reserve = max(1, budget // PARTS)
        self._reads: Counter[str] = Counter()
        self._slacks: dict[int, float] = {}
        """The worst of each action that was read, and that replay has not refused."""
        self._is_held_back = False
        """Whether the search has stood at the cohort's energy, and may not pass it yet."""
        self._frame: Frame | None = None

    def search(self) -> Search:
        """A finder goes on from where it is. One that gave up early begins again."""
        yield from self._relay(self._budget)
        if self._may_begin_again:
            self._widen()
            yield from self._relay(min(self._reserve, self._left))

    @property
    def _left(self) -> int:
        return self._budget - max(self._reads.values(), default=0)

    @property
    def _may_begin_again(self) -> bool:
        return self._is_held_back and self._left > 0

    def _widen(self) -> None:
        limits = self._probe.limits
        self._probe.limits = replace(limits, cohort_energy=limits.energy)
        self._is_held_back = False

    def _relay(self, budget: int) -> Search:
        answer = None
        with closing(self._finder(self._probe, budget)) as inner, suppress(StopIteration):
            while True:
                request = inner.send(answer)
                if isinstance(request, Proposal):
                    answer = None
                    yield from self._propose(request)
                else:
                    answer = yield from self._ask(request)

    def _propose(self, proposal: Proposal) -> Search:
        """A tier has few proposals, so none goes on a known miss while there is more to try."""
        is_miss = self._slacks.pop(_key(proposal.action.values), 0.0) < 0
        if not (is_miss and self._may_begin_again):
            yield proposal

    def _ask(self, query: Query) -> Generator[Query, Any, Any]:
        if query.call == "frame":  # a tier may ask once
            if self._frame is None:
                self._frame = yield query
            return self._frame
        if query.call == "gradient" and self._left < self._reserve and not self._has_a_pass():
            self._widen()
        answer = yield query
        if query.call == "read":
            self._note(query, answer.slacks)
        return answer

    def _note(self, query: Query, slacks: Array) -> None:
        self._reads[query.precision] += 1
        key, limits = _key(query.argument), self._probe.limits
        self._slacks[key] = min(self._slacks.get(key, np.inf), float(slacks.min(initial=np.inf)))
        energy = np.vdot(query.argument, query.argument)
        if limits.cohort_energy < limits.energy and energy >= AT_THE_LIMIT * limits.cohort_energy:
            self._is_held_back = True

    def _has_a_pass(self) -> bool:
        return any(slack > 0 for slack in self._slacks.values())


def _key(action: ArrayLike) -> int:
    return hash(np.asarray(action, dtype=np.float32).tobytes())
