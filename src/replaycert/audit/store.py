"""The store: one SQLite database. Every signed byte, and every transaction, is written here.

A transaction adds entries, their blobs, their tree nodes and the checkpoint that covers them, or
nothing. The journal is SQLite's rollback journal, not a WAL, so there is one writer at a time.
"""

import secrets
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from replaycert.audit import schema
from replaycert.audit.blobs import Blobs
from replaycert.audit.checkpoint import Checkpoint, Signer, Verifier
from replaycert.audit.merkle import EMPTY_ROOT, Frontier, Node
from replaycert.audit.store_index import ErasedRuns, StoreIndex
from replaycert.audit.time_order import in_order, latest_time
from replaycert.certs.entries import (
    MAX_BLOB_BYTES,
    MAX_ENTRY_BYTES,
    Entry,
    Progress,
    Start,
    read_entry,
    write_entry,
)
from replaycert.errors import (
    BadInput,
    EvidenceError,
    NewerFormat,
    ReplayCertError,
    StoreBusy,
    StoreError,
)

DATABASE = "log.sqlite3"
LOCK_WAIT_SECONDS = 60
PAGE = 256
OLDEST_SQLITE = 3, 37
"""The first with STRICT tables."""
CHECKED_WHOLE_BYTES = 2**30
TRIAL_BYTES = 2**20
ERASED = bytes(16)
"""The digest of a blob that was erased begins so."""


def require_signed_tree(signed: Checkpoint, size: int, root: bytes) -> None:
    if (size, root) != (signed.size, signed.root):
        raise EvidenceError("root", "the store no longer matches its checkpoint; run `verify`")


