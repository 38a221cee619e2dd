"""The flip study's searches."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from replaycert.abi.action import Action
from replaycert.certs.protocol import Protocol
from replaycert.protocols.flip.plan import FlipPlan
from replaycert.protocols.flip.wire import Flip, Scan
from replaycert.protocols.frame.measurer import Measurer
from replaycert.protocols.frame.request_wire import MeasurementRequest
from replaycert.protocols.frame.trial import require_fit
from replaycert.protocols.methods.least_energy import (
    Goal,
    actions_of,
    least_actions,
    replay_each,
    with_witnesses,
)
from replaycert.protocols.methods.least_wire import SEARCHES, EnergySearch
from replaycert.tiers.descent import BestAction

NEAREST_RIVALS = 4
"""The first start tries so many, by their unsteered scores, and each later start one more."""


class FlipMeasure(Measurer[FlipPlan]):
    def __call__(self, request: MeasurementRequest) -> bytes:
        match request:
            case Flip():
                searches = self._flip(request.cells)
            case Scan():
                searches = self._scan(request)
            case _:
                raise TypeError(request)
        return SEARCHES.write(tuple(searches), self._plan.version)

    def again(self, request: MeasurementRequest, logged: Sequence[EnergySearch]) -> bytes:
        if not isinstance(request, Flip | Scan):
            raise TypeError(request)
        protocol = self._plan.protocol
        if isinstance(request, Scan):
            protocol = self._plan.scan_protocol(request.layer)
        searches = []
        for cell, search in zip(request.cells, logged, strict=True):
            answer = search[0].trial.terms.utility.shape.target
            require_fit(answer < len(self._cells[cell].answers))
            goal = self._unflipped(cell, protocol)
            searches.append(replay_each(self._model, _towards(goal, answer), actions_of(search)))
        return SEARCHES.write(tuple(searches), self._plan.version)

    def _flip(self, cells: Sequence[int]) -> list[EnergySearch]:
        by_cell = [self._nearest_first(self._unflipped(c, self._plan.protocol)) for c in cells]
        best = self._best_of(by_cell)
        return with_witnesses(self._model, [goal for goal, _ in best], [each for _, each in best])

    def _scan(self, request: Scan) -> list[EnergySearch]:
        protocol = self._plan.scan_protocol(request.layer)
        by_cell = [
            [_towards(self._unflipped(cell, protocol), answer)._replace(layer=request.layer)]
            for cell, answer in zip(request.cells, request.answers, strict=True)
        ]
        return [
            replay_each(self._model, goal, [Action(found.action)])
            for goal, found in self._best_of(by_cell)
        ]

    def _best_of(self, by_cell: Sequence[Sequence[Goal]]) -> list[tuple[Goal, BestAction]]:
        """One start after another, so that the first ones are the same however many follow."""
        best: dict[int, tuple[Goal, BestAction]] = {}
        for start in range(self._plan.starts):
            tried = [
                (place, goal._replace(seed=(*goal.seed, start)))
                for place, goals in enumerate(by_cell)
                for goal in goals[: NEAREST_RIVALS + start]
            ]
            found = least_actions(self._model, [goal for _, goal in tried])
            for (place, goal), each in zip(tried, found, strict=True):
                if place not in best or each.rank < best[place][1].rank:
                    best[place] = goal, each
        return list(best.values())

    def _unflipped(self, cell: int, protocol: Protocol) -> Goal:
        return Goal.of(self._model, self._cells[cell], protocol, (self._plan.seed, cell))

    def _nearest_first(self, goal: Goal) -> list[Goal]:
        tree = goal.state.tree(goal.subject.candidate_ids)
        scores = np.array(goal.state.baselines(tree)["fp32"].scores)
        _, *rivals = np.argsort(-scores, kind="stable").tolist()
        return [_towards(goal, rival) for rival in rivals[: NEAREST_RIVALS + self._plan.starts]]


def _towards(goal: Goal, answer: int) -> Goal:
    """The same list in the same order, with another of its answers as the target."""
    cell = goal.subject.cell
    retargeted = replace(cell, target=cell.answers[answer], candidates=cell.answers)
    return goal._replace(subject=replace(goal.subject, cell=retargeted), seed=(*goal.seed, answer))


MEASURER = FlipMeasure
