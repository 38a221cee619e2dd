"""Searching for many least energies side by side, and replaying what is found."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple, TypeVar, cast

import numpy as np

from replaycert.abi.action import Action, Array
from replaycert.certs.cell import Cell
from replaycert.certs.protocol import Protocol
from replaycert.certs.terms import Subject
from replaycert.engine.state import State
from replaycert.protocols.frame.audited_model import AuditedModel
from replaycert.protocols.methods.least_wire import EnergySearch, Tried
from replaycert.runtime.sizing import RunSize
from replaycert.tiers.descent import BestAction, Queries, descend, find_witness, random_start
from replaycert.tiers.objective import Objective

T = TypeVar("T")


class Goal(NamedTuple):
    """That a subject's target keeps a protocol's gates."""

    state: State
    subject: Subject
    protocol: Protocol
    seed: tuple[int, ...]
    layer: int | None = None
    """The one port to write to. None means all."""
    known: Array | None = None
    """An action to start from, in place of a random one."""

    @classmethod
    def of(
        cls, model: AuditedModel, cell: Cell, protocol: Protocol, seed: tuple[int, ...]
    ) -> "Goal":
        subject = model.subject(cell)
        return cls(model.state(subject, protocol), subject, protocol, seed)

    @property
    def start(self) -> Array:
        if self.known is None:
            return random_start(self.writable, np.random.default_rng(self.seed))
        return self.known * self.writable

    @property
    def writable(self) -> Array:
        abi = self.state.abi
        writable = np.zeros(abi.shape)
        reached = np.less(abi.steps, max(map(len, self.subject.candidate_ids)))
        for port, layer in enumerate(abi.layers):
            if self.layer in (None, layer):
                writable[reached, port] = 1
        return writable


def least_actions(model: AuditedModel, goals: Sequence[Goal]) -> list[BestAction]:
    searches = [descend(goal.start, goal.protocol, goal.writable) for goal in goals]
    return _side_by_side(model, goals, searches)


def with_witnesses(
    model: AuditedModel, goals: Sequence[Goal], found: Sequence[BestAction]
) -> list[EnergySearch]:
    """Replay each action, and beside one that BF16 refuses, a larger one that certifies."""
    passes = [each.shortfall == 0 for each in found]
    passing = list(compress(goals, passes))
    searches = [
        find_witness(each.action, goal.protocol, goal.writable)
        for goal, each in zip(passing, compress(found, passes), strict=True)
    ]
    witnesses = iter(_side_by_side(model, passing, searches))
    replayed = []
    for goal, least, does_pass in zip(goals, found, passes, strict=True):
        witness = next(witnesses) if does_pass else None
        actions = [Action(each) for each in (least.action, witness) if each is not None]
        replayed.append(replay_each(model, goal, list(dict.fromkeys(actions))))
    return replayed


def replay_each(model: AuditedModel, goal: Goal, actions: Sequence[Action]) -> EnergySearch:
    return tuple(
        Tried(action.blob, model.trial(goal.state, goal.subject, goal.protocol, action))
        for action in actions
    )


def actions_of(search: EnergySearch) -> list[Action]:
    return [Action.from_blob(tried.action) for tried in search]


def _side_by_side(
    model: AuditedModel, goals: Sequence[Goal], searches: Sequence[Queries[T]]
) -> list[T]:
    def follow(number: int) -> T:
        goal, search = goals[number], searches[number]
        state = model.state(goal.subject, goal.protocol)  # goals of one cell share `goal.state`
        objective, answer = Objective(state, goal.subject, goal.protocol), None
        while True:
            try:
                query = search.send(answer)
            except StopIteration as ended:
                return cast(T, ended.value)
            answer = objective.answer(query)

    return model.side_by_side(follow, range(len(goals)), lambda n: RunSize.of(goals[n].subject))
