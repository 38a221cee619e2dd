"""A store's indexes of runs, open runs, studies and attempts. No signature covers them."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Literal, Protocol

from msgspec.structs import astuple

from replaycert.audit import schema
from replaycert.audit.blobs import Blobs
from replaycert.audit.run_index import RunRow, row_of, typed
from replaycert.audit.text_index import TextIndex, TextRow, text_rows
from replaycert.certs.entries import (
    CommitAttempt,
    Decision,
    Entry,
    Erasure,
    Seal,
    Start,
    read_entry,
)
from replaycert.errors import EvidenceError

UNKNOWN_OWNER = "0" * 32
"""It has no lock file, so its runs are closed once no other writer is alive."""


class IndexSource(Protocol):
    """What the indexes read of their store."""

    @property
    def blobs(self) -> Blobs: ...
    def version(self) -> int: ...
    def select(self, query: str, *values: object) -> list[Any]: ...
    def ids(self) -> list[str]: ...
    def entries_of(self, run_id: str) -> list[tuple[int, bytes]]: ...
    def is_open(self, run_id: str) -> bool: ...


class ErasedRuns:
    """The ids of those for which `erasure_of` gives a position."""

    def __init__(self, erasure_of: Callable[[str], int | None]) -> None:
        self._erasure_of = erasure_of

    def __contains__(self, run_id: object) -> bool:
        return isinstance(run_id, str) and self._erasure_of(run_id) is not None


class StoreIndex:
    """It is written only within a transaction of its store."""

    def __init__(self, store: IndexSource) -> None:
        self._store = store
        self.texts = TextIndex(store.select)

    def add(self, entries: Sequence[Entry], size: int) -> None:
        """The entries and their blobs are in the store, which now has `size` entries."""
        first = size - len(entries)
        for position, entry in enumerate(entries, first):
            self._index_entry(position, entry)
        changed = {e.id for e in entries if isinstance(e, Start | Decision | CommitAttempt)}
        changed.update(run_id for e in entries if isinstance(e, Erasure) for run_id in e.runs)
        self.texts.add(sorted(row for each in changed for row in self._index_run(each, first)))
        self._execute("UPDATE indexed SET entries = ?", (size,))

    def catch_up(self) -> None:
        """A process of an earlier release may have appended without indexing."""
        if not self.has_runs:
            self._index_runs()

    def rebuild(self, signed: Iterable[bytes]) -> None:
        self._execute("DELETE FROM studies")
        self._execute("DELETE FROM attempts")
        self._execute("DELETE FROM erasures")
        for position, data in enumerate(signed):
            self._index_entry(position, read_entry(data))
        self._index_runs()
        listed = set(self.open_runs())
        still_open = set(filter(self._store.is_open, self._store.ids()))
        for run_id in listed ^ still_open:
            self.set_owner(run_id, UNKNOWN_OWNER if run_id in still_open else None)

    def set_owner(self, run_id: str, owner: str | None) -> None:
        """Note which process a run is open in, or that it is open no longer."""
        if owner is None:
            self._execute("DELETE FROM open_runs WHERE id = ?", (run_id,))
        else:
            self._execute("INSERT INTO open_runs VALUES (?, ?)", (run_id, owner))

    def open_runs(self) -> dict[str, str]:
        return dict(self._store.select("SELECT id, owner FROM open_runs"))

    def studies(self) -> list[str]:
        return [study_id for (study_id,) in self._store.select("SELECT id FROM studies")]

    def attempts(self, study: str) -> dict[int, str]:
        """The latest run of each item that a study has begun."""
        query = "SELECT item, id FROM attempts WHERE study = ? ORDER BY item, number"
        return dict(self._store.select(query, study))

    def attempts_not_after(self, size: int) -> int:
        """How many the index lists, but for those begun since the log had `size` entries."""
        query = "SELECT count(*) FROM attempts"
        query += " WHERE id NOT IN (SELECT id FROM entries WHERE position >= ? AND step = 0)"
        return int(self._store.select(query, size)[0][0])

    @property
    def has_runs(self) -> bool:
        """Whether it covers every entry. If not, the next write builds it again."""
        if self._store.version() < schema.FIRST_INDEXED:
            return False
        query = "SELECT entries = (SELECT coalesce(max(position) + 1, 0) FROM entries) FROM indexed"
        return self._store.select(query) == [(1,)]

    def run_row(self, position: int) -> RunRow | None:
        rows = self._store.select("SELECT * FROM runs WHERE position = ?", position)
        return typed(rows[0], RunRow) if rows else None

    def erasure_of(self, run_id: str) -> int | None:
        """The position of the entry that erased this run, if any did."""
        if self._store.version() < schema.FIRST_INDEXED:
            return None
        rows = self._store.select("SELECT position FROM erasures WHERE id = ?", run_id)
        return typed(rows[0][0], int) if rows else None

    def ids_at(self, positions: Sequence[int]) -> list[str]:
        """Of the runs that start at these positions, oldest first."""
        query = "SELECT id FROM runs WHERE position IN (SELECT value FROM json_each(?))"
        rows = self._store.select(f"{query} ORDER BY position", json.dumps(positions))
        return [run_id for (run_id,) in rows]

    def rows_not_after(self, size: int, table: Literal["runs", "texts", "erasures"]) -> int:
        """How many rows it has, but for those added since the log had `size` entries."""
        query = f"SELECT count(*) FROM {table} WHERE position < ?"
        query += " OR position NOT IN (SELECT position FROM entries WHERE position >= ?)"
        return int(self._store.select(query, size, size)[0][0])

    def require_indexed(self, position: int, entry: Entry) -> None:
        """Other commands find entries through these columns, which no signature covers."""
        found = self._store.select("SELECT id, step FROM entries WHERE position = ?", position)
        wanted = [(entry.id, entry.step)]
        if isinstance(entry, Start) and entry.attempt:
            query = "SELECT id, 0 FROM attempts WHERE (study, item, number) = (?, ?, ?)"
            found, wanted = found + self._store.select(query, *astuple(entry.attempt)), 2 * wanted
        if found != wanted:
            raise EvidenceError("index", "the store files the entry under another run or study")

    def require_attempts_listed(self, study: str) -> None:
        """If one were not, its item would be run again, and the log spoilt for good."""
        query = (
            "SELECT id FROM runs WHERE study = ?1 EXCEPT SELECT id FROM attempts WHERE study = ?1"
        )
        if self.has_runs and self._store.select(query, study):
            raise EvidenceError(
                "index", "the store's index lacks a run of the study; run `log reindex`"
            )

    def _index_entry(self, position: int, entry: Entry) -> None:
        if isinstance(entry, Erasure):
            for run_id in entry.runs:
                self._execute("INSERT OR IGNORE INTO erasures VALUES (?, ?)", (run_id, position))
        elif isinstance(entry, Seal):
            self._execute("INSERT INTO studies VALUES (?)", (entry.id,))
        elif isinstance(entry, Start) and entry.attempt:
            row = *astuple(entry.attempt), entry.id
            self._execute("INSERT INTO attempts VALUES (?, ?, ?, ?)", row)

    def _index_runs(self) -> None:
        self._execute("DELETE FROM runs")
        self._execute("DELETE FROM texts")
        self._execute(schema.MARK_UNCOMPACTED)
        for run_id in reversed(self._store.ids()):
            self.texts.add(self._index_run(run_id, 0))
        self._execute("DELETE FROM indexed")
        self._execute("INSERT INTO indexed SELECT coalesce(max(position) + 1, 0) FROM entries")

    def _index_run(self, run_id: str, first: int) -> list[TextRow]:
        """Returns the text of its entries from the position `first` on."""
        stored, blobs = self._store.entries_of(run_id), self._store.blobs
        if not stored:
            return []
        with suppress(EvidenceError):  # damage to one run, which `verify` names, stops no write
            placed = [(position, read_entry(data)) for position, data in stored]
            row = row_of(stored[0][0], [entry for _, entry in placed], blobs)
            self._execute(schema.PUT_RUN, astuple(row))
            return text_rows(placed, blobs, first)
        return []

    def _execute(self, statement: str, values: Sequence[object] = ()) -> None:
        self._store.select(statement, *values)
