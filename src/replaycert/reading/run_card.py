"""What the page says of one run. Every text in it is of a bounded length."""

import re
from typing import NamedTuple

from replaycert.audit.period import moment
from replaycert.certs.laxer import laxer_settings
from replaycert.certs.reply import Token
from replaycert.certs.utility import Utility
from replaycert.reading.audited_run import AuditedRun
from replaycert.reading.wording import (
    STATUSES,
    Turn,
    demands_of,
    settings_of,
    turns_of,
    why_not_committed,
)
from replaycert.wire.v3 import ENERGY_TOKENS

MOST_TURNS = 24
MOST_STEPS = 50
TURN_CHARACTERS = 2000
REPLY_CHARACTERS = 10_000
LINE_CHARACTERS = 400
GLIMPSE_CHARACTERS = 160
UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
"""Control characters, and those that reorder the text around them."""
ENDINGS = {
    "stop": "It ended at a stop string.",
    "limit": "It was cut off at the limit of tokens.",
}


class Piece(NamedTuple):
    """A stretch of the reply."""

    text: str
    is_steered: bool = False
    instead: str | None = None


class Swap(NamedTuple):
    """A steered token, counted from 1. None stands for an end token."""

    step: int
    said: str | None
    instead: str | None


class Card(NamedTuple):
    run_id: str
    time: str
    status: str
    status_words: str
    energy: float | None
    share_of_limit: float
    steps: int | None
    is_withheld: bool
    glimpse: str
    facts: dict[str, str]
    turns: list[Turn]
    demands: list[str]
    reply: list[Piece]
    continuation: str
    steered: list[Swap]
    """The first of them."""
    notes: list[str]
    """Which part is certified, or why nothing was released."""


def card_of(audited: AuditedRun) -> Card:
    row, cell, release = audited.row, audited.cell, audited.release
    turns = turns_of(cell) if cell else []
    return Card(
        run_id=row.id,
        time=f"{moment(row.time):%Y-%m-%d %H:%M:%S}",
        status=row.status,
        status_words=_status_words(audited),
        energy=row.energy,
        share_of_limit=(row.energy or 0) / _energy_limit(audited),
        steps=row.steps,
        is_withheld=audited.is_withheld,
        glimpse=visible(turns[-1].text[:GLIMPSE_CHARACTERS]) if turns else "",
        facts=_facts(audited),
        turns=_bounded(turns),
        demands=[clipped(demand, LINE_CHARACTERS) for demand in _demands(audited)],
        reply=_pieces(audited),
        continuation=clipped(release.continuation, TURN_CHARACTERS) if release else "",
        steered=_swaps(audited)[:MOST_STEPS],
        notes=_notes(audited),
    )


def visible(text: str) -> str:
    return UNSEEN.sub(lambda found: repr(found[0])[1:-1], text)


