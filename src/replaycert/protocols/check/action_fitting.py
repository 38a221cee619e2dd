"""Finding one action for many cells. A mistake here can never admit one."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import islice
from typing import cast

import numpy as np
import scipy.special

from replaycert.abi.action import Array
from replaycert.abi.projection import project, reach
from replaycert.certs.protocol import Precision, Protocol
from replaycert.certs.terms import Subject
from replaycert.engine.probe import Query, Reading
from replaycert.protocols.check.order import balanced_forever
from replaycert.protocols.frame.audited_model import AuditedModel
from replaycert.runtime.sizing import RunSize
from replaycert.tiers.objective import Objective
from replaycert.tiers.steps import aims_of, emphasis, gap, least_change, unit

CELLS_TOGETHER = 4
STATES_KEPT = 64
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
REPAIR_STEP = 0.06


class ActionFitter:
    def __init__(
        self, model: AuditedModel, subjects: Sequence[Subject], protocol: Protocol
    ) -> None:
        self._model = model
        self._subjects = subjects
        self._protocol = protocol
        self._shape = model.source.abi(protocol).shape
        self._reach = reach(protocol.limits, self._shape, protocol.positions)
        self._state = lru_cache(STATES_KEPT)(lambda cell: model.state(subjects[cell], protocol))

    def descend(self, updates: int, seed: int) -> Array:
        """Follow what the cells have in common, as far as the limits allow.

        It does not stop at the first pass, because slack to spare is what carries to new prompts.
        It reads FP32, whose margins are smooth, and leaves BF16's rounding to the repair.
        """
        action: Array = np.zeros(self._shape)
        velocity: Array = np.zeros(self._shape)
        order = balanced_forever([subject.target for subject in self._subjects], seed)
        for step in self._reach * np.geomspace(FIRST_STEP, LAST_STEP, updates):
            cells = list(dict.fromkeys(islice(order, CELLS_TOGETHER)))
            _, gradients = self._pull_back(cells, action, "fp32", _weights)
            velocity = MOMENTUM * velocity + unit(gradients.sum(axis=0))
            action = self._project(action + step * unit(velocity))
        return action

    def repair(self, action: Array, aim: float, spare: int) -> Array:
        """Bring in the cells that still miss, but for the `spare` worst, by the least change.

        `aim` scales a finder's aim.
        """
        serving, all_cells = self._protocol.serving, range(len(self._subjects))

        def worst_shortfall(cell: int) -> float:
            return float(_shortfalls(self._read(cell, action, serving)[1], aim).max())

        for _ in range(SWEEPS):
            worst = np.array(self._model.side_by_side(worst_shortfall, all_cells, self._size))
            cells = np.argsort(-worst)[spare:][:CELLS_TOGETHER].tolist()
            if not cells or not 0 < worst[cells[0]] < np.inf:
                break
            for _ in range(STEPS_IN_A_SWEEP):
                action = self._repaired(action, cells, aim)
        return action

    def _repaired(self, action: Array, cells: list[int], aim: float) -> Array:
        def weigh(reading: Reading) -> Array:
            return emphasis(_shortfalls(reading, aim), 0.1)

        readings, gradients = self._pull_back(cells, action, self._protocol.serving, weigh)
        # Writes are at their limits, so projection would take back any step that lengthens one.
        along = action / np.linalg.norm(action, axis=-1, keepdims=True).clip(1e-30)
        gradients -= (gradients * along).sum(axis=-1, keepdims=True) * along
        needs = np.nan_to_num([_shortfalls(each, aim).max() + OVERSHOOT for each in readings])
        change = np.tensordot(least_change(gradients, needs), gradients, axes=1)
        length = min(float(np.linalg.norm(change)), REPAIR_STEP * self._reach)
        return self._project(action + length * unit(change))

    def _project(self, action: Array) -> Array:
        return project(action, self._protocol.limits, self._protocol.positions)

    def _pull_back(
        self,
        cells: list[int],
        action: Array,
        precision: Precision,
        weigh: Callable[[Reading], Array],
    ) -> tuple[Sequence[Reading], Array]:
        """The readings, and the gradients of their weighted slacks: [cell, phase, port, hidden]."""

        def pull_back(cell: int) -> tuple[Reading, Array]:
            objective, reading = self._read(cell, action, precision)
            query = Query(1, "gradient", precision, weigh(reading))
            return reading, cast(Array, objective.answer(query))

        found = self._model.side_by_side(pull_back, cells, self._size)
        readings, gradients = zip(*found, strict=True)
        return readings, np.nan_to_num(np.array(gradients))

    def _read(self, cell: int, action: Array, precision: Precision) -> tuple[Objective, Reading]:
        objective = Objective(self._state(cell), self._subjects[cell], self._protocol)
        return objective, cast(Reading, objective.answer(Query(1, "read", precision, action)))

    def _size(self, cell: int) -> RunSize:
        return RunSize.of(self._subjects[cell])


def _shortfalls(reading: Reading, aim: float = 1.0) -> Array:
    return aim * aims_of(reading) - reading.slacks


def _weights(reading: Reading) -> Array:
    """On the worst conditions, and less the safer the cell is. The effect follows the margin."""
    shortfalls = _shortfalls(reading)
    shortfalls[np.equal(reading.gates, "effect_peak")] = -np.inf
    urgency: float = scipy.special.expit(FOCUS * gap(shortfalls, SOFTNESS))
    return urgency * emphasis(shortfalls, SOFTNESS)
