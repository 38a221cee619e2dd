"""Whether a store's indexes say what its signed entries do, and no more."""

from functools import partial

from replaycert.audit.blobs import Blobs
from replaycert.audit.run_index import MAY_GO_ON, was_ever
from replaycert.audit.store import Store
from replaycert.audit.text_index import PositionedEntries
from replaycert.certs.entries import (
    CommitAttempt,
    Decision,
    Entry,
    Erasure,
    RunEntry,
    Seal,
    Start,
    read_entry,
)
from replaycert.errors import EvidenceError


class IndexCheck:
    """Takes a store's first `size` entries in order, each run entry after `Runs` has accepted it.

    Others may add to the store meanwhile.
    """

    def __init__(self, store: Store, blobs: Blobs, size: int) -> None:
        self._store = store
        self._blobs = blobs
        self._size = size
        self._has_rows = store.index.has_runs
        self._live: dict[str, list[tuple[int, Entry]]] = {}
        self._runs = self._attempts = self._texts = self._erased = 0
        self._open: set[str] = set()
        self._studies: set[str] = set()

    def see(self, position: int, entry: Entry) -> None:
        self._store.index.require_indexed(position, entry)
        if isinstance(entry, Erasure):
            self._erased += len(entry.runs)
            if any(self._store.index.erasure_of(each) != position for each in entry.runs):
                raise _misindexed("lacks an erasure")
        elif isinstance(entry, Seal):
            self._studies.add(entry.id)
        elif isinstance(entry, Start):
            self._open.add(entry.id)
            self._attempts += 1 if entry.attempt else 0
        elif isinstance(entry, Decision):
            self._open.discard(entry.id)
        if not (self._has_rows and isinstance(entry, RunEntry)):
            return
        if isinstance(entry, Start):
            self._live[entry.id] = []
            self._runs += 1
        self._live[entry.id].append((position, entry))
        if isinstance(entry, Decision | CommitAttempt) and entry.verdict.status not in MAY_GO_ON:
            self._require_row(self._live.pop(entry.id), may_go_on=False)

    def finish(self) -> None:
        for placed in self._live.values():
            self._require_row(placed, may_go_on=True)
        if self._has_rows:
            rows_in = partial(self._store.index.rows_not_after, self._size)
            if rows_in("runs") != self._runs:
                raise _misindexed("lists a run that the log lacks")
            if rows_in("texts") != self._texts:
                raise _misindexed("holds text that the log lacks")
            if rows_in("erasures") != self._erased:
                raise _misindexed("lists an erasure that the log lacks")
        listed = {study for study in self._store.index.studies() if not self._is_later(study)}
        if listed != self._studies:
            raise _misindexed("of studies is not that of the log")
        if self._store.index.attempts_not_after(self._size) != self._attempts:
            raise _misindexed("lists an attempt that the log lacks")
        with self._store.held_still():
            listed = set(self._store.index.open_runs())
            if listed != set(filter(self._store.is_open, listed | self._open)):
                raise _misindexed("of open runs is not that of the log")

    def _require_row(self, placed: PositionedEntries, may_go_on: bool) -> None:
        (position, start), entries = placed[0], [entry for _, entry in placed]
        row, signed = self._store.index.run_row(position), len(entries)
        if may_go_on:
            stored = self._store.entries_of(start.id)
            entries = entries + [read_entry(data) for at, data in stored if at >= self._size]
        if row is None or not was_ever(row, position, entries, self._blobs, signed):
            raise _misindexed(f"lacks or misdescribes the run {start.id}").at(position)
        self._texts += self._store.index.texts.require_true(placed, self._blobs)

    def _is_later(self, study: str) -> bool:
        if study in self._studies:
            return False
        stored = self._store.entries_of(study)
        return bool(stored) and stored[0][0] >= self._size


def _misindexed(fault: str) -> EvidenceError:
    return EvidenceError("index", f"the store's index {fault}. `log reindex` builds it again")
