"""A released reply as the page shows it: in its parts, with what steering did to each token."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from replaycert.certs.reply import Token
from replaycert.certs.terms import Subject
from replaycert.reading.audited_run import AuditedRun
from replaycert.reading.bounded_text import LINE_CHARACTERS, REPLY_CHARACTERS, clipped, visible
from replaycert.rules.call_reader import CallReader

StepEffect = Literal["changed", "firmer"]
"""A token is firmer if the model would have said it with no write at that step, too."""


class MarkedStep(NamedTuple):
    """A steered step. A token that is None ends the reply."""

    number: int
    effect: StepEffect
    said: str | None
    instead: str | None
    push: float | None
    dropped: list[str]
    start: int
    end: int


class MarkedPiece(NamedTuple):
    text: str
    step: MarkedStep | None = None


class MarkedPassage(NamedTuple):
    kind: Literal["reasoning", "answer", "call"]
    pieces: list[MarkedPiece]


def steps_of(audited: AuditedRun) -> list[MarkedStep]:
    reply, rule = audited.reply, audited.terms.rule
    if reply is None or rule is None:
        return []

    def spelt(token: Token) -> str | None:
        return None if token.id in rule.eos_ids else visible(token.text)

    return [
        MarkedStep(
            number=each.step,
            effect="firmer" if own.id == reply.tokens[each.step].id else "changed",
            said=spelt(reply.tokens[each.step]),
            instead=spelt(own),
            push=each.push,
            dropped=[clipped(text, LINE_CHARACTERS) for text in each.dropped],
            start=each.start,
            end=each.end,
        )
        for each, own in zip(audited.steered or (), reply.instead, strict=True)
    ]


def passages_of(text: str, subject: Subject, steps: Sequence[MarkedStep]) -> list[MarkedPassage]:
    """Together they are the whole text, with the tags of any reasoning."""
    answer = len(text) - len(subject.parts_of(text).answer)
    rule = subject.cell.rule
    opening = CallReader(rule).opening(text[answer:]) if rule and rule.calls else None
    call = len(text) if opening is None else answer + opening
    passages, start = [], 0
    if text[:answer].strip():
        passages.append(MarkedPassage("reasoning", _pieces(text, 0, answer, steps)))
        start = answer
    if start < call or not text:
        passages.append(MarkedPassage("answer", _pieces(text, start, call, steps)))
    if call < len(text):
        passages.append(MarkedPassage("call", _pieces(text, call, len(text), steps)))
    return passages


def _pieces(text: str, start: int, end: int, steps: Sequence[MarkedStep]) -> list[MarkedPiece]:
    pieces, place = [], start
    for step in steps:
        first, last = max(step.start, place), min(step.end, end)
        if first < last <= start + REPLY_CHARACTERS:
            pieces += [
                MarkedPiece(visible(text[place:first])),
                MarkedPiece(visible(text[first:last]), step),
            ]
            place = last
    return [*pieces, MarkedPiece(clipped(text[place:end], REPLY_CHARACTERS))]
