"""Counts over time: a bar for each bucket, however long the period is."""

from collections import Counter
from typing import NamedTuple

from replaycert.audit.period import moment
from replaycert.audit.run_index import HAS_WITNESS
from replaycert.reading.filters import DAY
from replaycert.reading.selection import Selection, Totals

MINUTE, HOUR = 60_000, 3_600_000
MOST_BARS = 62
WIDTHS = {
    MINUTE: "minute",
    10 * MINUTE: "10 minutes",
    HOUR: "hour",
    6 * HOUR: "6 hours",
    DAY: "day",
    7 * DAY: "7 days",
    30 * DAY: "30 days",
}
KINDS = {
    "unsteered": "certified, not steered",
    "steered": "certified, steered",
    "refused": "abstained or rejected",
    "failed": "failed closed",
    "open": "still open",
}
KIND_OF = {"abstained": "refused", "rejected": "refused", "failed_closed": "failed", "open": "open"}


class Bar(NamedTuple):
    label: str
    counts: Counter[str]
    """By the keys of `KINDS`."""


class Timeline(NamedTuple):
    unit: str
    bars: list[Bar]

    @property
    def tallest(self) -> int:
        return max(bar.counts.total() for bar in self.bars)


def timeline_of(selection: Selection, totals: Totals) -> Timeline | None:
    first, last = totals.first, totals.last
    if first is None or last is None:
        return None
    widths = [*WIDTHS, ((last - first) // (MOST_BARS - 1) // DAY + 1) * DAY]
    width = next(
        (each for each in widths if last - _floor(first, each) < MOST_BARS * each), widths[-1]
    )
    origin = _floor(first, width)
    form = "%Y-%m-%d" if width >= DAY else "%Y-%m-%d %H:%M"
    bars = [Bar(f"{moment(time):{form}}", Counter()) for time in range(origin, last + 1, width)]
    for bucket, status, runs, steered in selection.tallies(width, origin):
        if not 0 <= bucket < len(bars):  # it began after the totals were taken
            continue
        if status in HAS_WITNESS:
            bars[bucket].counts.update(steered=steered, unsteered=runs - steered)
        else:
            bars[bucket].counts[KIND_OF[status]] += runs
    return Timeline(WIDTHS.get(width, f"{width // DAY} days"), bars)


def _floor(time: int, width: int) -> int:
    """Stretches of a day or more begin at the first day's midnight."""
    return time - time % min(width, DAY)
