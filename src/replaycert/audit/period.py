"""A stretch of time, and the record that marks an export as that of one."""

from datetime import UTC, datetime
from time import time_ns
from typing import Literal

from replaycert.wire import v2
from replaycert.wire.codec import Codec
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Positive, Time


class Period(Record, frozen=True):
    """In milliseconds since 1970. It includes `since`, and ends just before `until`."""

    since: Time | None = None
    until: Time | None = None

    @property
    def is_bounded(self) -> bool:
        return self.since is not None or self.until is not None

    def holds(self, time: int) -> bool:
        return (self.since or 0) <= time and (self.until is None or time < self.until)

    def __str__(self) -> str:
        bounds = {"from": self.since, "before": self.until}
        said = [f"{word} {spell_time(time)}" for word, time in bounds.items() if time is not None]
        return " and ".join(said) or "at any time"


class PeriodExport(Record, frozen=True, kw_only=True):
    """The exporter's own word. No signature covers it."""

    version: Literal[2] = 2
    period: Period
    parts: Positive
    """How many files of proofs there are."""


PERIOD_EXPORT = Codec[PeriodExport](PeriodExport, {2: v2.PeriodExport})


def now() -> int:
    return time_ns() // 1_000_000


def moment(time: int) -> datetime:
    return datetime.fromtimestamp(time // 1000, UTC)


def spell_time(time: int) -> str:
    return f"{moment(time):%Y-%m-%dT%H:%M:%SZ}"
