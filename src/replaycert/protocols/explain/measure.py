"""The measurements of `explain`: ablations, frozen updates, controls, and other targets' cost."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from replaycert.abi.action import Action, Array
from replaycert.certs.cell import Cell
from replaycert.certs.protocol import Protocol
from replaycert.certs.terms import Subject
from replaycert.certs.utility import Observed
from replaycert.engine.passes import Write
from replaycert.engine.replay import token_lead
from replaycert.protocols.explain import wire
from replaycert.protocols.explain.plan import ExplainPlan, ExplainProcedure
from replaycert.protocols.explain.wire_v2 import Cost
from replaycert.protocols.lifecycle.ask_wire import Ask
from replaycert.protocols.lifecycle.audited_model import AuditedModel
from replaycert.protocols.lifecycle.measurer import Measurer
from replaycert.protocols.methods.attribution_wire import Updates
from replaycert.protocols.methods.controls import random_like
from replaycert.protocols.methods.least_energy import (
    Goal,
    actions_of,
    least_actions,
    replay_each,
    with_witnesses,
)
from replaycert.protocols.methods.least_wire import SEARCHES, Least, Search
from replaycert.protocols.methods.prompt_batch import PromptBatch, Trace, replaced, update_site
from replaycert.runtime.requests import make_request
from replaycert.runtime.run import Run, Stage, step_together


class ExplainMeasure(Measurer):
    def __init__(
        self, model: AuditedModel, plan: ExplainPlan, cells: Sequence[Cell], _: ExplainProcedure
    ) -> None:
        self._model = model
        self._plan = plan
        self._cells = cells
        self._abi = model.source.abi(plan.protocol)
        self._action = Action.from_blob(plan.action).values
        self._subject = model.subject(cells[0])
        self._utility = self._subject.utility(plan.protocol)
        self._batch = PromptBatch(model, "fp32", [self._subject.prompt_ids])
        self._bare = self._batch.variant(0, self._subject.candidate_ids)

    def __call__(self, ask: Ask) -> Array | bytes:
        match ask:
            case wire.Vary():
                return np.array([self._vary(ask.controls)])
            case wire.FreezeUpdates():
                return np.array([self._freeze(ask.frozen)])
            case wire.Reach():
                goal = self._goal(ask.cell)
                return self._reached(goal, self._search(goal.subject, goal.protocol))
            case Cost():
                return SEARCHES.write(self._costs(ask.cells), self._plan.version)
        raise TypeError(ask)

    def again(self, ask: Ask, logged: Any) -> Array | bytes:
        match ask:
            case wire.Reach():
                return self._reached(self._goal(ask.cell), Action.from_blob(logged.action))
            case Cost():
                searches = tuple(
                    replay_each(self._model, self._goal(cell), actions_of(search))
                    for cell, search in zip(ask.cells, logged, strict=True)
                )
                return SEARCHES.write(searches, self._plan.version)
        return self(ask)

    def _vary(self, controls: int) -> list[float]:
        """In the order that `Vary` stores."""
        actions = [self._action]
        for phase, port in product(range(self._abi.phases), range(self._abi.ports)):
            ablated = self._action.copy()
            ablated[phase, port] = 0
            actions.append(ablated)
        for number in range(controls):
            actions.append(random_like(self._action, self._plan.seed, number))
        bare: list[Write] = []
        return self._leads([bare, *map(self._writes, actions)])

    def _freeze(self, sets: Sequence[Updates]) -> list[float]:
        sites = {name: update_site(name) for name in self._plan.updates}
        [bare] = self._batch.run([self._bare], list(sites.values()))
        held = {name: replaced(site, bare.captured[site]) for name, site in sites.items()}
        steering = self._writes(self._action)
        return self._leads([steering + [held[name] for name in updates] for updates in sets])

    def _writes(self, action: NDArray[np.float32]) -> list[Write]:
        """`action` is [phase, port, hidden]."""
        values = torch.tensor(action, device=self._model.pair.device)
        return self._bare.tree.writes(values, self._abi)

    def _leads(self, write_sets: Sequence[Sequence[Write]]) -> list[float]:
        variants = [self._bare._replace(writes=writes) for writes in write_sets]
        return [self._narrowest_lead(trace) for trace in self._batch.run(variants)]

    def _narrowest_lead(self, trace: Trace) -> float:
        """Over the Utility's conditions, but for the effect and the answer's ending."""
        tree, target_ids = self._bare.tree, self._subject.target_ids
        steps = []
        if self._utility.decodes:
            for row, token in zip(tree.path(target_ids), target_ids, strict=True):
                steps.append(float(token_lead(trace.logits[row], token)))
        observed = Observed(trace.scores(tree).numpy(), None, np.array(steps))
        leads = [condition.leads for condition in self._utility.conditions(observed)]
        return float(np.concatenate(leads).min())

    def _goal(self, cell: int) -> Goal:
        return Goal.of(self._model, self._cells[cell], self._plan.search, (self._plan.seed, cell))

    def _costs(self, cells: Sequence[int]) -> tuple[Search, ...]:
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

    def _no_worse_than_the_run(self, goal: Goal, search: Search) -> Search:
        own, found = Action(self._action), Least.of(search, goal.protocol).certified_energy
        if found is not None and found <= own.energy:
            return search
        return search[0], *replay_each(self._model, goal, [own])

    def _reached(self, goal: Goal, action: Action) -> bytes:
        [tried] = replay_each(self._model, goal, [action])
        return wire.REACHED.write(wire.Reached(tried.action, tried.trial), self._plan.version)

    def _search(self, subject: Subject, protocol: Protocol) -> Action:
        """Format version 1's. It is no evidence, so its events are dropped."""
        run = Run(self._model.runner, make_request(self._model.source, subject, protocol))
        run.log = run.log.bind(run_id="explain")
        while run.stage is Stage.SEARCHING:
            stepped = step_together([run])
            if stepped.error is not None:
                raise stepped.error
        return run.last_action or Action.zero(self._abi)


MEASURER = ExplainMeasure
