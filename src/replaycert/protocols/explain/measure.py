"""Explaining a certified run: ablations, frozen updates, controls, and other targets' cost."""

from collections.abc import Sequence
from contextlib import closing
from itertools import product
from os import fspath

import numpy as np
import torch
from msgspec.structs import replace

from replaycert.abi.action import Action, Array
from replaycert.audit.store import Store
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.cell import Cell
from replaycert.certs.events import Logged
from replaycert.certs.gates import lead
from replaycert.certs.terms import Subject, Terms
from replaycert.defaults import model_name, store_path
from replaycert.engine.forward import Write
from replaycert.engine.loading import ModelSource
from replaycert.engine.replay import token_lead
from replaycert.errors import BadInput
from replaycert.protocols.explain.plan import ExplainPlan, FreezeUpdates, Reach, Reached, Vary
from replaycert.protocols.lifecycle.audited_model import AuditedModel
from replaycert.protocols.lifecycle.step_runner import (
    AnyPath,
    Measure,
    OnProgress,
    checked,
    session,
)
from replaycert.protocols.lifecycle.steps import Ask, StudyState
from replaycert.protocols.lifecycle.study_report import StudyReport
from replaycert.protocols.methods.attribution import Rule, downstream
from replaycert.protocols.methods.attribution_report import present_explanation
from replaycert.protocols.methods.controls import random_like
from replaycert.protocols.methods.prompt_batch import PromptBatch, Trace, replaced, update_site
from replaycert.runtime.requests import make_request, make_subject
from replaycert.runtime.run import Stepper
from replaycert.wire.v1 import PHASES, PORTS

OTHER_TARGETS = 4
ARBITRARY = "green", "seven", "table", "river", "north"


def explain(
    run_id: str,
    out: AnyPath | None = None,
    *,
    others: Sequence[str] = (),
    controls: int = 8,
    model: AnyPath | None = None,
    device: str = "cpu",
    store: AnyPath | None = None,
    key_file: AnyPath | None = None,
    on_progress: OnProgress | None = None,
) -> StudyReport:
    """Ask why a run's certified action works. `others` are the targets to compare its cost with."""
    with closing(Store(store_path(store))) as opened:
        run = StoredRun.find(opened, run_id)
        if not (run.verdict and run.verdict.action):
            status = run.verdict.status if run.verdict else "open"
            raise BadInput(f"the run is {status}, so it has no certified action to explain")
        terms, cell, action = run.terms, run.subject.cell, run.last_action
    if action.is_zero:
        raise BadInput("the run needed no steering, so there is no action to explain")
    name, revision = (fspath(model), None) if model else (terms.model.name, terms.model.revision)
    source = ModelSource(model_name(name), revision, device)
    cells = [
        cell,
        *(replace(cell, target=t, candidates=cell.answers) for t in others or _others(cell, terms)),
    ]
    if len(cell.answers) == 1:
        cells[1:] = [replace(each, candidates=()) for each in cells[1:]]
    for each in cells:
        make_subject(source, each)
    plan = checked(
        ExplainPlan,
        model=source.name,
        cells=len(cells),
        run_id=run.id,
        action=action.blob,
        protocol=terms.protocol,
        layers=terms.layers,
        depth=terms.model.depth,
        controls=controls,
        rule=Rule(),
        seed=0,
    )

    def apparatus(
        model: AuditedModel, plan: ExplainPlan, cells: Sequence[Cell], _: StudyState
    ) -> Measure:
        if differences := terms.model.differences(model.pair.identity):
            raise BadInput(f"this is not the run's model: {'; '.join(differences)}")
        return _Apparatus(model, plan, cells)

    with session(plan, [cells], f"Run {run.id[:8]}", out, store, key_file) as held:
        held.advance(source, apparatus, on_progress)
        return held.report(present_explanation)


def _others(cell: Cell, terms: Terms) -> list[str]:
    """Rivals from across the list, and where the whole vocabulary competes, arbitrary words."""
    rivals = [answer for answer in cell.answers if answer != cell.target.strip()]
    words = [
        word for word in ARBITRARY if word not in cell.answers and terms.protocol.utility == "emit"
    ]
    return [*rivals[:: max(1, len(rivals) // OTHER_TARGETS)], *words][:OTHER_TARGETS]


class _Apparatus:
    def __init__(self, model: AuditedModel, plan: ExplainPlan, cells: Sequence[Cell]) -> None:
        self._model, self._plan, self._cells = model, plan, cells
        self._subject, self._action = model.subject(cells[0]), Action.from_blob(plan.action).values
        self._batch = PromptBatch(model, "fp32", [self._subject.prompt_ids])
        self._variant = self._batch.variant(0, self._subject.candidate_ids)

    def __call__(self, ask: Ask) -> Array | Reached:
        action = self._action
        match ask:
            case Vary():
                ablated = [action.copy() for _ in range(PHASES * PORTS)]
                for each, write in zip(ablated, product(range(PHASES), range(PORTS)), strict=True):
                    each[write] = 0
                randoms = (random_like(action, self._plan.seed, n) for n in range(ask.controls))
                return self._leads([[], *map(self._writes, (action, *ablated, *randoms))])
            case FreezeUpdates():
                sites = list(map(update_site, downstream(self._plan.layers[0], self._plan.depth)))
                [bare] = self._batch.run([self._variant], sites)
                held = (
                    [replaced(s, bare.captured[s]) for s in map(update_site, f)] for f in ask.frozen
                )
                return self._leads([[*self._writes(action), *each] for each in held])
            case Reach():
                return self._reach(self._model.subject(self._cells[ask.cell]))
        raise TypeError(ask)

    def _writes(self, action: np.ndarray) -> list[Write]:
        return self._variant.tree.writes(
            torch.tensor(action, device=self._model.pair.device), self._plan.layers
        )

    def _leads(self, variants: Sequence[Sequence[Write]]) -> Array:
        lanes = [self._variant._replace(writes=writes) for writes in variants]
        return np.array([list(map(self._narrowest, self._batch.run(lanes)))])

    def _narrowest(self, trace: Trace) -> float:
        """The least of the margin and, under `emit`, each token's lead over the vocabulary."""
        subject, tree, leads = self._subject, self._variant.tree, []
        if len(subject.candidate_ids) > 1:
            leads.append(lead(tree.scores(trace.logits).tolist(), subject.cell.target_index))
        if self._plan.protocol.utility == "emit":
            rows = trace.logits[tree.path(subject.target_ids)]
            leads += map(float, map(token_lead, rows, subject.target_ids))
        return min(leads)

    def _reach(self, subject: Subject) -> Reached:
        model, protocol = self._model, self._plan.search
        last = _LastProposal(Action(np.zeros_like(self._action)))
        stepper = Stepper(
            model.runner, make_request(model.source, subject, protocol), lambda *_: last
        )
        while stepper.step():
            pass
        tried = model.tried(model.state(subject, protocol), subject, protocol, last.action)
        return Reached(last.action.blob, tried)


class _LastProposal:
    """Stands in for the ledger. The search is no evidence; the replay that follows it is."""

    id = "explain"

    def __init__(self, action: Action) -> None:
        self.action = action

    def record(self, logged: Logged, *, goes_on: bool) -> None:
        self.action = logged.action or self.action

    def decide(self, reason: str) -> None:
        return None
