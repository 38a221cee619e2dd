"""A consistent copy of a store's database, made while others write to it.

SQLite's own backup starts again at each write, or else shuts writers out until it has ended. A log
only grows, but for erasures, so this copies a little at a time and holds the store still only to
fetch what has changed since. The tree and the indexes are then built from the copy's own entries.

The copy is checked against its checkpoint, and gets its name only once it is whole. A backup that
is killed leaves the folder `.FILE.partial`, which the next one to that name clears.
"""

import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from replaycert.audit import schema
from replaycert.audit.checkpoint import Checkpoint
from replaycert.audit.merkle import Frontier
from replaycert.audit.path_lock import PathLock, require_platform
from replaycert.audit.private_file import move_durably
from replaycert.audit.store import DATABASE, ERASED, LOCK_WAIT_SECONDS, Store, require_signed_tree
from replaycert.errors import BadInput, StoreError

ROWS_AT_ONCE = 8192
BYTES_AT_ONCE = 16 * 2**20
PIECEMEAL = "entries", "nodes", "blobs"
LAST_ERASED = ERASED.ljust(32, b"\xff")
"""No erased blob has a digest that sorts after this."""


def back_up(store: Store, target: Path) -> Checkpoint:
    """Returns the copy's checkpoint. `target` comes to exist only when it is whole and durable."""
    require_platform()
    if target.exists():
        raise BadInput(f"{target} exists. Back up to a new file")
    if target.resolve().is_relative_to(store.folder.resolve()):
        raise BadInput(
            f"{target} is in the store's folder, where it would keep text that is later erased. "
            "Back up to another folder"
        )
    try:
        with _draft_folder(target) as folder:
            (folder / DATABASE).touch(mode=0o600)
            with closing(_BackupCopy(store, folder / DATABASE)) as copy:
                while copy.advance():
                    pass
                copy.finish()
                tree = copy.build_tree()
            checkpoint = _complete(folder, tree)
            move_durably(folder / DATABASE, target)
    except OSError as error:
        raise BadInput(f"cannot write {target}: {error.strerror}") from error
    except sqlite3.Error as error:
        raise StoreError(f"cannot copy the store in {store.folder} to {target}: {error}") from error
    return checkpoint


