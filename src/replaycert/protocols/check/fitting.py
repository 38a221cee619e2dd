"""RunFacts one intervention for many cells. A mistake here can only cause a miss."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import count, islice

import numpy as np
import scipy.special
import torch

from replaycert.abi.action import Array
from replaycert.abi.projection import project
from replaycert.abi.vector import Vector
from replaycert.certs.protocol import Protocol
from replaycert.certs.terms import Subject
from replaycert.engine.forward import Site
from replaycert.engine.probe import Query, Reading
from replaycert.protocols.lifecycle.audited_model import AuditedModel
from replaycert.protocols.methods.prompt_batch import PromptBatch
from replaycert.tiers.objective import Objective
from replaycert.tiers.queries import answer
from replaycert.tiers.steps import AIM, emphasis, gap, least_change, unit
from replaycert.wire.v1 import PHASES, PORTS

CELLS_TOGETHER, GAUGES_KEPT = 6, 64
FIRST_STEP, LAST_STEP, MENDING_STEP = 0.5, 0.08, 0.06
"""In lengths of the largest action."""
MOMENTUM = 0.7
SWEEPS, STEPS_IN_A_SWEEP, OVERSHOOT = 10, 3, 0.08


class ActionFitter:
    def __init__(
        self, model: AuditedModel, subjects: Sequence[Subject], protocol: Protocol
    ) -> None:
        self._model, self._subjects, self._protocol = model, subjects, protocol
        self._shape = PHASES, PORTS, model.pair.identity.hidden
        self._reach = float(np.linalg.norm(project(np.ones(self._shape), protocol.limits)))
        self._gauge = lru_cache(GAUGES_KEPT)(self._make_gauge)
        self._asked: list[Objective] = []

    def descend(self, updates: int, seed: int) -> Array:
        """Follow what the cells have in common, as far as the limits allow.

        It does not stop at the first pass, because slack to spare is what carries to new prompts.
        """
        action, velocity = np.zeros((2, *self._shape))
        rng = np.random.default_rng(seed)
        order = (int(cell) for _ in count() for cell in rng.permutation(len(self._subjects)))
        for step in self._reach * np.geomspace(FIRST_STEP, LAST_STEP, updates):
            cells = list(dict.fromkeys(islice(order, CELLS_TOGETHER)))
            shortfalls = [-reading.slacks for reading in self._read(cells, action)]
            weights = [emphasis(each) * scipy.special.expit(2 * gap(each)) for each in shortfalls]
            velocity = MOMENTUM * velocity + unit(self._gradients(weights).sum(axis=0))
            action = project(action + step * unit(velocity), self._protocol.limits)
        return action

    def mend(self, action: Array, aim: float) -> Array:
        """Bring in the cells that still miss, by the least change. `aim` scales a finder's aim."""
        everyone = list(range(len(self._subjects)))
        for _ in range(SWEEPS):
            worst = np.array([each.max() for each in self._shortfalls(everyone, action, aim)])
            if not 0 < worst.max() < np.inf:
                break
            cells = np.argsort(-worst)[:CELLS_TOGETHER].tolist()
            for _ in range(STEPS_IN_A_SWEEP):
                action = self._mended(action, self._shortfalls(cells, action, aim))
        return action

    def _mended(self, action: Array, shortfalls: list[Array]) -> Array:
        gradients = self._gradients([emphasis(each, 0.1) for each in shortfalls])
        # Writes are at their limits, so projection would take back any step that lengthens one.
        along = action / np.linalg.norm(action, axis=-1, keepdims=True).clip(1e-30)
        gradients -= (gradients * along).sum(axis=-1, keepdims=True) * along
        needs = np.nan_to_num([each.max() + OVERSHOOT for each in shortfalls])
        change = np.tensordot(least_change(gradients, needs), gradients, axes=1)
        length = min(float(np.linalg.norm(change)), MENDING_STEP * self._reach)
        return project(action + length * unit(change), self._protocol.limits)

    def _shortfalls(self, cells: list[int], action: Array, aim: float) -> list[Array]:
        parts = (cells[at : at + CELLS_TOGETHER] for at in range(0, len(cells), CELLS_TOGETHER))
        readings = (reading for part in parts for reading in self._read(part, action))
        return [aim * np.array([AIM[gate] for gate in r.gates]) - r.slacks for r in readings]

    def _read(self, cells: list[int], action: Array) -> list[Reading]:
        for objective in self._asked:  # or each cell would keep a whole pass's graph
            objective.graphs.clear()
        self._asked = [self._gauge(cell) for cell in cells]
        query = Query(1, "read", self._protocol.serving, action)
        found = answer(
            self._model.runner.probe_models, [(objective, query) for objective in self._asked]
        )
        return [each for each in found if isinstance(each, Reading)]

    def _gradients(self, weights: list[Array]) -> Array:
        """[cell, phase, port, hidden], at the last reading."""
        queries = (Query(1, "gradient", self._protocol.serving, each) for each in weights)
        asked = list(zip(self._asked, queries, strict=True))
        found: Array = np.array(answer(self._model.runner.probe_models, asked))
        return np.nan_to_num(found)

    def _make_gauge(self, cell: int) -> Objective:
        subject = self._subjects[cell]
        self._model.runner.states.trim()
        return Objective(self._model.state(subject, self._protocol), subject, self._protocol, {})


def fit_vector(model: AuditedModel, subjects: Sequence[Subject], layers: Sequence[int]) -> Vector:
    """The mean difference between target and rivals, at the first token where they part."""
    sites = [Site(layer, "output") for layer in layers]
    differences = []
    for subject in subjects:
        target, batch = subject.target_ids, PromptBatch(model, "fp32", [subject.prompt_ids])
        rivals = [ids for ids in subject.candidate_ids if ids != target]
        variant = batch.variant(0, [(*ids, 0) for ids in subject.candidate_ids])
        [trace] = batch.run([variant], sites)
        hidden, row = (
            torch.stack([trace.captured[site] for site in sites], dim=1),
            variant.tree.row_of,
        )
        ends = [next(n for n in count(1) if target[:n] != rival[:n]) for rival in rivals]
        pairs = zip(rivals, ends, strict=True)
        each = [hidden[row[target[:end]]] - hidden[row[rival[:end]]] for rival, end in pairs]
        differences.append(torch.stack(each).mean(dim=0))
    means = torch.stack(differences).mean(dim=0).cpu().numpy()
    return Vector(dict(zip(layers, means, strict=True)))
