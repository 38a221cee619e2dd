"""A run as one row of an index, so that a large log can be filtered and totalled.

No signature covers a row. The store, the verifier and the readers all derive it here.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, TypeVar

import msgspec

from replaycert.audit.blobs import Blobs
from replaycert.certs.entries import (
    CommitAttempt,
    Decision,
    Entry,
    Progress,
    Segment,
    Start,
    Status,
)
from replaycert.certs.events import Trial
from replaycert.certs.summary import summed_energy
from replaycert.errors import EvidenceError
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Count, Finite, Id, Time

T = TypeVar("T")

RunStatus = Literal[Status, "open"]
HAS_WITNESS = "certified", "committed"
MAY_GO_ON = "open", "certified"


class RunRow(Record, frozen=True, array_like=True):
    """The columns of the table `runs`, in order."""

    position: int
    """Of the run's start in the log."""
    id: Id
    time: Time
    status: RunStatus
    energy: Finite | None
    """Of its witness while it is certified or committed, or else once it ends, of its segments."""
    steps: Count | None
    """How many steps of a rule's reply were written to, of the same."""
    policy: str | None
    policy_digest: str | None
    study: Id | None
    model: str
    weights: str
    token: str | None
    """The name of the bearer token that asked for it."""
    token_id: Id | None


def typed(found: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(found, kind)
    except msgspec.ValidationError as error:
        raise EvidenceError("index", f"the store's index is damaged: {error}") from error


def row_of(position: int, entries: Sequence[Entry], blobs: Blobs) -> RunRow:
    """What a missing or damaged blob would have told is left empty. An audit names that fault."""
    start = entries[0] if entries else None
    if not isinstance(start, Start):
        raise EvidenceError("order", "the run has no start", position)
    verdicts = [entry.verdict for entry in entries if isinstance(entry, Decision | CommitAttempt)]
    blobs = blobs.of(start.id)
    energy = steps = None
    if verdicts and verdicts[-1].status in HAS_WITNESS:
        with suppress(EvidenceError):
            if blobs.is_redacted and start.version >= 3:
                energy, steps = _stated_size(entries)
            elif start.terms.rule:
                energy, steps = _size_of_last_reply(entries, blobs)
            elif verdicts[-1].action:
                energy = summed_energy(blobs.action(verdicts[-1].action, start.version))
    elif verdicts:
        with suppress(EvidenceError):
            energy, steps = _size_of_segments(entries, blobs)
    policy, model = start.terms.policy, start.terms.model
    return RunRow(
        position=position,
        id=start.id,
        time=start.time,
        status=verdicts[-1].status if verdicts else "open",
        energy=energy,
        steps=steps,
        policy=policy.name if policy else None,
        policy_digest=policy.digest.hex() if policy else None,
        study=start.attempt.study if start.attempt else None,
        model=model.name,
        weights=model.weights.hex()[:16],
        token=start.token.name if start.token else None,
        token_id=start.token.id if start.token else None,
    )


def was_ever(row: RunRow, position: int, entries: Sequence[Entry], blobs: Blobs, at: int) -> bool:
    """Whether this was the run's row once it had `at` entries, or at any time since.

    A run may go on between the reading of its row and that of its entries.
    """
    lengths = range(len(entries), at - 1, -1)
    return any(row == row_of(position, entries[:length], blobs) for length in lengths)


def _size_of_last_reply(entries: Sequence[Entry], blobs: Blobs) -> tuple[float | None, int | None]:
    for entry in reversed(entries):
        if isinstance(entry, Progress | Decision | CommitAttempt):
            for event in reversed(blobs.events(entry)):
                if isinstance(event, Trial) and event.reply:
                    return event.reply.energy, event.reply.steered
    return None, None


def _size_of_segments(entries: Sequence[Entry], blobs: Blobs) -> tuple[float | None, int | None]:
    """Their text was released, so its steering counts."""
    sizes: list[tuple[float, int]] = []
    for entry in (each for each in entries if isinstance(each, Segment)):
        if blobs.is_redacted:
            stated = [each for each in entry.trials if each.source == "segment"]
            sizes += [(each.energy or 0.0, each.steered or 0) for each in stated]
        else:
            trials = [each for each in blobs.events(entry) if isinstance(each, Trial)]
            facts = [each.reply for each in trials if each.source == "segment" and each.reply]
            sizes += [(each.energy, each.steered) for each in facts]
    if not sizes:
        return None, None
    with suppress(OverflowError):  # only a forged log's can
        return math.fsum(energy for energy, _ in sizes), sum(steps for _, steps in sizes)
    return None, None


def _stated_size(entries: Sequence[Entry]) -> tuple[float | None, int | None]:
    stated = [trial for each in entries if isinstance(each, Decision) for trial in each.trials]
    return (stated[-1].energy, stated[-1].steered) if stated else (None, None)