class _BackupCopy:
    """Its own tables are `main`, and the store's are `live`."""

    def __init__(self, store: Store, path: Path) -> None:
        self._version = store.version()
        self._next_entry = self._last_blob = 0
        self._db = sqlite3.connect(
            path.as_uri(), uri=True, timeout=LOCK_WAIT_SECONDS, isolation_level=None
        )
        for setting in ("journal_mode = MEMORY", "synchronous = OFF", "secure_delete = ON"):
            self._db.execute(f"PRAGMA main.{setting}")
        for version in range(1, self._version + 1):
            for statement in schema.VERSIONS[version].migration:
                self._db.execute(statement)
        self._db.execute(f"PRAGMA main.user_version = {self._version}")
        live = (store.folder / DATABASE).resolve().as_uri()
        self._db.execute("ATTACH ? AS live", (f"{live}?mode=rw",))  # it may need to be recovered
        self._first_size = self._number("SELECT coalesce(max(position) + 1, 0) FROM live.entries")

    def close(self) -> None:
        self._db.close()

    def advance(self) -> bool:
        """Copy a little. Returns whether much is left."""
        has_more_entries, has_more_blobs = self._copy_entries(), self._copy_blobs()
        return has_more_entries or has_more_blobs

    def finish(self) -> None:
        """All that this reads is of one moment."""
        self._db.execute("BEGIN")
        self._db.execute("INSERT INTO main.head SELECT * FROM live.head")
        if self._number("PRAGMA live.user_version") != self._version:
            raise StoreError("the store was upgraded while it was copied. Back it up again")
        while self.advance():
            pass
        has_lost_blobs = self._may_have_lost_blobs()
        if has_lost_blobs:
            self._db.execute(
                "DELETE FROM main.blobs WHERE digest NOT IN (SELECT digest FROM live.blobs)"
            )
            self._db.execute(
                "INSERT INTO main.blobs SELECT * FROM live.blobs WHERE digest IN"
                " (SELECT digest FROM live.blobs EXCEPT SELECT digest FROM main.blobs)"
            )
        if self._version < max(schema.VERSIONS):  # to build its indexes would upgrade it
            query = "SELECT name FROM main.sqlite_schema WHERE type = 'table'"
            for (table,) in self._db.execute(query).fetchall():
                if table not in ("head", *PIECEMEAL):
                    self._db.execute(f"INSERT INTO main.{table} SELECT * FROM live.{table}")
        self._db.execute("COMMIT")
        self._db.execute("DETACH live")
        if has_lost_blobs:  # its pages may hold stale copies of them
            self._db.execute("VACUUM")

    def build_tree(self) -> Frontier:
        tree = Frontier()
        self._db.execute("BEGIN")
        for (data,) in self._db.execute("SELECT data FROM entries ORDER BY position"):
            self._db.executemany("INSERT INTO nodes VALUES (?, ?, ?)", tree.append(data))
        self._db.execute("COMMIT")
        return tree

    def _copy_entries(self) -> bool:
        copied = self._db.execute(
            "INSERT INTO main.entries SELECT * FROM live.entries WHERE position >= ?"
            " ORDER BY position LIMIT ?",
            (self._next_entry, ROWS_AT_ONCE),
        ).rowcount
        self._next_entry = self._number("SELECT coalesce(max(position) + 1, 0) FROM main.entries")
        return copied == ROWS_AT_ONCE

    def _copy_blobs(self) -> bool:
        query = "SELECT rowid, length(data) FROM live.blobs WHERE rowid > ? ORDER BY rowid LIMIT ?"
        rows = self._db.execute(query, (self._last_blob, ROWS_AT_ONCE)).fetchall()
        after, size = self._last_blob, 0
        for rowid, length in rows:
            if size < BYTES_AT_ONCE:
                self._last_blob, size = rowid, size + length
        self._db.execute(
            "INSERT OR IGNORE INTO main.blobs SELECT * FROM live.blobs"
            " WHERE rowid > ? AND rowid <= ?",
            (after, self._last_blob),
        )
        return len(rows) == ROWS_AT_ONCE or size >= BYTES_AT_ONCE

    def _may_have_lost_blobs(self) -> bool:
        """An erasure blanks some, a reindex drops those, and later ones may take their places."""
        query = "SELECT count(*) FROM main.entries WHERE position >= ? AND length(id) != 32"
        whole = "SELECT count(*) FROM {}.blobs WHERE digest > ?"
        counts = {self._number(whole.format(each), LAST_ERASED) for each in ("main", "live")}
        return self._number(query, self._first_size) > 0 or len(counts) > 1

    def _number(self, query: str, *values: object) -> int:
        return int(self._db.execute(query, values).fetchall()[0][0])


def _complete(folder: Path, tree: Frontier) -> Checkpoint:
    with closing(Store(folder)) as copy:
        checkpoint = copy.verifier().open(copy.checkpoint())
        require_signed_tree(checkpoint, tree.size, tree.root)
        if copy.version() == max(schema.VERSIONS):
            with copy.transaction():
                copy.reindex()
    return checkpoint


@contextmanager
def _draft_folder(target: Path) -> Iterator[Path]:
    """Its name is fixed, so that the next try clears what a killed one has left."""
    folder = target.absolute().with_name(f".{target.name}.partial")
    folder.mkdir(mode=0o700, exist_ok=True)
    with closing(PathLock(folder)) as lock:
        if not lock.take():
            raise BadInput(f"another backup to {target} is being made")
        try:
            for left in folder.iterdir():
                left.unlink()
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
