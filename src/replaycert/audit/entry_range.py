"""The range of a log that holds a period: finding it, proving it, and checking it.

It runs from an entry before the period to one after it, and on until each run that started in the
period has ended. Where the log has no such entry, it runs to that end of the log.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from replaycert.audit.checkpoint import Checkpoint
from replaycert.audit.merkle import Frontier, Nodes, prove_range
from replaycert.audit.period import EntryRange, Period, spell_exact
from replaycert.audit.time_order import FIRST_ORDERED, EntryOutline, TimeOrder, outline_of
from replaycert.certs.entries import Restore
from replaycert.errors import EvidenceError

Completeness = Literal["proved", "so far", "restored", "unproved"]
"""`so far`: up to the checkpoint, which has no entry from after the period.

`restored`: the export holds all that the log does, but the log has lost entries that were signed.
"""


class PeriodRuns:
    """Takes entries in the order of the log. A run belongs to the period in which it started."""

    def __init__(self, period: Period) -> None:
        self._period = period
        self.ids: set[str] = set()
        self.unfinished: set[str] = set()
        """Open, or certified and so still able to commit."""

    def see(self, entry: EntryOutline) -> None:
        if entry.run_id and entry.kind == "start" and self._period.holds(entry.time):
            self.ids.add(entry.run_id)
            self.unfinished.add(entry.run_id)
        elif entry.run_id and entry.ends_its_run:
            self.unfinished.discard(entry.run_id)


class PeriodBounds(NamedTuple):
    first: int
    end: int
    runs: set[str]
    erasures: list[int]
    """Where those runs were erased, in the range or after it."""


def find_range(entries: Iterable[bytes], period: Period) -> PeriodBounds:
    """From all of a log's entries, so that it rests on no index, nor on their order in time."""
    runs, order, erasures = PeriodRuns(period), TimeOrder(), []
    first, end, size = 0, 1, 0
    for index, entry in enumerate(map(outline_of, entries)):
        try:
            order.see(entry)
        except EvidenceError as error:
            raise error.at(index) from error
        runs.see(entry)
        if period.begins_after(order.latest):
            first = index
        if not period.ends_by(entry.time):
            end = index + 2
        elif entry.run_id in runs.ids:
            end = index + 1
        if not runs.ids.isdisjoint(entry.runs):
            erasures.append(index)
        size = index + 1
    return PeriodBounds(first, size if runs.unfinished else min(end, size), runs.ids, erasures)


def proved_range(nodes: Nodes, first: int, end: int, size: int) -> EntryRange:
    before, after = prove_range(nodes, first, end, size)
    return EntryRange(first, end, tuple(before), tuple(after))


def tree_before(entry_range: EntryRange, checkpoint: Checkpoint) -> Frontier:
    """Append the range's entries to it, and give it to `check_range`."""
    is_inside = entry_range.first < entry_range.end <= checkpoint.size
    is_of_an_empty_log = entry_range.first == entry_range.end == checkpoint.size == 0
    if (
        not (is_inside or is_of_an_empty_log)
        or len(entry_range.before) != entry_range.first.bit_count()
    ):
        raise EvidenceError("inclusion", f"a log of {checkpoint.size} entries has no such range")
    return Frontier(entry_range.first, entry_range.before)


class Coverage(NamedTuple):
    complete: Completeness
    runs: set[str]
    latest: int
    """The time that the range reaches."""


def check_edges(
    entries: Iterable[tuple[int, bytes]], period: Period, checkpoint: Checkpoint
) -> Coverage:
    """Whether the entries of a range, which are proved, take in the whole period."""
    runs, order = PeriodRuns(period), TimeOrder()
    edges_are_ordered, has_lost_entries, last, end = True, False, None, 0
    for index, data in entries:
        try:
            entry = outline_of(data)
            order.see(entry)
            if last is None and index > 0:
                _require(period.begins_after(entry.time), "the entries before it")
                edges_are_ordered = entry.version >= FIRST_ORDERED
        except EvidenceError as error:
            raise error.at(index) from error
        # What a restore lost was logged between the entry before it and the restore itself.
        if entry.kind == Restore.kind() and not period.begins_after(entry.time):
            had_ended = last is not None and period.ends_by(last.time) and not runs.unfinished
            has_lost_entries = has_lost_entries or not had_ended
        runs.see(entry)
        last, end = entry, index + 1
    is_closed = last is not None and period.ends_by(last.time)
    if last and end < checkpoint.size:
        _require(is_closed, f"the entries from {end} on")
        if runs.unfinished:
            raise EvidenceError(
                "period",
                f"the run {min(runs.unfinished)} has not ended, "
                f"and the export leaves out the entries from {end} on",
            )
        edges_are_ordered = edges_are_ordered and last.version >= FIRST_ORDERED
    if not edges_are_ordered:
        return Coverage("unproved", runs.ids, order.latest)
    if has_lost_entries:
        return Coverage("restored", runs.ids, order.latest)
    return Coverage("proved" if is_closed else "so far", runs.ids, order.latest)


def completeness_in_words(complete: Completeness, latest: int | None) -> str:
    if complete == "proved":
        return "proved complete: no run of the period, and no entry of one, is left out"
    if complete == "so far":
        reach = f"whose last entry is of {spell_exact(latest)}" if latest else "which has no entry"
        return f"complete only up to its checkpoint, {reach}. The period may have had runs since"
    if complete == "restored":
        return "not proved complete: the log was put back from a backup, and may have lost runs"
    return (
        "not proved complete: an earlier release wrote it, or an entry at its edge, "
        "so runs may have been left out"
    )


def _require(is_outside: bool, left_out: str) -> None:
    if not is_outside:
        detail = f"the export leaves out {left_out}, which may be of its period"
        raise EvidenceError("period", detail)
