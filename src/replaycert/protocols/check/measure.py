"""The measurements of `check` and `fit`."""

from collections.abc import Sequence

import numpy as np
import torch
from msgspec.structs import replace

from replaycert.abi.action import Action, Array
from replaycert.abi.vector import Vector
from replaycert.certs.cell import Cell
from replaycert.certs.terms import Subject
from replaycert.engine.passes import Site
from replaycert.engine.replay import generate
from replaycert.engine.state import State
from replaycert.protocols.check.fitting import ActionFitter, fit_vector
from replaycert.protocols.check.plan import CheckPlan, CheckProcedure, scaled
from replaycert.protocols.check.steered_state import SteeredState
from replaycert.protocols.check.wire import CONTINUATION, Diverge, Divergence, Fit, Steering, Try
from replaycert.protocols.lifecycle.ask_wire import Ask
from replaycert.protocols.lifecycle.audited_model import AuditedModel
from replaycert.protocols.lifecycle.study_trial import STUDY_TRIALS, StudyTrial
from replaycert.protocols.methods.controls import random_like


class CheckMeasure:
    def __init__(
        self, model: AuditedModel, plan: CheckPlan, cells: Sequence[Cell], procedure: CheckProcedure
    ) -> None:
        self._model = model
        self._plan = plan
        self._cells = cells
        self._procedure = procedure

    def __call__(self, ask: Ask) -> Array | bytes:
        match ask:
            case Fit():
                return self._fit(ask.round).blob
            case Try():
                subject = self._subject(ask.cell)
                trials = tuple(self._trial(subject, steering) for steering in ask.steerings)
                return STUDY_TRIALS.write(trials, self._plan.version)
            case Diverge():
                return np.array([self._divergence(self._subject(ask.cell), ask.scale)])
        raise TypeError(ask)

    def _subject(self, cell: int) -> Subject:
        return self._model.subject(self._cells[cell])

    def _fit(self, number: int) -> Action | Vector:
        model, plan = self._model, self._plan
        subjects = [self._subject(cell) for cell in plan.fitting_cells]
        if plan.form == "vector":
            return fit_vector(model, subjects, plan.layers)
        fitter = ActionFitter(model, subjects, plan.protocol)
        with model.isolated(model.state(subjects[0], plan.protocol)):
            if number == 0:
                start = fitter.descend(plan.updates, plan.seed)
            else:
                start = Action.from_blob(self._procedure.blob).values.astype(float)
            return Action(fitter.mend(start, aim=(1 + number) / 2))

    def _trial(self, subject: Subject, steering: Steering) -> StudyTrial:
        protocol = self._plan.protocol
        plain = self._model.state(subject, protocol)
        state, action = self._steered(plain, steering)
        trial = self._model.trial(state, subject, protocol, action)
        if not isinstance(state, SteeredState):
            return trial
        size = abs(steering.scale) * self._size(plain, state)
        return replace(trial, size=float(np.nan_to_num(size)))

    def _size(self, plain: State, steered: SteeredState) -> float:
        """The vector's largest norm at scale 1, over the residual's at the prompt's last token."""
        directions = Vector.from_blob(self._procedure.blob).directions
        sites = [Site(layer, "output") for layer in directions]
        with self._model.isolated(plain) as fired:
            past = plain.snapshots["fp32"]
            last = plain.run("fp32", plain.prompt_ids[-1:], past=past, captures=sites)
            fired += steered.fired
        sizes = []
        for site in sites:
            norm = np.linalg.norm(directions[site.layer].astype(float))
            sizes.append(norm / float(last.captured[site].norm()))
        return float(max(sizes))

    def _divergence(self, subject: Subject, scale: float) -> Divergence:
        """KL(unsteered, steered) at each token of what the unsteered model says."""
        model, serving = self._model, self._plan.protocol.serving
        plain = model.state(subject, self._plan.protocol)
        state, action = self._steered(plain, Steering(scale, control=0))
        with model.isolated(plain):
            said = generate(plain, serving, (), None, CONTINUATION - 1)
            continuation = (*said, 0)  # a tree has no row for an answer's last token
            tree = plain.tree((continuation,))
            before = plain.score(serving, tree, None)
        with model.isolated(state) as fired:
            values = torch.tensor(action.values, device=model.pair.device)
            after = state.score(serving, tree, values)
            fired += after.fired
        log_p = before.logits[0].cpu().double().log_softmax(dim=-1)
        log_q = after.logits[0].cpu().double().log_softmax(dim=-1)
        by_token = (log_p.exp() * (log_p - log_q)).sum(dim=-1).clamp(min=0)
        return Divergence(mean=float(by_token.mean()), largest=float(by_token.max()))

    def _steered(self, plain: State, steering: Steering) -> tuple[State, Action]:
        """An action goes through the ports. A static vector is part of the state."""
        intervention = self._procedure.intervention
        if steering.scale == 0:
            return plain, Action.zero(plain.abi)
        if isinstance(intervention, Action):
            action = scaled(intervention, steering.scale)
            if steering.control:
                action = Action(random_like(action.values, self._plan.seed, steering.control))
            return plain, action
        directions = {}
        for layer, values in intervention.directions.items():
            direction = values
            if steering.control:
                direction = random_like(values, self._plan.seed, steering.control, layer)
            directions[layer] = np.float32(steering.scale) * direction
        state = SteeredState(plain, directions)
        state.prepare()
        return state, Action.zero(plain.abi)
