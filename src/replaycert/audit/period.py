"""A stretch of time, and the record that marks an export as that of one."""

from datetime import UTC, datetime
from time import time_ns
from typing import Literal

from replaycert.wire.codec import Codec
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Count, Digest, Time
from replaycert.wire.v2 import PeriodExportV2
from replaycert.wire.v3 import PeriodExportV3


class Period(Record, frozen=True):
    """In milliseconds since 1970. It includes `since`, and ends just before `until`."""

    since: Time | None = None
    until: Time | None = None

    @property
    def is_bounded(self) -> bool:
        return self.since is not None or self.until is not None

    def begins_after(self, time: int) -> bool:
        return self.since is not None and time < self.since

    def ends_by(self, time: int) -> bool:
        return self.until is not None and self.until <= time

    def holds(self, time: int) -> bool:
        return not (self.begins_after(time) or self.ends_by(time))

    def __str__(self) -> str:
        bounds = {"from": self.since, "before": self.until}
        said = [f"{word} {spell_exact(time)}" for word, time in bounds.items() if time is not None]
        return " and ".join(said) or "at any time"


class EntryRange(Record, frozen=True):
    """The entries from `first` to just before `end`, and what ties them to a checkpoint."""

    first: int
    end: int
    before: tuple[Digest, ...]
    """The complete subtrees that hold the earlier entries, from the left."""
    after: tuple[Digest, ...]
    """The largest subtrees that hold the later entries, from the left."""


class PeriodExport(Record, frozen=True, kw_only=True):
    """No signature covers it. The verifier holds the entries to what it states."""

    version: Literal[2, 3] = 3
    period: Period
    parts: Count
    """How many files there are of entries that are proved one by one."""
    stretch: EntryRange | None = None
    """None in version 2, which holds only such files."""


PERIOD_EXPORT = Codec[PeriodExport](PeriodExport, {2: PeriodExportV2, 3: PeriodExportV3})


def now() -> int:
    return time_ns() // 1_000_000


def moment(time: int) -> datetime:
    return datetime.fromtimestamp(time // 1000, UTC)


def spell_time(time: int) -> str:
    return f"{moment(time):%Y-%m-%dT%H:%M:%SZ}"


def spell_exact(time: int) -> str:
    """With any milliseconds, since a bound that is rounded could hide a run."""
    whole = spell_time(time)
    return f"{whole[:-1]}.{time % 1000:03}Z" if time % 1000 else whole
