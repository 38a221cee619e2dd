"""A store or an export, opened to be read. Each entry that it gives out is known to be signed."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import lru_cache
from pathlib import Path

import msgspec

from replaycert.audit.checkpoint import Verifier
from replaycert.audit.proofs import require_signed
from replaycert.audit.run_index import RunRow, row_of
from replaycert.audit.store import DATABASE, Store
from replaycert.audit.stored_run import prefix_of
from replaycert.audit.text_index import PositionedEntries, has_match, text_rows
from replaycert.certs.entries import Attempt, Start, TokenTerms, read_entry
from replaycert.errors import BadInput, EvidenceError, NoSuchRun
from replaycert.reading.filters import Filters
from replaycert.reading.selection import Selection, index_in_memory
from replaycert.verify.signed_log import SignedLog, is_export, open_log
from replaycert.verify.utilities import LoggedUtilities
from replaycert.wire.codec import version_of
from replaycert.wire.encoding import decode_part
from replaycert.wire.v1 import Time

IndexedEntries = list[tuple[int, bytes]]
"""The entries of one run or study, each after its position in the log."""


class Evidence:
    is_indexed: bool
    """Whether a selection rests on a store's unsigned index."""

    def __init__(self, log: SignedLog, has_given_key: bool) -> None:
        self.log = log
        self.size_at_opening = log.checkpoint.size
        self.has_given_key = has_given_key
        self.blobs = log.blobs()
        self.damaged: dict[str, EvidenceError] = {}
        """The runs that a selection has found to lack a blob, whether or not it shows them."""
        self.utilities = LoggedUtilities()
        """Users' own, of the runs and studies that have been audited."""

    def entries_of(self, name: str) -> IndexedEntries:
        raise NotImplementedError

    def studies(self) -> list[str]:
        raise NotImplementedError

    def _runs_beginning(self, prefix: str) -> list[str]:
        raise NotImplementedError

    def select(self, filters: Filters) -> AbstractContextManager[Selection]:
        raise NotImplementedError

    def require_text_indexed(self, placed: PositionedEntries) -> None:
        """A run may have been found by text that only an index says it holds."""

    def find(self, name: str) -> str:
        """The id of the only run or study whose id begins so."""
        prefix = prefix_of(name)
        matches = self._runs_beginning(prefix) if prefix.isascii() else []
        matches += [study for study in self.studies() if study.startswith(prefix)]
        if len(matches) != 1:
            how_many = "more than one run or study" if matches else "no run or study"
            raise NoSuchRun(f"{how_many} in {self.log.files.folder} has the id {name!r}")
        return matches[0]


class IndexedStore(Evidence):
    """Reads only what is asked for, and proves each entry by itself."""

    is_indexed = True

    def __init__(self, store: Store, log: SignedLog, has_given_key: bool) -> None:
        super().__init__(log, has_given_key)
        self._store = store
        self._node = lru_cache(maxsize=1024)(store.node)

    def entries_of(self, name: str) -> IndexedEntries:
        stored = self._store.entries_of(name)
        if any(position >= self.log.checkpoint.size for position, _ in stored):
            self.log = SignedLog(self._store, self.log.key)  # the log may have grown
        for position, data in stored:
            require_signed(self._node, self.log.checkpoint, position, data)
        return stored

    def studies(self) -> list[str]:
        return self._store.index.studies()

    def _runs_beginning(self, prefix: str) -> list[str]:
        return self._store.ids(prefix, limit=2)

    @contextmanager
    def select(self, filters: Filters) -> Iterator[Selection]:
        among = None
        if filters.needs_text:
            among = self._store.index.texts.matching(filters.cell_id, filters.search)
        yield Selection(self._store.select, filters, among)

    def require_text_indexed(self, placed: PositionedEntries) -> None:
        self._store.index.texts.require_true(placed, self.blobs)


class _EntryHeading(msgspec.Struct):
    kind: str
    time: Time
    run_id: str | None = None
    study_id: str = ""
    attempt: Attempt | None = None
    token: TokenTerms | None = None


