"""The measurements of `check` and `fit`."""

from collections.abc import Sequence

import numpy as np
import torch
from msgspec.structs import replace

from replaycert.abi.action import Action, Array
from replaycert.abi.vector import Vector
from replaycert.certs.cell import Cell
from replaycert.certs.terms import Subject
from replaycert.engine.forward import Site
from replaycert.engine.replay import generate
from replaycert.engine.state import State
from replaycert.protocols.check.fitting import ActionFitter, fit_vector
from replaycert.protocols.check.plan import CheckPlan, Diverge, Fit, Try, Variant, scaled
from replaycert.protocols.check.steered_state import SteeredState
from replaycert.protocols.lifecycle.audited_model import AuditedModel
from replaycert.protocols.lifecycle.steps import Ask, StudyState
from replaycert.protocols.lifecycle.study_trial import StudyTrial
from replaycert.protocols.methods.controls import random_like
from replaycert.wire.v1 import PHASES, PORTS

CONTINUATION = 32


class CheckApparatus:
    def __init__(
        self, model: AuditedModel, plan: CheckPlan, cells: Sequence[Cell], study_state: StudyState
    ) -> None:
        self._model, self._plan, self._cells, self._study_state = model, plan, cells, study_state
        self._zero = Action(np.zeros((PHASES, PORTS, model.pair.identity.hidden)))

    def __call__(self, ask: Ask) -> object:
        match ask:
            case Fit():
                return self._fit(ask.round).blob
            case Try():
                subject = self._model.subject(self._cells[ask.cell])
                return [self._try(subject, variant) for variant in ask.variants]
            case Diverge():
                return self._diverge(self._model.subject(self._cells[ask.cell]), ask.scale)
        raise TypeError(ask)

    def _fit(self, number: int) -> Action | Vector:
        model, plan = self._model, self._plan
        subjects = [model.subject(self._cells[cell]) for cell in plan.ranges[0]]
        if plan.form == "vector":
            return fit_vector(model, subjects, plan.layers)
        fitter = ActionFitter(model, subjects, plan.protocol)
        with model.isolated(model.state(subjects[0], plan.protocol)):
            if number:
                start = Action.from_blob(self._study_state.intervention).values.astype(float)
            else:
                start = fitter.descend(plan.updates, plan.seed)
            return Action(fitter.mend(start, aim=(1 + number) / 2))

    def _try(self, subject: Subject, variant: Variant) -> StudyTrial:
        model, protocol = self._model, self._plan.protocol
        plain = model.state(subject, protocol)
        state, action = self._steered(plain, variant)
        tried = model.tried(state, subject, protocol, action)
        if not isinstance(state, SteeredState):
            return tried
        directions = Vector.from_blob(self._study_state.intervention).directions
        sites = [Site(layer, "output") for layer in directions]
        with model.isolated(plain) as fired:
            last = plain.run(
                "fp32", plain.prompt_ids[-1:], past=plain.snapshots["fp32"], captures=sites
            )
            fired += state.fired
        sizes = [
            np.linalg.norm(directions[s.layer].astype(float)) / float(last.captured[s].norm())
            for s in sites
        ]
        return replace(tried, size=float(np.nan_to_num(abs(variant[0]) * max(sizes))))

    def _diverge(self, subject: Subject, scale: float) -> Array:
        """KL(unsteered, steered) at each token of what the unsteered model says."""
        model, serving = self._model, self._plan.protocol.serving
        plain = model.state(subject, self._plan.protocol)
        state, action = self._steered(plain, (scale, 0))
        with model.isolated(plain):
            tree = plain.tree(((*generate(plain, serving, (), None, CONTINUATION - 1), 0),))
            before = plain.score(serving, tree, None)
        with model.isolated(state) as fired:
            after = state.score(
                serving, tree, torch.tensor(action.values, device=model.pair.device)
            )
            fired += after.fired
        p, q = (done.logits[0].cpu().double().log_softmax(dim=-1) for done in (before, after))
        each = (p.exp() * (p - q)).sum(dim=-1).clamp(min=0)
        return np.array([[float(each.mean()), float(each.max())]])

    def _steered(self, plain: State, variant: Variant) -> tuple[State, Action]:
        (scale, control), blob = variant, self._study_state.intervention
        preimage = self._plan.seed, control
        if not scale:
            return plain, self._zero
        if self._plan.form == "action":
            action = scaled(Action.from_blob(blob), scale)
            return plain, Action(random_like(action.values, *preimage)) if control else action
        directions = {
            layer: np.float32(scale)
            * (random_like(values, *preimage, layer) if control else values)
            for layer, values in Vector.from_blob(blob).directions.items()
        }
        (state := SteeredState(plain, directions)).prepare()
        return state, self._zero
