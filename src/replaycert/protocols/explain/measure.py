"""The measurements of `explain`: ablations, frozen updates, controls, and other targets' cost."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaycert.abi.action import Action, Array
from replaycert.protocols.explain import wire
from replaycert.protocols.explain.plan import ExplainPlan
from replaycert.protocols.explain.target_leads import TargetLeads
from replaycert.protocols.explain.wire_v2 import Cost
from replaycert.protocols.explain.wire_v3 import FreezeAll, Paths
from replaycert.protocols.frame.measurer import Measurer
from replaycert.protocols.frame.request_wire import MeasurementRequest
from replaycert.protocols.methods.controls import random_like
from replaycert.protocols.methods.least_energy import (
    Goal,
    actions_of,
    least_actions,
    replay_each,
    with_witnesses,
)
from replaycert.protocols.methods.least_wire import SEARCHES, EnergySearch, Least


class ExplainMeasure(Measurer[ExplainPlan]):
    def prepare(self) -> None:
        plan = self._plan
        self._abi = self._model.source.abi(plan.protocol)
        self._action = Action.from_blob(plan.action).values
        self._own = TargetLeads(self._model, plan, self._cells[0])

    def __call__(self, request: MeasurementRequest) -> Array | bytes:
        match request:
            case wire.Vary():
                return np.array([self._own.under(self._variations(request.controls))])
            case wire.FreezeUpdates():
                return np.array([self._own.frozen(self._action, request.frozen)])
            case FreezeAll():
                return np.array(list(map(self._paths, request.cells, request.actions)))
            case Cost():
                return SEARCHES.write(self._costs(request.cells), self._plan.version)
        raise TypeError(request)

    def again(self, request: MeasurementRequest, logged: Any) -> Array | bytes:
        match request:
            case wire.Reach():
                return self._reached(self._goal(request.cell), Action.from_blob(logged.action))
            case Cost():
                searches = tuple(
                    replay_each(self._model, self._goal(cell), actions_of(search))
                    for cell, search in zip(request.cells, logged, strict=True)
                )
                return SEARCHES.write(searches, self._plan.version)
        return self(request)

    def _variations(self, controls: int) -> list[NDArray[np.float32] | None]:
        """In the order that `Vary` stores."""
        actions = [None, self._action]
        for phase, port in product(range(self._abi.phases), range(self._abi.ports)):
            ablated = self._action.copy()
            ablated[phase, port] = 0
            actions.append(ablated)
        for number in range(controls):
            actions.append(random_like(self._action, self._plan.seed, number))
        return actions

    def _paths(self, cell: int, blob: bytes) -> Paths:
        leads = TargetLeads(self._model, self._plan, self._cells[cell])
        action = Action.from_blob(blob).values
        bare, steered = leads.under([None, action])
        [direct] = leads.frozen(action, [self._plan.updates])
        return Paths(bare, steered, direct)

    def _goal(self, cell: int) -> Goal:
        return Goal.of(self._model, self._cells[cell], self._plan.search, (self._plan.seed, cell))

    def _costs(self, cells: Sequence[int]) -> tuple[EnergySearch, ...]:
        goals = {cell: self._goal(cell) for cell in cells}
        zero = [Action.zero(self._abi)]
        searches = {cell: replay_each(self._model, goal, zero) for cell, goal in goals.items()}
        steered = [c for c in cells if Least.of(searches[c], self._plan.search).energy is None]
        sought = [goals[cell] for cell in steered]
        least = least_actions(self._model, sought)
        if 0 in steered:  # the run's own target, for which a witness is known
            [again] = least_actions(
                self._model, [goals[0]._replace(known=self._action.astype(float))]
            )
            least[0] = min(least[0], again, key=lambda found: found.rank)
        searches.update(zip(steered, with_witnesses(self._model, sought, least), strict=True))
        if 0 in steered:
            searches[0] = self._no_worse_than_the_run(goals[0], searches[0])
        return tuple(searches.values())

    def _no_worse_than_the_run(self, goal: Goal, search: EnergySearch) -> EnergySearch:
        own, found = Action(self._action), Least.of(search, goal.protocol).certified_energy
        if found is not None and found <= own.energy:
            return search
        return search[0], *replay_each(self._model, goal, [own])

    def _reached(self, goal: Goal, action: Action) -> bytes:
        [tried] = replay_each(self._model, goal, [action])
        return wire.REACHED.write(wire.Reached(tried.action, tried.trial), self._plan.version)


MEASURER = ExplainMeasure