_HEADING = msgspec.msgpack.Decoder(_EntryHeading)


class ScannedLog(Evidence):
    """An export, or a store with no index that is up to date. It proves and holds every entry."""

    is_indexed = False

    def __init__(self, log: SignedLog, has_given_key: bool) -> None:
        super().__init__(log, has_given_key)
        self._entries: defaultdict[str, IndexedEntries] = defaultdict(list)
        self._started: dict[str, _EntryHeading] = {}
        self._studies: dict[str, None] = {}
        for position, data in list(log.entries()):
            try:
                self._file(position, data)
            except EvidenceError as error:
                raise error.at(position) from error

    def entries_of(self, name: str) -> IndexedEntries:
        return self._entries.get(name, [])

    def studies(self) -> list[str]:
        return list(self._studies)

    def _runs_beginning(self, prefix: str) -> list[str]:
        return [run_id for run_id in self._started if run_id.startswith(prefix)]

    @contextmanager
    def select(self, filters: Filters) -> Iterator[Selection]:
        with closing(sqlite3.connect(":memory:")) as database:
            yield Selection(index_in_memory(database, self._rows(filters)), filters)

    def _file(self, position: int, data: bytes) -> None:
        version_of(data)
        heading = decode_part(data, _HEADING)
        if heading.run_id is not None:
            self._started.setdefault(heading.run_id, heading)
        elif heading.study_id and self.log.extent == "whole":
            self._studies[heading.study_id] = None
        self._entries[heading.run_id or heading.study_id or heading.kind].append((position, data))

    def _rows(self, filters: Filters) -> Iterator[RunRow]:
        """Only the runs that the time, the study and the token leave are read."""
        for run_id, heading in self._started.items():
            study = heading.attempt.study if heading.attempt else ""
            if not (filters.period.holds(heading.time) and study.startswith(filters.study or "")):
                continue
            if filters.token_id and not (heading.token and heading.token.id == filters.token_id):
                continue
            stored = self._entries[run_id]
            entries = [read_entry(data) for _, data in stored]
            start = entries[0]
            if filters.needs_text and isinstance(start, Start):
                self._require_cell(start)
            try:
                self.blobs.require_whole(entries)
            except EvidenceError as damage:
                self.damaged[run_id] = damage
            if filters.needs_text:
                placed = [(at, entry) for (at, _), entry in zip(stored, entries, strict=True)]
                if not has_match(text_rows(placed, self.blobs), filters.cell_id, filters.search):
                    continue
            yield row_of(stored[0][0], entries, self.blobs)

    def _require_cell(self, start: Start) -> None:
        """A run whose id cannot be read would fail a filter by id unnoticed."""
        if self.blobs.is_redacted:
            raise BadInput(
                "this log withholds the ids of its cells and their text, so it cannot be "
                "filtered by either. "
                "Ask for an export that is not redacted"
            )
        if start.id not in self.blobs.erased:
            self.blobs.read("subject", start.terms.subject)


@contextmanager
def open_evidence(folder: Path, key: str | None = None) -> Iterator[Evidence]:
    """`key` is the verifier key. An export needs it, and a store falls back on its own."""
    is_store = (folder / DATABASE).exists()
    if not (is_store or is_export(folder)):
        raise BadInput(f"there is no store in {folder}, nor an export. Name one with --store")
    if is_store and key is None:
        with closing(Store(folder)) as store:
            yield own_evidence(store)
    else:
        with open_log(folder, None if key is None else Verifier.parse(key)) as log:
            yield _evidence_of(log, has_given_key=True)


def own_evidence(store: Store) -> Evidence:
    """An open store, under its own key."""
    return _evidence_of(SignedLog(store, store.verifier()), has_given_key=False)


def _evidence_of(log: SignedLog, has_given_key: bool) -> Evidence:
    if isinstance(log.files, Store) and log.files.index.has_runs:
        return IndexedStore(log.files, log, has_given_key)
    return ScannedLog(log, has_given_key)
