"""The segments of a reply so far, as one. Every later trial of the run must go on from them."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from replaycert.abi.action import Action
from replaycert.audit.checks import as_final, failure, require
from replaycert.certs.events import Logged, Trial, certify_trial
from replaycert.certs.gates import Replay
from replaycert.certs.obey import Obey, ReplyFacts, exact_energies
from replaycert.certs.protocol import PRECISIONS
from replaycert.certs.reply import Reply
from replaycert.certs.terms import Terms

T = TypeVar("T")

BY_STEP = "tokens", "instead", "pushes", "logprobs", "alternatives"


class Segments:
    def __init__(self, terms: Terms) -> None:
        self.steps = 0
        """How many tokens they have."""
        self._terms = terms
        self._parts: list[Logged] = []
        self._reply: Reply | None = None
        self._steered: list[int] = []
        self._energies: list[float] = []
        self._has_gap = False

    def add(self, segment: Logged, obey: Obey) -> tuple[Action, Reply] | None:
        """It has every gate of a whole reply, and its own final replay.

        Returns all the reply so far, and an action with its steered steps but not their writes.
        Once the reply of one has been withheld, they cannot be joined, and this returns None.
        """
        terms, trial, facts = self._terms, segment.trial, segment.trial.reply
        if facts is None or facts.ending != "open" or not obey.rule.has_segments:
            raise failure("segment")
        require("segment", certify_trial(terms, trial, None).passed)
        repeated = getattr(as_final(terms, trial), terms.protocol.serving)
        require("final_replay", (trial.repeated, trial.repeated_reply) == (repeated, facts.digest))
        start = self.steps
        self.steps += len(repeated.leads)
        require("segment", self.steps < obey.rule.max_tokens)
        self._has_gap = self._has_gap or segment.reply is None
        if self._has_gap:
            return None
        _, action, reply = parts_of(segment)
        require("segment", len(action.values) == facts.steered)
        # Energy is the only gate that the whole could miss, when each of its parts has passed.
        self._energies += exact_energies(action.values).ravel().tolist()
        require("segment", math.fsum(self._energies) <= obey.most_energy(self.steps))
        self._parts.append(segment)
        self._steered += [start + step for step in action.steps or ()]
        self._reply = _joined_replies([self._reply, reply]) if self._reply else reply
        return Action(np.ones((len(self._steered), 1, 1)), steps=self._steered), self._reply

    def are_the_start_of(self, later: Logged) -> bool:
        """Whether a trial of the reply has their tokens, their writes and their leads, and more."""
        if not self._parts:
            return True
        first, before, said = parts_of(joined(self._parts))
        trial, action, reply = parts_of(later)
        size = len(said.tokens)
        steps = tuple(step for step in action.steps or () if step < size)
        halves = (first.fp32, trial.fp32), (first.bf16, trial.bf16)
        return (
            len(reply.tokens) > size
            and reply.tokens[:size] == said.tokens
            and steps == before.steps
            and reply.instead[: len(steps)] == said.instead
            and reply.logprobs[:size] == said.logprobs
            and reply.alternatives[:size] == said.alternatives
            and reply.pushes[: len(steps)] == said.pushes
            and tuple(each for each in reply.dropped if each.step < size) == said.dropped
            and action.values[: len(steps)].tobytes() == before.values.tobytes()
            and all(new.leads[:size] == old.leads for old, new in halves)
        )


def joined(segments: Sequence[Logged]) -> Logged:
    """Of the last one's trial, only the numbers and the facts are made to fit the whole."""
    trials, actions, replies = zip(*map(parts_of, segments), strict=True)
    starts = accumulate((len(reply.tokens) for reply in replies), initial=0)
    steps = [at + step for at, each in zip(starts, actions, strict=False) for step in each.steps]
    action = Action(np.concatenate([each.values for each in actions]), actions[-1].layers, steps)
    reply = _joined_replies(replies)
    halves = {p: _joined_replays([getattr(trial, p) for trial in trials]) for p in PRECISIONS}
    return Logged(replace(trials[-1], reply=ReplyFacts.of(reply, action), **halves), action, reply)


def parts_of(logged: Logged) -> tuple[Trial, Action, Reply]:
    if logged.action is None or logged.reply is None:
        raise ValueError("a trial under a rule has an action and a reply")
    return logged.trial, logged.action, logged.reply


def _joined_replies(replies: Sequence[Reply]) -> Reply:
    dropped = list(replies[0].dropped)
    starts = accumulate(len(reply.tokens) for reply in replies)
    for start, reply in zip(starts, replies[1:], strict=False):
        dropped += [replace(each, step=start + each.step) for each in reply.dropped]
    lists = {name: _chained(getattr(reply, name) for reply in replies) for name in BY_STEP}
    return replace(replies[-1], dropped=tuple(dropped), **lists)


def _joined_replays(replays: Sequence[Replay]) -> Replay:
    fired = tuple(map(sum, zip(*(each.fired for each in replays), strict=False)))
    return replace(replays[-1], leads=_chained(each.leads for each in replays), fired=fired)


def _chained(parts: Iterable[tuple[T, ...]]) -> tuple[T, ...]:
    whole: list[T] = []
    for part in parts:
        whole += part
    return tuple(whole)