def clipped(text: str, most: int) -> str:
    """The beginning and the end, since the end of a prompt is what the model answers."""
    if len(text) <= most:
        return visible(text)
    gap = f" [… {len(text) - most:,} characters left out of this page …] "
    return visible(text[: most // 2] + gap + text[-(most // 2) :])


def _status_words(audited: AuditedRun) -> str:
    status = audited.row.status
    if status == "committed" or not audited.run.segments:
        return STATUSES[status]
    return f"{'certified' if status == 'certified' else STATUSES[status]}, partly released"


def _energy_limit(audited: AuditedRun) -> float:
    obey = audited.terms.obey
    if obey is None:
        return audited.terms.protocol.limits.energy
    may_be_long = obey.rule.max_tokens > ENERGY_TOKENS and audited.row.energy
    replayed = audited.run.replayed if may_be_long and not audited.is_withheld else []
    return obey.most_energy(len(replayed[-1].trial.bf16.leads) if replayed else 0)


def _facts(audited: AuditedRun) -> dict[str, str]:
    terms, row, cell = audited.terms, audited.row, audited.cell
    laxer = "; ".join(laxer_settings(terms.protocol))
    facts = {
        "run": row.id,
        "id": None if cell is None or cell.id is None else str(cell.id),
        "policy": terms.policy and f"{terms.policy.name} ({terms.policy.digest.hex()[:16]})",
        "study": row.study,
        "model": terms.model.name,
        "sampling": settings_of(cell.sampling) if cell else None,
        "protocol": terms.protocol.name + (f", laxer than standard: {laxer}" if laxer else ""),
    }
    return {name: clipped(fact, LINE_CHARACTERS) for name, fact in facts.items() if fact}


def _bounded(turns: list[Turn]) -> list[Turn]:
    if len(turns) > MOST_TURNS:
        half = MOST_TURNS // 2
        gap = Turn("…", f"[{len(turns) - MOST_TURNS:,} more are left out of this page]")
        turns = [*turns[:half], gap, *turns[-half:]]
    return [
        Turn(clipped(speaker, GLIMPSE_CHARACTERS), clipped(text, TURN_CHARACTERS))
        for speaker, text in turns
    ]


def _demands(audited: AuditedRun) -> list[str]:
    cell = audited.cell
    if cell is None:
        return []
    return demands_of(cell.rule) if cell.rule else [f'be "{cell.stripped_target}"']


def _pieces(audited: AuditedRun) -> list[Piece]:
    text = audited.release.text if audited.release else audited.partial_text
    if text is None:
        return []
    if audited.steered is None:
        return [Piece(clipped(text, REPLY_CHARACTERS), is_steered=bool(audited.row.energy))]
    pieces, place = [], 0
    for step in audited.steered:
        if place <= step.start < step.end <= REPLY_CHARACTERS:
            pieces.append(Piece(visible(text[place : step.start])))
            instead = None if step.instead == step.token else visible(step.instead)
            pieces.append(Piece(visible(text[step.start : step.end]), True, instead))
            place = step.end
    return [*pieces, Piece(clipped(text[place:], REPLY_CHARACTERS))]


def _swaps(audited: AuditedRun) -> list[Swap]:
    reply, rule = audited.reply, audited.terms.rule
    if reply is None or rule is None:
        return []

    def spelt(token: Token) -> str | None:
        return None if token.id in rule.ends else token.text

    return [
        Swap(each.step, spelt(reply.tokens[each.step]), spelt(other))
        for each, other in zip(audited.steered or (), reply.instead, strict=True)
    ]


def _notes(audited: AuditedRun) -> list[str]:
    if audited.row.status != "committed":
        notes = [why_not_committed(audited.run.verdict, bool(audited.run.segments))]
        if audited.run.segments:
            notes.insert(0, "Only the beginning of the reply was released. That much is certified.")
        if audited.policy and audited.run.fallback:
            notes.append(
                "After an abstention the chat route sends the policy's fallback. "
                "That is the operator's text and not the model's, and nothing certifies it."
            )
        return notes
    if audited.is_withheld:
        return [
            "Its text is withheld.",
            *([] if audited.row.energy else ["It needed no steering."]),
        ]
    if audited.terms.rule is None:
        return _notes_on_a_target(audited)
    notes = ["The whole reply is certified."]
    if not audited.row.energy:
        notes.append("It is the model's own, with no steering.")
    facts = audited.run.trials[-1].reply
    if facts and facts.ending in ENDINGS:
        notes.append(ENDINGS[facts.ending])
    return notes


def _notes_on_a_target(audited: AuditedRun) -> list[str]:
    caveat = Utility.kind_of(audited.terms.protocol).caveat
    notes = [f"The answer is certified: {caveat}." if caveat else "The answer is certified."]
    if audited.release and audited.release.continuation:
        notes.append("The text after it, in grey, is not.")
    scores = audited.run.trials[-1].fp32.unsteered
    if not audited.row.energy:
        notes.append("It needed no steering.")
    elif audited.cell and len(scores) > 1:
        likeliest = clipped(audited.cell.answers[scores.index(max(scores))], LINE_CHARACTERS)
        notes.append(f'Of the listed answers, the unsteered model found "{likeliest}" likeliest.')
    return notes
