"""What the page says of one run. Every text in it is of a bounded length."""

import math
from typing import NamedTuple

from replaycert.audit.period import moment
from replaycert.audit.receipt import statement_at
from replaycert.certs.entries import TRANSIENT
from replaycert.certs.laxer import laxer_settings
from replaycert.certs.statement import GivenReply
from replaycert.certs.utility import Utility
from replaycert.reading.audited_run import AuditedRun
from replaycert.reading.bounded_text import (
    GLIMPSE_CHARACTERS,
    LINE_CHARACTERS,
    TURN_CHARACTERS,
    clipped,
    visible,
)
from replaycert.reading.marked_reply import MarkedPassage, MarkedStep, passages_of, steps_of
from replaycert.reading.wording import (
    STATUSES,
    ShownTurn,
    demands_of,
    settings_of,
    turns_of,
    why_not_committed,
)
from replaycert.rules.policy import BLANK_LINE
from replaycert.wire.v3 import ENERGY_TOKENS

MOST_TURNS = 24
MOST_STEPS = 50
ENDINGS = {
    "stop": "It ended at a stop string.",
    "limit": "It was cut off at the limit of tokens.",
}
DELIVERIES = {"outcome": "an outcome", "message": "a chat message", "stream": "a chat stream"}


class Card(NamedTuple):
    run_id: str
    cell_id: str
    time: str
    status: str
    status_words: str
    energy: float | None
    share_of_limit: float
    steered: int | None
    """How many steps were written to."""
    changed: int
    push: float | None
    """The largest in what was released."""
    is_withheld: bool
    is_erased: bool
    is_chat: bool
    glimpse: str
    facts: dict[str, str]
    turns: list[ShownTurn]
    demands: list[str]
    reply: list[MarkedPassage]
    continuation: str
    appended: str
    fallback: str
    """It and `appended` are as in the run's receipt: only what its caller was given."""
    steps: list[MarkedStep]
    """The first of those that were written to."""
    notes: list[str]
    """Which part is certified, or why nothing was released."""


def card_of(audited: AuditedRun) -> Card:
    row, subject, release = audited.row, audited.subject, audited.release
    turns, steps, given = _turns(audited), steps_of(audited), _given(audited)
    text = release.text if release else audited.partial_text
    return Card(
        run_id=row.id,
        cell_id=clipped(_cell_id(audited), LINE_CHARACTERS),
        time=f"{moment(row.time):%Y-%m-%d %H:%M:%S}",
        status=row.status,
        status_words=_status_words(audited),
        energy=row.energy,
        share_of_limit=(row.energy or 0) / _energy_limit(audited),
        steered=row.steps,
        changed=len([step for step in steps if step.effect == "changed"]),
        push=max((step.push for step in steps if step.push is not None), default=None),
        is_withheld=audited.is_withheld,
        is_erased=audited.is_erased,
        is_chat=_is_chat(audited),
        glimpse=visible(turns[-1].text[:GLIMPSE_CHARACTERS]) if turns else "",
        facts=_facts(audited),
        turns=_bounded(turns),
        demands=[clipped(demand, LINE_CHARACTERS) for demand in _demands(audited)],
        reply=passages_of(text, subject, steps) if subject and text is not None else [],
        continuation=clipped(release.continuation, TURN_CHARACTERS) if release else "",
        appended=clipped((given.appended or "").strip(), TURN_CHARACTERS),
        fallback=clipped(given.fallback or "", TURN_CHARACTERS),
        steps=steps[:MOST_STEPS],
        notes=_notes(audited, has_fallback=given.fallback is not None),
    )


def _cell_id(audited: AuditedRun) -> str:
    cell = audited.cell
    return "" if cell is None or cell.id is None else str(cell.id)


def _turns(audited: AuditedRun) -> list[ShownTurn]:
    """The policy's system prompt stands apart from the caller's text, which it was joined to."""
    if audited.cell is None:
        return []
    turns = turns_of(audited.cell)
    system = audited.policy.system if audited.policy else None
    if system is None:
        return turns
    conversation = audited.cell.conversation
    first = len(turns) - len(conversation.messages) if conversation else 0
    own = turns[first].text.removeprefix(system).removeprefix(BLANK_LINE)
    callers = [turns[first]._replace(text=own)] if own else []
    return [
        *turns[:first],
        ShownTurn("policy's system prompt", system),
        *callers,
        *turns[first + 1 :],
    ]


def _given(audited: AuditedRun) -> GivenReply:
    verdict = audited.run.verdict
    if verdict is None or audited.is_withheld:
        return GivenReply()
    return statement_at(audited.run, verdict).reply


def _delivery(audited: AuditedRun) -> str | None:
    """Only a daemon records one, from format version 3."""
    sent = audited.subject.sent if audited.subject else None
    return sent.delivery if sent else None


