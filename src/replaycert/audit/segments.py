"""The segments of a reply so far, as one. Every later trial of the run must go on from them."""

import numpy as np
from msgspec.structs import replace

from replaycert.abi.action import Action
from replaycert.certs.events import Logged, Trial
from replaycert.certs.gates import Replay
from replaycert.certs.obey import ReplyFacts
from replaycert.certs.reply import Reply


def joined(earlier: Logged | None, segment: Logged) -> Logged:
    """Of the last one's trial, only the numbers and the facts are made to fit the whole."""
    if earlier is None:
        return segment
    (first, before, said), (last, action, reply) = parts_of(earlier), parts_of(segment)
    later = [len(said.tokens) + step for step in action.steps or ()]
    values = np.concatenate([before.values, action.values])
    action = Action(values, action.layers, [*(before.steps or ()), *later])
    reply = replace(reply, tokens=said.tokens + reply.tokens, instead=said.instead + reply.instead)
    halves = {"fp32": _joined(first.fp32, last.fp32), "bf16": _joined(first.bf16, last.bf16)}
    return Logged(replace(last, reply=ReplyFacts.of(reply, action), **halves), action, reply)


def goes_on_from(segments: Logged, later: Logged) -> bool:
    """Whether a trial of the reply has their tokens, their writes and their leads, and more."""
    (first, before, said), (trial, action, reply) = parts_of(segments), parts_of(later)
    size = len(said.tokens)
    steps = tuple(step for step in action.steps or () if step < size)
    halves = (first.fp32, trial.fp32), (first.bf16, trial.bf16)
    return (
        len(reply.tokens) > size
        and reply.tokens[:size] == said.tokens
        and steps == before.steps
        and np.array_equal(action.values[: len(steps)], before.values)
        and all(new.leads[:size] in ((), old.leads) for old, new in halves)
    )


def parts_of(logged: Logged) -> tuple[Trial, Action, Reply]:
    if logged.action is None or logged.reply is None:
        raise ValueError("a trial under a rule has an action and a reply")
    return logged.trial, logged.action, logged.reply


def _joined(first: Replay, last: Replay) -> Replay:
    fired = tuple(map(sum, zip(first.fired, last.fired, strict=False)))
    return replace(last, leads=first.leads + last.leads, fired=fired)
