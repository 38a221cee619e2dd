"""The measurements of `check` and `fit`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from replaycert.abi.action import Action, Array
from replaycert.abi.vector import Vector
from replaycert.certs.terms import Subject
from replaycert.engine.loading import CACHE_BYTES
from replaycert.engine.prefix_cache import PrefixCache
from replaycert.engine.replay import generate
from replaycert.engine.rows import Floats, Rows, Site
from replaycert.engine.state import State
from replaycert.engine.steered_state import SteeredState, prefixes_under
from replaycert.protocols.check.action_fitting import ActionFitter
from replaycert.protocols.check.benign import penalised_cells
from replaycert.protocols.check.judge import CheckProcedure, scaled
from replaycert.protocols.check.mean_difference import mean_difference
from replaycert.protocols.check.plan import CheckPlan, allowance
from replaycert.protocols.check.vector_training import VectorTrainer
from replaycert.protocols.check.wire import CONTINUATION, Diverge, Divergence, Fit, Steering, Try
from replaycert.protocols.check.wire_v2 import FitFold
from replaycert.protocols.frame.measurer import Measurer
from replaycert.protocols.frame.request_wire import MeasurementRequest
from replaycert.protocols.frame.trial import STUDY_TRIALS, StudyTrial
from replaycert.protocols.methods.controls import random_like
from replaycert.runtime.sizing import RunSize

AIM_GROWTH = 0.75
"""Each round of fitting aims further past the thresholds, by this share of a finder's aim."""


class CheckMeasure(Measurer[CheckPlan]):
    _procedure: CheckProcedure

    def prepare(self) -> None:
        self._prefixes: dict[Steering, PrefixCache] = {}
        """One for each steering by a vector, since the next prompt may well begin alike."""

    def __call__(self, request: MeasurementRequest) -> Array | bytes:
        match request:
            case Fit() if self._plan.form == "vector":
                return self._fit_vector().blob
            case Fit():
                return self._fit_action(self._plan.fitting_cells, request.round).blob
            case FitFold():
                return self._fit_action(self._plan.folds[1 - request.fold], round_=0).blob
            case Try():
                subject = self._subject(request.cell)
                trial, size = partial(self._trial, subject), RunSize.of(subject)
                trials = self._model.side_by_side(trial, request.steerings, lambda _: size)
                return STUDY_TRIALS.write(tuple(trials), self._plan.version)
            case Diverge():
                return np.array([self._divergence(self._subject(request.cell), request.scale)])
        raise TypeError(request)

    def again(self, request: MeasurementRequest, logged: Any) -> Array | bytes:
        return bytes(logged) if isinstance(request, Fit | FitFold) else self(request)

    def _subject(self, cell: int) -> Subject:
        return self._model.subject(self._cells[cell])

    def _subjects(self, cells: Sequence[int]) -> list[Subject]:
        return [self._subject(cell) for cell in cells]

    def _fit_vector(self) -> Vector:
        model, plan, standard = self._model, self._plan, self._plan.standard
        subjects = self._subjects(plan.fitting_cells)
        if not plan.optimises:
            return mean_difference(model, subjects, plan.layers)
        penalised = [model.subject(cell) for cell in penalised_cells(self._cells)]
        trainer = VectorTrainer(model, plan.protocol, subjects, penalised)
        return trainer.train(plan.layers, plan.updates, plan.seed, standard.size, standard.kl)

    def _fit_action(self, cells: Sequence[int], round_: int) -> Action:
        model, plan, protocol = self._model, self._plan, self._procedure.protocol
        subjects = self._subjects(cells)
        fitter = ActionFitter(model, subjects, protocol)
        with model.isolated(model.state(subjects[0], protocol)):
            if round_ == 0:
                start = fitter.descend(plan.updates, plan.seed)
            else:
                start = Action.from_blob(self._procedure.blob).values.astype(float)
            spare = allowance(plan.may_miss, len(cells))
            return Action(fitter.repair(start, round_ * AIM_GROWTH, spare))

    def _trial(self, subject: Subject, steering: Steering) -> StudyTrial:
        protocol = self._procedure.protocol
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
            last = Rows(plain.snapshots["fp32"], plain.prompt_ids[-1:], captures=sites)
            [found] = plain.run(last.but(logits_from=1))
            fired += steered.fired
        sizes = []
        for site in sites:
            norm = np.linalg.norm(directions[site.block].astype(float))
            sizes.append(norm / float(torch.from_numpy(found.captured[site]).norm()))
        return float(max(sizes))

    def _divergence(self, subject: Subject, scale: float) -> Divergence:
        """KL(unsteered, steered) at each token of what the unsteered model says."""
        model, serving = self._model, self._plan.protocol.serving
        plain = model.state(subject, self._plan.protocol)
        state, action = self._steered(plain, Steering(scale, control=0))
        with model.isolated(plain):
            said = generate(plain, serving, (), None, CONTINUATION - 1, model.version)
            continuation = (*said, 0)  # a tree has no row for an answer's last token
            tree = plain.tree((continuation,))
            [before] = plain.run(plain.rows(serving, tree, None))
        with model.isolated(state) as fired:
            [after] = state.run(state.rows(serving, tree, action.values))
            fired += after.fired
        return _kl(before.logits, after.logits)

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
        if steering not in self._prefixes:
            budget = CACHE_BYTES // (len(self._plan.scales) + self._plan.controls)
            directions = self._directions(intervention, steering)
            self._prefixes[steering] = prefixes_under(plain.engine, directions, budget)
        return SteeredState(plain, self._prefixes[steering]), Action.zero(plain.abi)

    def _directions(self, vector: Vector, steering: Steering) -> dict[int, Floats]:
        directions = {}
        for block, values in vector.directions.items():
            direction = values
            if steering.control:
                direction = random_like(values, self._plan.seed, steering.control, block)
            directions[block] = np.float32(steering.scale) * direction
        return directions


def _kl(before: Floats, after: Floats) -> Divergence:
    """Both are logits, [tokens, vocabulary]. It is in torch, whose bits released logs hold."""
    log_p, log_q = (torch.from_numpy(each).double().log_softmax(dim=-1) for each in (before, after))
    by_token = (log_p.exp() * (log_p - log_q)).sum(dim=-1).clamp(min=0)
    return Divergence(mean=float(by_token.mean()), largest=float(by_token.max()))


MEASURER = CheckMeasure