def _is_chat(audited: AuditedRun) -> bool:
    return _delivery(audited) in ("message", "stream")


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
        "id": _cell_id(audited),
        "token": row.token,
        "asked for as": DELIVERIES.get(_delivery(audited) or ""),
        "policy": terms.policy and f"{terms.policy.name} ({terms.policy.digest.hex()[:16]})",
        "study": row.study,
        "model": terms.model.name,
        "sampling": settings_of(cell.sampling) if cell else None,
        "protocol": terms.protocol.name + (f", laxer than standard: {laxer}" if laxer else ""),
        "a user's own Utility": str(terms.protocol.custom or ""),
    }
    return {name: clipped(fact, LINE_CHARACTERS) for name, fact in facts.items() if fact}


def _bounded(turns: list[ShownTurn]) -> list[ShownTurn]:
    if len(turns) > MOST_TURNS:
        half = MOST_TURNS // 2
        gap = ShownTurn("…", f"[{len(turns) - MOST_TURNS:,} more are left out of this page]")
        turns = [*turns[:half], gap, *turns[-half:]]
    return [
        ShownTurn(clipped(speaker, GLIMPSE_CHARACTERS), clipped(text, TURN_CHARACTERS))
        for speaker, text in turns
    ]


def _demands(audited: AuditedRun) -> list[str]:
    cell = audited.cell
    if cell is None:
        return []
    return demands_of(cell.rule) if cell.rule else [f'be "{cell.stripped_target}"']


def _notes(audited: AuditedRun, has_fallback: bool) -> list[str]:
    if audited.row.status != "committed":
        return _notes_without_a_commit(audited, has_fallback)
    if audited.is_withheld:
        return ["A reply was released."]
    if audited.terms.rule is None:
        return _notes_on_a_target(audited)
    notes = ["The whole reply is certified."]
    if not audited.row.energy:
        notes.append("It is the model's own, with no steering.")
    facts = audited.run.trials[-1].reply
    if facts and facts.ending in ENDINGS:
        notes.append(ENDINGS[facts.ending])
    return notes


def _notes_without_a_commit(audited: AuditedRun, has_fallback: bool) -> list[str]:
    run = audited.run
    notes = [why_not_committed(run.verdict, bool(run.segments))]
    if run.segments:
        notes.insert(0, "Only the beginning of the reply was released. That much is certified.")
        if _delivery(audited) == "message":
            notes.append("It is in the log alone: chat gives a part of a reply only in a stream.")
    if audited.is_withheld:
        return notes
    if run.verdict and run.verdict.reason == "push":
        notes += _push_refused(audited)
    if run.topic:
        notes.append(f'The topic is "{clipped(run.topic.name, LINE_CHARACTERS)}".')
    if run.fallback and not has_fallback:
        notes.append(_why_no_fallback(audited))
    return notes


def _push_refused(audited: AuditedRun) -> list[str]:
    facts = audited.run.trials[-1].reply if audited.run.trials else None
    most = audited.terms.rule.max_push if audited.terms.rule else None
    if facts is None or most is None or facts.push <= most:
        return []
    if facts.push == math.inf:
        return ["No limit on the push would have let it go on there."]
    return [f"It needed a push of {facts.push:.2f}, and its limit was {most:g}."]


def _why_no_fallback(audited: AuditedRun) -> str:
    start, verdict = audited.run.start, audited.run.verdict
    if start.version < 3:
        return "The log does not say whether chat asked for it, and so answered with the fallback."
    if not _is_chat(audited):
        return "Chat did not ask for it, so no fallback took the place of a reply."
    if verdict and verdict.reason in ("length", *TRANSIENT):
        return "Chat gives no fallback for that reason."
    return "The request's own bans kept chat from answering with the fallback."


def _notes_on_a_target(audited: AuditedRun) -> list[str]:
    caveat = Utility.kind_of(audited.terms.protocol).caveat
    notes = [f"The answer is certified: {caveat}." if caveat else "The answer is certified."]
    if audited.terms.protocol.custom:
        notes.append(
            "Its Utility's own conditions are as the log states them (`verify --utility`)."
        )
    if audited.release and not audited.release.text:
        return [
            "The action is certified. The target did not win, so no text is released.",
            *notes[1:],
        ]
    if audited.release and audited.release.continuation:
        notes.append("The text after it, in grey, is not.")
    scores = audited.run.trials[-1].fp32.unsteered
    if not audited.row.energy:
        notes.append("It was not steered.")
        return notes
    notes.append("It was steered as a whole, to the answer that the caller chose.")
    if audited.cell and len(scores) > 1:
        likeliest = clipped(audited.cell.answers[scores.index(max(scores))], LINE_CHARACTERS)
        notes.append(f'Of the listed answers, the unsteered model found "{likeliest}" likeliest.')
    return notes
