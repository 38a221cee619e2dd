"""The store's tables in each version, and the migration from each version to the next.

A store is the file `log.sqlite3`, and its version is SQLite's `user_version`. One of an earlier
version is read as it is, and migrated when it is next written to.

`head`, `entries`, `nodes` and `blobs` hold what an export does. The other tables are unsigned
indexes, which `verify` checks against the entries. A commit trusts none of them: it proves from the
tree that its run has no later entry. `runs` and `texts` are stale unless `indexed` holds the log's
size. Nothing reads them then, and the next write builds them again.
"""

from typing import NamedTuple


class StoreVersion(NamedTuple):
    """A released one never changes. A migration never touches signed bytes."""

    migration: tuple[str, ...]
    """The statements that make it from the version before."""
    tables: frozenset[str]
    """All that `sqlite_schema` then holds."""


_FIRST = (
    "CREATE TABLE head (key TEXT NOT NULL, checkpoint BLOB NOT NULL) STRICT",
    "CREATE TABLE entries (position INTEGER PRIMARY KEY, id TEXT NOT NULL, step INTEGER NOT NULL,"
    " data BLOB NOT NULL, UNIQUE (id, step)) STRICT",
    "CREATE TABLE nodes (level INTEGER, position INTEGER, hash BLOB NOT NULL,"
    " PRIMARY KEY (level, position)) STRICT, WITHOUT ROWID",
    "CREATE TABLE blobs (digest BLOB NOT NULL UNIQUE, data BLOB NOT NULL) STRICT",
    "CREATE TABLE open_runs (id TEXT PRIMARY KEY, owner TEXT NOT NULL) STRICT",
    "CREATE TABLE studies (id TEXT PRIMARY KEY) STRICT",
    "CREATE TABLE attempts (study TEXT, item INTEGER, number INTEGER, id TEXT NOT NULL,"
    " PRIMARY KEY (study, item, number)) STRICT, WITHOUT ROWID",
)
_FIRST_RUNS = (
    "CREATE TABLE runs (position INTEGER PRIMARY KEY, id TEXT NOT NULL, time INTEGER NOT NULL,"
    " status TEXT NOT NULL, energy REAL, steps INTEGER, cell TEXT, policy TEXT,"
    " policy_digest TEXT, study TEXT, model TEXT NOT NULL, weights TEXT NOT NULL) STRICT"
)
# It has no second index: a scan of 100,000 rows is quick, and `verify` then sees all that is read.
RUNS = (
    "CREATE TABLE runs (position INTEGER PRIMARY KEY, id TEXT NOT NULL, time INTEGER NOT NULL,"
    " status TEXT NOT NULL, energy REAL, steps INTEGER, policy TEXT,"
    " policy_digest TEXT, study TEXT, model TEXT NOT NULL, weights TEXT NOT NULL,"
    " token TEXT, token_id TEXT) STRICT"
)
PUT_RUN = "INSERT OR REPLACE INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
INDEXED = "CREATE TABLE indexed (entries INTEGER NOT NULL) STRICT"
"""How many entries `runs` covers. A process of an earlier release may append without indexing."""
MARK_STALE = "CREATE TRIGGER stale AFTER DELETE ON runs BEGIN DELETE FROM indexed; END"
TEXTS = (
    "CREATE TABLE texts (position INTEGER PRIMARY KEY, run INTEGER NOT NULL, salt BLOB NOT NULL,"
    " cell BLOB, text BLOB NOT NULL) STRICT"
)
ERASURES = (
    "CREATE TABLE erasures (id TEXT PRIMARY KEY, position INTEGER NOT NULL) STRICT, WITHOUT ROWID"
)
UNCOMPACTED = "CREATE TABLE uncompacted (mark INTEGER PRIMARY KEY) STRICT"
"""It has a row while pages may hold stale copies of text, which only `VACUUM` removes."""
MARK_UNCOMPACTED = "INSERT OR IGNORE INTO uncompacted VALUES (1)"
_FOURTH = RUNS, INDEXED, MARK_STALE, TEXTS, ERASURES, UNCOMPACTED
FIRST_INDEXED = 4

VERSIONS = {
    1: StoreVersion(_FIRST, frozenset(_FIRST)),
    # The same tables. The number keeps the first release from writing beside entries of version 2.
    2: StoreVersion((), frozenset(_FIRST)),
    3: StoreVersion((_FIRST_RUNS,), frozenset((*_FIRST, _FIRST_RUNS))),
    4: StoreVersion(("DROP TABLE runs", *_FOURTH), frozenset((*_FIRST, *_FOURTH))),
}
