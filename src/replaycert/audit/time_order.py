"""From format 3, no entry has an earlier time than any before it. So a period is one range."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from replaycert.audit.period import spell_time
from replaycert.certs.entries import Entry
from replaycert.errors import EvidenceError
from replaycert.wire.encoding import decode_part
from replaycert.wire.v1 import Time

FIRST_ORDERED = 3
QUIET_MILLISECONDS = 60_000
"""A writer may have waited so long for the store since it read the clock."""


class _VerdictStatus(msgspec.Struct):
    status: str


class EntryOutline(msgspec.Struct):
    """As much of any entry as places it. These keys are the same in every format."""

    kind: str
    version: int
    time: Time
    run_id: str | None = None
    study_id: str | None = None
    verdict: _VerdictStatus | None = None
    runs: tuple[str, ...] = ()
    """Those that an erasure names."""

    @property
    def is_own(self) -> bool:
        """Whether it is the log's own, and so of no run or study."""
        return self.run_id is None and self.study_id is None

    @property
    def ends_its_run(self) -> bool:
        return self.verdict is not None and self.verdict.status != "certified"


_OUTLINE = msgspec.msgpack.Decoder(EntryOutline)


def outline_of(data: bytes) -> EntryOutline:
    return decode_part(data, _OUTLINE)


class TimeOrder:
    """Takes entries in the order of the log."""

    def __init__(self) -> None:
        self.latest = 0

    def see(self, entry: Entry | EntryOutline) -> None:
        if entry.version >= FIRST_ORDERED and entry.time < self.latest:
            early = f"{self.latest - entry.time:,} ms"
            raise EvidenceError("time", f"its time is {early} before that of an earlier entry")
        self.latest = max(self.latest, entry.time)


def latest_time(newest_first: Iterable[bytes]) -> int:
    """Of a whole log. It reads back only as far as an entry that is in order."""
    latest = 0
    for data in newest_first:
        with suppress(EvidenceError):  # damage to one entry, which `verify` names, stops no write
            entry = outline_of(data)
            latest = max(latest, entry.time)
            if entry.version >= FIRST_ORDERED:
                break
    return latest


def in_order(entries: Iterable[Entry], latest: int) -> Iterator[Entry]:
    """While a clock is behind the log, the log's time stands still."""
    for entry in entries:
        if entry.version < FIRST_ORDERED or entry.time >= latest:
            latest = max(latest, entry.time)
            yield entry
            continue
        if latest - entry.time > QUIET_MILLISECONDS:
            warnings.warn(
                f"the clock is behind the log, which has reached {spell_time(latest)}. "
                "New entries take that time until the clock passes it",
                RuntimeWarning,
                stacklevel=1,
            )
        yield replace(entry, time=latest)
