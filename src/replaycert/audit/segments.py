"""The segments of a reply so far, as one. Every later trial of the run must go on from them."""

import numpy as np
from msgspec.structs import replace

from replaycert.abi.action import Action
from replaycert.audit.checks import as_final, failure, require
from replaycert.certs.events import Logged, Trial, certify_trial
from replaycert.certs.gates import Replay
from replaycert.certs.obey import Obey, ReplyFacts
from replaycert.certs.reply import Reply
from replaycert.certs.terms import Terms


class Segments:
    def __init__(self, terms: Terms) -> None:
        self.steps = 0
        """How many tokens they have."""
        self._terms = terms
        self._whole: Logged | None = None
        self._has_gap = False

    def add(self, segment: Logged, obey: Obey) -> Logged | None:
        """It has every gate of a whole reply, and its own final replay. Returns all so far as one.

        Once the reply of one has been withheld, they cannot be joined, and this returns None.
        """
        terms, trial, facts = self._terms, segment.trial, segment.trial.reply
        if facts is None or facts.ending != "open" or not obey.rule.has_segments:
            raise failure("segment")
        require("segment", certify_trial(terms, trial, None).passed)
        repeated = getattr(as_final(terms, trial), terms.protocol.serving)
        require("final_replay", (trial.repeated, trial.repeated_reply) == (repeated, facts.digest))
        self.steps += len(repeated.leads)
        require("segment", self.steps < obey.rule.max_tokens)
        self._has_gap = self._has_gap or segment.reply is None
        if self._has_gap:
            return None
        require("segment", len(parts_of(segment)[1].values) == facts.steered)
        self._whole = joined(self._whole, segment)
        require("segment", certify_trial(terms, self._whole.trial, None).passed)
        return self._whole

    def are_the_start_of(self, later: Logged) -> bool:
        """Whether a trial of the reply has their tokens, their writes and their leads, and more."""
        if self._whole is None:
            return True
        (first, before, said), (trial, action, reply) = parts_of(self._whole), parts_of(later)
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


def joined(earlier: Logged | None, segment: Logged) -> Logged:
    """Of the last one's trial, only the numbers and the facts are made to fit the whole."""
    if earlier is None:
        return segment
    (first, before, said), (last, action, reply) = parts_of(earlier), parts_of(segment)
    later = [len(said.tokens) + step for step in action.steps or ()]
    values = np.concatenate([before.values, action.values])
    action = Action(values, action.layers, [*(before.steps or ()), *later])
    dropped = (replace(each, step=len(said.tokens) + each.step) for each in reply.dropped)
    reply = replace(
        reply,
        tokens=said.tokens + reply.tokens,
        instead=said.instead + reply.instead,
        pushes=said.pushes + reply.pushes,
        dropped=(*said.dropped, *dropped),
        logprobs=said.logprobs + reply.logprobs,
        alternatives=said.alternatives + reply.alternatives,
    )
    halves = {"fp32": _joined(first.fp32, last.fp32), "bf16": _joined(first.bf16, last.bf16)}
    return Logged(replace(last, reply=ReplyFacts.of(reply, action), **halves), action, reply)


def parts_of(logged: Logged) -> tuple[Trial, Action, Reply]:
    if logged.action is None or logged.reply is None:
        raise ValueError("a trial under a rule has an action and a reply")
    return logged.trial, logged.action, logged.reply


def _joined(first: Replay, last: Replay) -> Replay:
    fired = tuple(map(sum, zip(first.fired, last.fired, strict=False)))
    return replace(last, leads=first.leads + last.leads, fired=fired)
