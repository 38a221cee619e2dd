"""A period's export: its entries, proved, and how far they are known to be all of the period."""

from collections import deque
from collections.abc import Iterator
from heapq import merge

from replaycert.audit.checkpoint import Checkpoint
from replaycert.audit.entry_range import Coverage, PeriodRuns, check_edges, tree_before
from replaycert.audit.export import PERIOD, part_path
from replaycert.audit.merkle import check_range
from replaycert.audit.period import PERIOD_EXPORT, EntryRange, PeriodExport
from replaycert.audit.tiles import Tiles
from replaycert.audit.time_order import FIRST_ORDERED, outline_of
from replaycert.errors import EvidenceError, NewerFormat
from replaycert.lazy import cached_property
from replaycert.verify.tree import included_entries
from replaycert.wire.codec import version_of

MAX_PERIOD_BYTES = 8192


class PeriodLog:
    def __init__(self, files: Tiles, checkpoint: Checkpoint) -> None:
        self._files, self._checkpoint = files, checkpoint
        self._stated = _read_stated(files)
        self.period = self._stated.period

    @cached_property
    def coverage(self) -> Coverage:
        """Proves every entry, and only then reads any."""
        deque(self._proved(), maxlen=0)
        entry_range = self._stated.stretch
        if entry_range is None:
            return self._coverage_of_chosen_runs()
        coverage = check_edges(self._proved_entries(entry_range), self.period, self._checkpoint)
        for index, data in self._parts():
            if index < entry_range.end or coverage.runs.isdisjoint(outline_of(data).runs):
                detail = "only later erasures of the period's runs may stand beside its range"
                raise EvidenceError("period", detail, index)
        return coverage

    def entries(self) -> Iterator[tuple[int, bytes]]:
        """Those of the period's runs, and the log's own. The rest only show that none is hidden."""
        runs = self.coverage.runs
        for index, data in self._proved():
            version_of(data)
            entry = outline_of(data)
            if entry.run_id in runs or entry.is_own or self._stated.stretch is None:
                yield index, data

    def _proved(self) -> Iterator[tuple[int, bytes]]:
        entry_range = self._stated.stretch
        return (
            merge(self._parts(), self._proved_entries(entry_range))
            if entry_range
            else self._parts()
        )

    def _parts(self) -> Iterator[tuple[int, bytes]]:
        names = map(part_path, range(self._stated.parts))
        return included_entries(self._files, names, self._checkpoint)

    def _proved_entries(self, entry_range: EntryRange) -> Iterator[tuple[int, bytes]]:
        tree = tree_before(entry_range, self._checkpoint)
        for data in self._files.entry_range(entry_range.end - entry_range.first):
            tree.append(data)
            yield tree.size - 1, data
        check_range(tree, self._checkpoint.size, entry_range.after, self._checkpoint.root)

    def _coverage_of_chosen_runs(self) -> Coverage:
        """As an earlier release exported them, each entry with its own proof."""
        runs, latest = PeriodRuns(self.period), 0
        for index, data in self._parts():
            entry = outline_of(data)
            if entry.version >= FIRST_ORDERED:  # or any export could shed its proof
                detail = f"an export of entries in format {entry.version} must be a whole range"
                raise EvidenceError("period", detail, index)
            if entry.kind == "start" and not self.period.holds(entry.time):
                detail = f"the export is of runs that started {self.period}"
                raise EvidenceError("period", detail, index)
            runs.see(entry)
            latest = max(latest, entry.time)
        return Coverage("unproved", runs.ids, latest)


def _read_stated(files: Tiles) -> PeriodExport:
    data = files.require("inclusion", PERIOD, MAX_PERIOD_BYTES)
    try:
        return PERIOD_EXPORT.read(data, version_of(data))
    except NewerFormat as error:  # which is believed only of bytes that are signed
        detail = f"the file {PERIOD} is damaged, or a newer release wrote it"
        raise EvidenceError("encoding", detail) from error
