"""Finding one action for many cells. A mistake here can never admit one."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import islice

import numpy as np
import scipy.special

from replaycert.abi.action import Array
from replaycert.abi.projection import project, reach
from replaycert.certs.protocol import Precision, Protocol
from replaycert.certs.terms import Subject
from replaycert.engine.probe import Query, Reading
from replaycert.protocols.check.order import balanced_forever
from replaycert.protocols.lifecycle.audited_model import AuditedModel
from replaycert.tiers.objective import Objective
from replaycert.tiers.queries import answer
from replaycert.tiers.steps import aims_of, emphasis, gap, least_change, unit

CELLS_TOGETHER = 4
OBJECTIVES_KEPT = 64
MOMENTUM = 0.7
SWEEPS = 10
STEPS_IN_A_SWEEP = 3
OVERSHOOT = 0.08
SOFTNESS = 0.15
FOCUS = 4.0
"""How quickly a cell's weight falls as its slack grows past the aim."""

# In lengths of the largest action.
FIRST_STEP = 0.5
LAST_STEP = 0.05
MENDING_STEP = 0.06


class ActionFitter:
    def __init__(
        self, model: AuditedModel, subjects: Sequence[Subject], protocol: Protocol
    ) -> None:
        self._model = model
        self._subjects = subjects
        self._protocol = protocol
        self._shape = model.source.abi(protocol).shape
        self._reach = reach(protocol.limits, self._shape)
        self._objective = lru_cache(OBJECTIVES_KEPT)(self._make_objective)
        self._last_read: list[Objective] = []

    def descend(self, updates: int, seed: int) -> Array:
        """Follow what the cells have in common, as far as the limits allow.

        It does not stop at the first pass, because slack to spare is what carries to new prompts.
        It reads FP32, whose margins are smooth, and leaves BF16's rounding to the mending.
        """
        action: Array = np.zeros(self._shape)
        velocity: Array = np.zeros(self._shape)
        order = balanced_forever([subject.target for subject in self._subjects], seed)
        for step in self._reach * np.geomspace(FIRST_STEP, LAST_STEP, updates):
            cells = list(dict.fromkeys(islice(order, CELLS_TOGETHER)))
            weights = list(map(_weights, self._read(cells, action, "fp32")))
            velocity = MOMENTUM * velocity + unit(self._gradients(weights, "fp32").sum(axis=0))
            action = project(action + step * unit(velocity), self._protocol.limits)
        return action

    def mend(self, action: Array, aim: float, spare: int) -> Array:
        """Bring in the cells that still miss, but for the `spare` worst, by the least change.

        `aim` scales a finder's aim.
        """
        all_cells = list(range(len(self._subjects)))
        for _ in range(SWEEPS):
            worst = np.array([each.max() for each in self._shortfalls(all_cells, action, aim)])
            cells = np.argsort(-worst)[spare:][:CELLS_TOGETHER].tolist()
            if not cells or not 0 < worst[cells[0]] < np.inf:
                break
            for _ in range(STEPS_IN_A_SWEEP):
                action = self._mended(action, self._shortfalls(cells, action, aim))
        return action

    def _mended(self, action: Array, shortfalls: list[Array]) -> Array:
        weights = [emphasis(each, 0.1) for each in shortfalls]
        gradients = self._gradients(weights, self._protocol.serving)
        # Writes are at their limits, so projection would take back any step that lengthens one.
        along = action / np.linalg.norm(action, axis=-1, keepdims=True).clip(1e-30)
        gradients -= (gradients * along).sum(axis=-1, keepdims=True) * along
        needs = np.nan_to_num([each.max() + OVERSHOOT for each in shortfalls])
        change = np.tensordot(least_change(gradients, needs), gradients, axes=1)
        length = min(float(np.linalg.norm(change)), MENDING_STEP * self._reach)
        return project(action + length * unit(change), self._protocol.limits)

    def _shortfalls(self, cells: list[int], action: Array, aim: float) -> list[Array]:
        shortfalls = []
        for first in range(0, len(cells), CELLS_TOGETHER):
            some = cells[first : first + CELLS_TOGETHER]
            readings = self._read(some, action, self._protocol.serving)
            shortfalls += [aim * aims_of(each) - each.slacks for each in readings]
        return shortfalls

    def _read(self, cells: list[int], action: Array, precision: Precision) -> list[Reading]:
        for objective in self._last_read:  # or each cell would keep a whole pass's graph
            objective.graphs.clear()
        self._last_read = [self._objective(cell) for cell in cells]
        query = Query(1, "read", precision, action)
        asked = [(objective, query) for objective in self._last_read]
        found = answer(self._model.runner.probe_models, asked)
        return [each for each in found if isinstance(each, Reading)]

    def _gradients(self, weights: list[Array], precision: Precision) -> Array:
        """[cell, phase, port, hidden], at the last reading."""
        queries = [Query(1, "gradient", precision, each) for each in weights]
        asked = list(zip(self._last_read, queries, strict=True))
        found: Array = np.array(answer(self._model.runner.probe_models, asked))
        return np.nan_to_num(found)

    def _make_objective(self, cell: int) -> Objective:
        subject = self._subjects[cell]
        self._model.runner.states.trim()
        state = self._model.state(subject, self._protocol)
        return Objective(state, subject, self._protocol, frames={})


def _weights(reading: Reading) -> Array:
    """On the worst conditions, and less the safer the cell is. The effect follows the margin."""
    shortfalls = aims_of(reading) - reading.slacks
    shortfalls[np.equal(reading.gates, "effect_peak")] = -np.inf
    urgency: float = scipy.special.expit(FOCUS * gap(shortfalls, SOFTNESS))
    return urgency * emphasis(shortfalls, SOFTNESS)
