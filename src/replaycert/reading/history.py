"""What was done to the log itself, as far as the evidence holds its entries."""

from typing import NamedTuple, TypeVar

from replaycert.audit.period import moment
from replaycert.certs.entries import Erasure, LogEntry, Restore, Rotation, read_entry
from replaycert.errors import EvidenceError
from replaycert.reading.evidence import Evidence
from replaycert.reading.listing import Auditor

E = TypeVar("E", bound=LogEntry)


class LogHistory(NamedTuple):
    restores: list[Restore]
    rotations: list[Rotation]
    erased: int
    """How many runs, whether or not they pass a filter."""


def history_of(evidence: Evidence, auditor: Auditor) -> LogHistory:
    return LogHistory(
        restores=_entries(evidence, auditor, Restore),
        rotations=_entries(evidence, auditor, Rotation),
        erased=sum(len(each.runs) for each in _entries(evidence, auditor, Erasure)),
    )


def minute_of(entry: LogEntry) -> str:
    return f"{moment(entry.time):%Y-%m-%d %H:%M} UTC"


def _entries(evidence: Evidence, auditor: Auditor, kind: type[E]) -> list[E]:
    found: list[E] = []
    with auditor.noting(kind.kind()):
        for position, data in evidence.entries_of(kind.kind()):
            entry = read_entry(data)
            if not isinstance(entry, kind):
                raise EvidenceError("index", f"it is filed as a {kind.kind()} in error", position)
            found.append(entry)
    return found
