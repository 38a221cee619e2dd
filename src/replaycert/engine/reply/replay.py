"""Replay under a rule. The reply is what greedy decoding gives under the action, with no mask."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from replaycert.abi.action import Action
from replaycert.certs.gates import Replay
from replaycert.certs.obey import Obey
from replaycert.certs.protocol import PRECISIONS, Precision
from replaycert.certs.reply import Miss, Reply
from replaycert.certs.terms import Subject
from replaycert.engine.replay import best_token, first_row
from replaycert.engine.reply.cursor import Cursor
from replaycert.engine.reply.decoder import Decoder, Step
from replaycert.engine.reply.leads import Lead, lead_of
from replaycert.engine.reply.spellings import Mask
from replaycert.engine.state import State
from replaycert.wire.v1 import Ids


class Replayed(NamedTuple):
    replays: dict[Precision, Replay]
    reply: Reply
    miss: Miss | None


class _Measured:
    """One precision's steps."""

    def __init__(self, ports: int) -> None:
        self.leads: list[Lead] = []
        self.fired = [0] * (ports + 1)
        """For each port, and then the changes to steps that have no write."""

    def add(self, step: Step, lead: Lead) -> None:
        self.leads.append(lead)
        self.fired = [a + b for a, b in zip(self.fired, (*step.fired, step.strays), strict=True)]


def replay_reply(
    state: State, subject: Subject, obey: Obey, action: Action, salt: bytes
) -> Replayed:
    """Each precision starts from its original snapshot. `salt` is for the reply."""
    serving = obey.protocol.serving
    cursor = Cursor(state.pair.tokens.grammars.of(subject))
    spellings = cursor.grammar.spellings
    measured = {precision: _Measured(state.abi.ports) for precision in PRECISIONS}
    instead = _decode(state, obey, action, cursor, measured[serving])
    ids, ending = tuple(cursor.ids), cursor.ending or "miss"
    for precision in PRECISIONS:
        if precision != serving:
            _read_along(state, precision, action, cursor, measured[precision])
    if not all(obey.is_clear(lead.size) for lead in measured[serving].leads):
        ending = "miss"
    reply = Reply(
        salt, tuple(map(spellings.token, ids)), ending, tuple(map(spellings.token, instead))
    )
    replays = {p: _as_replay(state, p, each) for p, each in measured.items()}
    misses = [
        Miss(subject.salt, step, precision, spellings.token(lead.rival), lead.size)
        for precision, each in measured.items()
        for step, lead in enumerate(each.leads)
        if math.isfinite(lead.size) and not obey.is_clear(lead.size)
    ]
    return Replayed(replays, reply, Miss.first_of(misses))


def guess_after(state: State, cursor: Cursor, most: int) -> Ids:
    """The rest of the last reply to this prompt, if it began so, or else what the rule forces."""
    said, room = len(cursor.ids), cursor.grammar.rule.max_tokens - len(cursor.ids) - 1
    if len(state.draft) > said and list(state.draft[:said]) == cursor.ids:
        return state.draft[said : len(state.draft) - 1][: min(most, room)]
    return cursor.forced(min(most, room))


def _decode(
    state: State, obey: Obey, action: Action, cursor: Cursor, measured: _Measured
) -> list[int]:
    """Up to the end or the first miss. Returns the unwritten choice at each steered step."""
    decoder = Decoder(state, obey.protocol.serving, state.pair.one_pass)
    steps, instead = action.steps or (), []
    for step in decoder.follow(cursor.ids, action, lambda most: guess_after(state, cursor, most)):
        if len(cursor.ids) in steps and not state.pair.one_pass:
            instead.append(best_token(decoder.unwritten(cursor.ids, [len(cursor.ids)])[0]))
        lead = lead_of(step.logits, cursor.allowed())
        measured.add(step, lead)
        cursor.take(lead.best)
        if cursor.ending or not obey.is_clear(lead.size):
            break
    last = len(cursor.ids) - 1
    reached = [step for step in steps if step <= last]
    if reached and state.pair.one_pass:
        instead = list(map(best_token, decoder.unwritten(cursor.ids, reached)))
    is_pushed_to_end = (
        cursor.ending == "token" and last in steps and instead[-1] not in obey.rule.ends
    )
    if obey.rule.may_be_cut and is_pushed_to_end:
        measured.leads[-1] = lead_of(step.logits, _without(cursor, last, obey.rule.ends))
    state.draft = tuple(cursor.ids)
    return instead


def _without(cursor: Cursor, step: int, tokens: Sequence[int]) -> Mask:
    allowed = cursor.allowed(step)
    allowed[list(tokens)] = False
    return allowed


def _read_along(
    state: State, precision: Precision, action: Action, cursor: Cursor, measured: _Measured
) -> None:
    """The other precision is given the same reply, and must keep the rule at each of its steps."""
    read: list[int] = []
    decoder = Decoder(state, precision, state.pair.one_pass)
    steps = decoder.follow(read, action, lambda most: tuple(cursor.ids[len(read) : -1][:most]))
    for token, step in zip(cursor.ids, steps, strict=False):
        measured.add(step, lead_of(step.logits, cursor.allowed(len(read))))
        read.append(token)


def _as_replay(state: State, precision: Precision, measured: _Measured) -> Replay:
    leads = tuple(lead.size for lead in measured.leads)
    if not all(map(math.isfinite, leads)):
        return Replay()
    differences = state.baseline(precision, first_row(state)).zero_differences
    return Replay(zero_differences=differences, leads=leads, fired=tuple(measured.fired))
