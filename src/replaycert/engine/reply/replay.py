"""Replay under a rule. The reply is what greedy decoding gives under the action, with no mask."""

import math

from msgspec.structs import replace

from replaycert.abi.action import Action
from replaycert.certs.gates import Replay
from replaycert.certs.obey import Obey
from replaycert.certs.protocol import PRECISIONS, Precision
from replaycert.certs.reply import Miss, Reply, Token
from replaycert.certs.terms import Subject
from replaycert.engine.pacing import Paced
from replaycert.engine.replay import Replayed, best_token, first_row
from replaycert.engine.reply.cursor import Cursor
from replaycert.engine.reply.decoder import Decoder, Step
from replaycert.engine.reply.leads import Lead, lead_of
from replaycert.engine.state import State
from replaycert.rules.cuts import can_cut, leaves_a_number_open
from replaycert.wire.v1 import Ids

NUMBER_LOOKAHEAD = 12
"""For so many tokens at most, the model is heard out on a number that it was steered away from."""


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
) -> Paced[Replayed]:
    """Each precision starts from its original snapshot. `salt` is for the reply."""
    serving = obey.protocol.serving
    cursor = Cursor(state.pair.tokens.grammars.of(subject))
    measured = {precision: _Measured(state.abi.ports) for precision in PRECISIONS}
    reply = yield from _decode(state, obey, action, cursor, measured[serving], salt)
    if subject.version >= 3 and can_cut(subject.rule) and obey.has_ended(reply.ending):
        reply = yield from _with_numbers_heard_out(state, obey, action, cursor, reply)
    for precision in PRECISIONS:
        if precision != serving:
            yield from _read_along(state, precision, action, cursor, measured[precision])
    state.draft = reply.ids
    misses = [
        Miss(subject.salt, step, precision, cursor.grammar.spellings.token(lead.rival), lead.size)
        for precision, each in measured.items()
        for step, lead in enumerate(each.leads)
        if math.isfinite(lead.size) and not obey.is_clear(lead.size)
    ]
    fp32, bf16 = (_as_replay(state, each, action, measured[each]) for each in PRECISIONS)
    return Replayed(fp32, bf16, Miss.first_of(misses), reply)


def guess_after(state: State, cursor: Cursor, most: int) -> Ids:
    """The rest of the last reply to this prompt, if it began so, or else what the rule forces."""
    said, room = len(cursor.ids), cursor.grammar.rule.max_tokens - len(cursor.ids) - 1
    if len(state.draft) > said and list(state.draft[:said]) == cursor.ids:
        return state.draft[said : len(state.draft) - 1][: min(most, room)]
    return cursor.forced(min(most, room))


def _decode(
    state: State, obey: Obey, action: Action, cursor: Cursor, measured: _Measured, salt: bytes
) -> Paced[Reply]:
    """In the serving precision, up to the end or the first miss."""
    decoder = Decoder(state, obey.protocol.serving, state.pair.one_pass)
    steered, instead = action.steps or (), []
    for step in decoder.follow(cursor.ids, action, lambda most: guess_after(state, cursor, most)):
        if len(cursor.ids) in steered and not state.pair.one_pass:
            instead += yield from decoder.unwritten(cursor.ids, [len(cursor.ids)])
        lead = lead_of(step.logits, cursor.allowed())
        measured.add(step, lead)
        cursor.take(lead.best)
        if cursor.ending or not obey.is_clear(lead.size):
            break
        yield
    last, spell = len(cursor.ids) - 1, cursor.grammar.spellings.token
    if state.pair.one_pass:
        reached = [each for each in steered if each <= last]
        instead = yield from decoder.unwritten(cursor.ids, reached)
    tokens, others = tuple(map(spell, cursor.ids)), tuple(map(spell, instead))
    reply = Reply(salt, tokens, cursor.ending or "miss", others)
    if obey.is_silenced(reply, action):  # so its end counts as forbidden there
        measured.leads[-1] = lead_of(step.logits, cursor.allowed(last) & ~cursor.enders(last))
    return reply if obey.is_clear(measured.leads[-1].size) else replace(reply, ending="miss")


def _with_numbers_heard_out(
    state: State, obey: Obey, action: Action, cursor: Cursor, reply: Reply
) -> Paced[Reply]:
    """Lets the run audit tell a number that was cut from one that had ended."""
    instead = list(reply.instead)
    for index, (step, own) in enumerate(zip(action.steps or (), reply.instead, strict=False)):
        if own != reply.tokens[step] and leaves_a_number_open(cursor.said(step), own.spelling):
            instead[index] = yield from _heard_out(state, obey, action, cursor, step, own)
    return replace(reply, instead=tuple(instead))


def _heard_out(
    state: State, obey: Obey, action: Action, cursor: Cursor, step: int, own: Token
) -> Paced[Token]:
    """With no write from this step on."""
    earlier = [each for each in action.steps or () if each < step]
    unwritten = Action(action.values[: len(earlier)], action.layers, steps=earlier)
    known, before, spelling = (*cursor.ids[:step], own.id), cursor.said(step), own.spelling
    last = min(step + NUMBER_LOOKAHEAD, state.pair.tokens.window - len(state.prompt_ids))
    read: list[int] = []
    decoder = Decoder(state, obey.protocol.serving, state.pair.one_pass)
    for each in decoder.follow(read, unwritten, lambda most: known[len(read) :][:most]):
        yield
        if len(read) < len(known):
            read.append(known[len(read)])
            continue
        read.append(best_token(each.logits))
        if read[-1] in obey.rule.ends:
            break
        spelling += cursor.grammar.spellings.of[read[-1]]
        if len(read) >= last or not leaves_a_number_open(before, spelling):
            break
    return Token(own.id, spelling)


def _read_along(
    state: State, precision: Precision, action: Action, cursor: Cursor, measured: _Measured
) -> Paced[None]:
    """The other precision is given the same reply, and must keep the rule at each of its steps."""
    read: list[int] = []
    decoder = Decoder(state, precision, state.pair.one_pass)
    steps = decoder.follow(read, action, lambda most: tuple(cursor.ids[len(read) : -1][:most]))
    for token, step in zip(cursor.ids, steps, strict=False):
        measured.add(step, lead_of(step.logits, cursor.allowed(len(read))))
        read.append(token)
        yield


def _as_replay(state: State, precision: Precision, action: Action, measured: _Measured) -> Replay:
    leads = tuple(lead.size for lead in measured.leads)
    if not (action.is_finite and all(map(math.isfinite, leads))):
        return Replay()
    differences = state.baseline(precision, first_row(state)).zero_differences
    return Replay(zero_differences=differences, leads=leads, fired=tuple(measured.fired))