class Store:
    """Opening a store needs no signing key. Only `create` and `append` take one."""

    def __init__(self, folder: Path, *, may_create: bool = False) -> None:
        self.folder = folder
        self._lock = threading.RLock()
        path = folder / DATABASE
        if not may_create and not path.is_file():
            raise BadInput(f"there is no store in {folder}. Name one with --store")
        if sqlite3.sqlite_version_info < OLDEST_SQLITE:
            raise BadInput(
                f"a store needs SQLite 3.37 or later, and this Python has {sqlite3.sqlite_version}."
                " An export can be verified without it"
            )
        self._path = path.resolve()
        if may_create:  # SQLite would let others read it. Its journal takes this file's permissions
            with suppress(FileExistsError):
                self._path.touch(mode=0o600, exist_ok=False)
        self._connect()
        if not (may_create and self.is_new):
            self._check_format()

    def close(self) -> None:
        with self._lock:
            self._db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Hold the write lock. What was written inside is durable once the block has ended."""
        with self._guarded():
            self._follow_the_file()
            try:
                self._db.execute("BEGIN IMMEDIATE")
                yield
                self._db.execute("COMMIT")
            finally:
                self._db.rollback()

    @contextmanager
    def trial_write(self, grows: bool) -> Iterator[None]:
        """Hold the write lock, write as `append` would, and take it all back."""
        with self._guarded():
            self._follow_the_file()
            with ExitStack() as undo:
                self._db.execute("PRAGMA busy_timeout = 0")
                undo.callback(self._db.execute, f"PRAGMA busy_timeout = {1000 * LOCK_WAIT_SECONDS}")
                if grows:  # so that the pages reach the file
                    [(cache_size,)] = self._rows("PRAGMA cache_size")
                    self._db.execute("PRAGMA cache_size = 1")
                    undo.callback(self._db.execute, f"PRAGMA cache_size = {cache_size}")
                undo.callback(self._db.rollback)
                self._db.execute("BEGIN IMMEDIATE")
                size = TRIAL_BYTES if grows else 0
                self._db.execute("INSERT INTO blobs VALUES (x'', zeroblob(?))", (size,))
                yield

    @contextmanager
    def held_still(self) -> Iterator[None]:
        """All that is read inside is of one moment. Writers wait, so be brief."""
        with self._guarded():
            try:
                self._db.execute("BEGIN")
                yield
            finally:
                self._db.rollback()

    def create(self, signer: Signer, origin: str) -> None:
        self._migrate()
        note = signer.sign(Checkpoint(origin, 0, EMPTY_ROOT))
        self._db.execute("INSERT INTO head VALUES (?, ?)", (str(signer.verifier), note))
        self._db.execute("INSERT INTO indexed VALUES (0)")

    def append(
        self,
        signer: Signer,
        entries: Sequence[Entry],
        blobs: Mapping[bytes, bytes],
        successor: Signer | None = None,
    ) -> None:
        """With a `successor`, the last entry is the rotation to it."""
        self._migrate()
        signed = signer.verifier.open(self.checkpoint())
        if str(signed.signer(signer.verifier)) != str(signer.verifier):
            raise EvidenceError("signature", f"the key {signer.verifier.name} is retired")
        origin, size, _, handovers = signed
        tree = Frontier.of(self.node, size)
        [(stored,)] = self._rows("SELECT coalesce(max(position) + 1, 0) FROM entries")
        require_signed_tree(signed, stored, tree.root)  # never sign one that forks from the last
        self.index.catch_up()
        latest = latest_time(map(self.entry, reversed(range(size))))
        for entry in in_order(entries, latest):
            data = write_entry(entry)
            if len(data) > MAX_ENTRY_BYTES:
                raise BadInput(f"a log entry may hold {MAX_ENTRY_BYTES:,} bytes at most")
            row = tree.size, entry.id, entry.step, data
            self._db.execute("INSERT INTO entries VALUES (?, ?, ?, ?)", row)
            self._db.executemany("INSERT INTO nodes VALUES (?, ?, ?)", tree.append(data))
        self._db.executemany(
            "INSERT INTO blobs VALUES (?, ?) ON CONFLICT (digest) DO NOTHING", blobs.items()
        )
        self.index.add(entries, tree.size)
        if successor:
            handovers += (signer.hand_over(origin, tree.size - 1, successor.verifier),)
            signer = successor
        note = signer.sign(Checkpoint(origin, tree.size, tree.root, handovers))
        self._db.execute("UPDATE head SET key = ?, checkpoint = ?", (str(signer.verifier), note))

    def reindex(self) -> None:
        """Build the indexes again. No signed byte is touched."""
        self._migrate()
        self.index.rebuild(self.entries(self.verifier().open(self.checkpoint()).size))
        self._db.execute("DELETE FROM blobs WHERE substr(digest, 1, 16) = ?", (ERASED,))

    def catch_up(self) -> None:
        """Within a transaction, bring the tables and the indexes up to date."""
        self._migrate()
        self.index.catch_up()

    def compact(self) -> None:
        """Write the file afresh if its pages may hold stale copies. Writers wait meanwhile."""
        with self._guarded():
            if self._rows("SELECT 1 FROM uncompacted"):
                self._db.execute("VACUUM")
                self._db.execute("DELETE FROM uncompacted")

    def erase_blobs(self, digests: Iterable[bytes]) -> None:
        """Within a transaction. They are overwritten in place, as the text index explains."""
        statement = "UPDATE blobs SET digest = ?, data = zeroblob(length(data)) WHERE digest = ?"
        self._db.executemany(statement, [(ERASED + secrets.token_bytes(16), d) for d in digests])
        # A write that was rolled back may have left text on free pages. Take them, and free them.
        [(free,)], [(size,)] = self._rows("PRAGMA freelist_count"), self._rows("PRAGMA page_size")
        if free:
            self._db.execute("CREATE TABLE filler (data BLOB)")
            while self._rows("PRAGMA freelist_count") != [(0,)]:
                self._db.execute("INSERT INTO filler VALUES (zeroblob(?))", (8 * size,))
            self._db.execute("DROP TABLE filler")

    @property
    def is_new(self) -> bool:
        return not self._rows("SELECT 1 FROM sqlite_schema LIMIT 1")

    def version(self) -> int:
        [(version,)] = self._rows("PRAGMA user_version")
        if version > max(schema.VERSIONS):
            raise NewerFormat(f"a store of version {version}")
        return int(version)

    def verifier(self) -> Verifier:
        """The store's own record of its key. It proves nothing to a stranger."""
        try:
            return Verifier.parse(
                self._one("checkpoint", "SELECT CAST(key AS BLOB) FROM head").decode()
            )
        except ValueError as error:
            raise EvidenceError("signature", "the store's record of its key is damaged") from error

    def checkpoint(self) -> bytes:
        return self._one("checkpoint", "SELECT CAST(checkpoint AS BLOB) FROM head")

    def node(self, level: int, position: int) -> bytes:
        query = "SELECT CAST(hash AS BLOB) FROM nodes WHERE level = ? AND position = ?"
        return self._one("root", query, level, position)

    def holds(self, node: Node) -> bool:
        return self.node(node.level, node.position) == node.hash

    def require_sound(self) -> None:
        """SQLite's own check, which finds an index of its own that differs from its table."""
        parts = ["1"]  # all of it, up to the first fault
        if self._path.stat().st_size > CHECKED_WHOLE_BYTES:  # writers wait, and blobs have digests
            parts = ["entries", "nodes", "open_runs", "studies", "attempts"]
        for part in parts:
            [(finding,), *_] = self._rows(f"PRAGMA integrity_check({part})")
            if finding != "ok":
                raise EvidenceError("index", f"SQLite finds the store damaged: {finding}")

    def require_all_signed(self, key: Verifier) -> None:
        """Other commands would believe a row that the checkpoint does not cover."""
        with self.held_still():
            recorded, signer = self.verifier(), key.open(self.checkpoint()).signer(key)
        if str(recorded) != str(signer):
            raise EvidenceError("signature", "the store's record of its key is not this key")
        query = "SELECT CAST(checkpoint AS BLOB), (SELECT count(*) FROM entries),"
        for note, count, nodes in self._rows(f"{query} (SELECT count(*) FROM nodes) FROM head"):
            size = key.open(note).size
            if count > size:
                raise EvidenceError(
                    "root", f"the store holds {count} entries, and {size} are signed"
                )
            if nodes > 2 * size - size.bit_count():
                raise EvidenceError("root", "the store's tree has nodes that no entry gives")

    def require_last_of_its_run(self, position: int, run_id: str, key: Verifier) -> None:
        """Proved from the signed tree, since an index could hide a later entry."""
        signed = key.open(self.checkpoint())
        tree = Frontier.of(self.node, position + 1)
        for data in self.entries(signed.size, first=position + 1):
            tree.append(data)
            if run_id.encode() in data and read_entry(data).id == run_id:
                detail = f"the store's index hides an entry of the run {run_id}; run `verify`"
                raise EvidenceError("index", detail, tree.size - 1)
        require_signed_tree(signed, tree.size, tree.root)

    @property
    def index(self) -> StoreIndex:
        return StoreIndex(self)

    @property
    def blobs(self) -> Blobs:
        return Blobs(self.blob, erased=ErasedRuns(self.index.erasure_of))

    def blob(self, digest: bytes) -> bytes | None:
        rows = self._rows("SELECT CAST(data AS BLOB) FROM blobs WHERE digest = ?", digest)
        return rows[0][0] if rows else None

    def entries(self, size: int, first: int = 0) -> Iterator[bytes]:
        """Those before `size`, a page at a time so that no writer has to wait."""
        query = "SELECT CAST(data AS BLOB) FROM entries WHERE position >= ? AND position < ?"
        query += " AND data NOT NULL ORDER BY position"
        for start in range(first, size, PAGE):
            end = min(start + PAGE, size)
            rows = self._rows(query, start, end)
            if len(rows) != end - start:
                raise EvidenceError("root", f"an entry from {start} to {end - 1} is missing")
            yield from (data for (data,) in rows)

    def entries_of(self, run_id: str, first: int | None = None) -> list[tuple[int, bytes]]:
        """All of them, or those from the step `first` on."""
        query = "SELECT position, data FROM entries WHERE id = ?1 AND (?2 IS NULL OR step >= ?2)"
        return self._rows(f"{query} ORDER BY step", run_id, first)

    def steps(self, run_id: str) -> int:
        query = "SELECT coalesce(max(step) + 1, 0) FROM entries WHERE id = ?"
        return int(self._rows(query, run_id)[0][0])

    def ids(self, prefix: str = "", limit: int = -1) -> list[str]:
        """The runs whose id begins with `prefix`, newest first."""
        where = "id >= ?1 AND id < ?1 || 'g'" if prefix else "?1 = ''"
        where += " AND step = 0 AND length(id) = 32 AND id NOT IN studies"  # nor a `LogEntry`
        query = f"SELECT id FROM entries WHERE {where} ORDER BY position DESC LIMIT ?2"
        return [run_id for (run_id,) in self._rows(query, prefix, limit)]

    def select(self, query: str, *values: object) -> list[Any]:
        """For the indexes and their readers. No signature covers what it gives."""
        return self._rows(query, *values)

    def entry(self, position: int) -> bytes:
        query = "SELECT CAST(data AS BLOB) FROM entries WHERE position = ?"
        return self._one("root", query, position)

    def is_open(self, run_id: str) -> bool:
        """By its entries, whatever `open_runs` says."""
        query = "SELECT CAST(data AS BLOB) FROM entries WHERE id = ? ORDER BY step DESC LIMIT 1"
        last = [read_entry(data) for (data,) in self._rows(query, run_id)]
        return any(isinstance(entry, Start | Progress) for entry in last)

    def _connect(self) -> None:
        with self._guarded():
            self._db = sqlite3.connect(
                f"{self._path.as_uri()}?mode=rw",
                uri=True,
                timeout=LOCK_WAIT_SECONDS,
                isolation_level=None,
                check_same_thread=False,
            )
            self._file = self._file_at_its_path()
            self._db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_BLOB_BYTES + 1024)
            self._db.execute("PRAGMA synchronous = EXTRA")  # the journal's removal is synced too
            self._db.execute("PRAGMA fullfsync = ON")  # on macOS, fsync leaves the drive's cache
            self._db.execute("PRAGMA cell_size_check = ON")
            self._db.execute("PRAGMA secure_delete = ON")

    def _follow_the_file(self) -> None:
        """SQLite never writes again to a database that a rename has replaced."""
        if self._db.in_transaction or self._file_at_its_path() == self._file:
            return
        replaced = self._db, self._file
        try:
            self._connect()
            self._check_format()
        except ReplayCertError as error:
            self._db, self._file = replaced
            raise StoreError(f"the store in {self.folder} was replaced: {error}") from error
        replaced[0].close()

    def _file_at_its_path(self) -> tuple[int, int]:
        try:
            found = self._path.stat()
        except OSError as error:
            raise StoreError(f"cannot use the store in {self.folder}: {error.strerror}") from error
        return found.st_dev, found.st_ino

    def _check_format(self) -> None:
        if self.is_new:
            raise BadInput(f"the store in {self.folder} is empty")
        version = self.version()
        # A stranger's database could otherwise put a view or a trigger behind our queries.
        rows = self._rows("SELECT sql FROM sqlite_schema WHERE sql NOT NULL LIMIT 100")
        known = schema.VERSIONS.get(version)
        if self.version() != version:  # a writer migrated it between the two queries
            self._check_format()
        elif known is None or {sql for (sql,) in rows} != known.tables:
            raise StoreError(f"{self.folder / DATABASE} is not a ReplayCert store")

    def _migrate(self) -> None:
        """Bring the tables up to date, within the transaction of a write. Reading never does."""
        for version in range(self.version() + 1, max(schema.VERSIONS) + 1):
            self._keep_from_others()
            for statement in schema.VERSIONS[version].migration:
                self._db.execute(statement)
            self._db.execute(f"PRAGMA user_version = {version}")

    def _keep_from_others(self) -> None:
        """An earlier release left the file open to all. A group's rights may be meant, and stay."""
        with suppress(OSError):  # it is another user's
            self._path.chmod(self._path.stat().st_mode & 0o770)

    def _one(self, check: str, query: str, *values: object) -> bytes:
        """SQLite checks types as it writes, so queries of a stranger's file cast what they read."""
        rows = self._rows(f"{query} LIMIT 2", *values)
        if len(rows) != 1 or rows[0][0] is None:
            raise EvidenceError(check, "the store has lost part of its tree or its checkpoint")
        return bytes(rows[0][0])

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._guarded():
            return self._db.execute(query, values).fetchall()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except (sqlite3.Error, UnicodeDecodeError) as error:  # its message may quote damage
                is_busy = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
                kind = StoreBusy if is_busy else StoreError
                raise kind(f"cannot use the store in {self.folder}: {error}") from error
