"""The measurements of `explain`: ablations, frozen updates, controls, and other targets' cost."""

from collections.abc import Sequence
from itertools import product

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
from replaycert.protocols.explain.plan import ExplainPlan
from replaycert.protocols.lifecycle.ask_wire import Ask
from replaycert.protocols.lifecycle.audited_model import AuditedModel
from replaycert.protocols.methods.attribution_wire import Updates
from replaycert.protocols.methods.controls import random_like
from replaycert.protocols.methods.prompt_batch import PromptBatch, Trace, replaced, update_site
from replaycert.runtime.requests import make_request
from replaycert.runtime.run import Run, Stage, step_together


class ExplainMeasure:
    def __init__(self, model: AuditedModel, plan: ExplainPlan, cells: Sequence[Cell]) -> None:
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
                return wire.REACHED.write(self._reach(self._cells[ask.cell]), self._plan.version)
        raise TypeError(ask)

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

    def _reach(self, cell: Cell) -> wire.Reached:
        model, protocol = self._model, self._plan.search
        subject = model.subject(cell)
        action = self._search(subject, protocol)
        trial = model.trial(model.state(subject, protocol), subject, protocol, action)
        return wire.Reached(action.blob, trial)

    def _search(self, subject: Subject, protocol: Protocol) -> Action:
        """The search is no evidence, so its events are dropped. The trial that follows it is."""
        run = Run(self._model.runner, make_request(self._model.source, subject, protocol))
        run.log = run.log.bind(run_id="explain")
        while run.stage is Stage.SEARCHING:
            stepped = step_together([run])
            if stepped.error is not None:
                raise stepped.error
        return run.last_action or Action.zero(self._abi)
