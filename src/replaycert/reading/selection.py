"""The rows of an index that pass the filters: which they are, and what they add up to."""

import json
import sqlite3
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import astuple, replace

from replaycert.audit import schema
from replaycert.audit.run_index import HAS_WITNESS, RunRow, RunStatus, typed
from replaycert.reading.filters import STATUSES, Filters, is_prefix
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Finite, Time

T = TypeVar("T")

SqlSelect = Callable[..., list[Any]]
"""Takes a query of the table `runs`, and its values."""

STEERED = "count(*) FILTER (WHERE energy > 0)"
MOST_UNMEASURED = 50


class Totals(Record, frozen=True, kw_only=True):
    runs: int
    statuses: dict[str, int]
    steered: int
    """Runs that are certified or committed with an action that is not zero."""
    energy: float
    """Of all of those together."""
    most_energy: float
    first: int | None
    last: int | None
    """When the first and the last run started, in milliseconds since 1970."""


class RunTally(NamedTuple):
    """Of the runs of one status in one bucket of time."""

    bucket: int
    status: RunStatus
    runs: int
    steered: int


class RunGroup(NamedTuple):
    """The runs under one policy, or on one model."""

    newest: RunRow
    runs: int
    steered: int


class _Sums(NamedTuple):
    runs: int
    steered: int
    energy: Finite
    most_energy: Finite
    first: Time | None
    last: Time | None


class Selection:
    def __init__(self, select: SqlSelect, filters: Filters, among: list[int] | None = None) -> None:
        """`among` are the positions of the runs whose text passes, unless all the rows' does."""
        self._among = among
        self._select = select
        self._filters = filters
        self._where, self._values = _conditions(filters, among)

    def totals(self) -> Totals:
        # A count for each status takes one pass, where GROUP BY would sort every row.
        counts = [f"count(*) FILTER (WHERE status = '{status}')" for status in STATUSES]
        sizes = "total(energy), coalesce(max(energy), 0)"
        columns = f"{', '.join(counts)}, count(*), {STEERED}, {sizes}, min(time), max(time)"
        [row] = self._query(list[list[Any]], columns, "")
        sums = typed(row[len(STATUSES) :], _Sums)
        return Totals(
            runs=sums.runs,
            statuses={status: runs for status, runs in zip(STATUSES, row, strict=False) if runs},
            steered=sums.steered,
            energy=sums.energy,
            most_energy=sums.most_energy,
            first=sums.first,
            last=sums.last,
        )

    def newest(self, limit: int | None, before: int | None = None) -> list[RunRow]:
        """Newest first. `before` is a position in the log."""
        earlier = "" if before is None else f"AND position < {before:d}"
        rest = f"{earlier} ORDER BY position DESC LIMIT {limit or -1:d}"
        return self._query(list[RunRow], "*", rest)

    def hardest(self, limit: int | None) -> list[RunRow]:
        """The steered runs, from the most energy down."""
        rest = f"AND energy > 0 ORDER BY energy DESC, position LIMIT {limit or -1:d}"
        return self._query(list[RunRow], "*", rest)

    def unmeasured(self) -> list[RunRow]:
        """Runs whose witness could not be read. They may have been steered, however hard."""
        steered_or_not = Selection(self._select, replace(self._filters, steered=False), self._among)
        statuses = ", ".join(f"'{status}'" for status in HAS_WITNESS)
        rest = f"AND energy IS NULL AND status IN ({statuses}) ORDER BY position"
        return steered_or_not._query(list[RunRow], "*", f"{rest} LIMIT {MOST_UNMEASURED}")

    def ids(self) -> list[str]:
        return [run_id for (run_id,) in self._query(list[tuple[str]], "id", "")]

    def tallies(self, width: int, origin: int) -> list[RunTally]:
        """By buckets of `width` milliseconds, counted from `origin`."""
        columns = f"(time - {origin:d}) / {width:d}, status, count(*), {STEERED}"
        return self._query(list[RunTally], columns, "GROUP BY 1, 2")

    def by_policy(self) -> list[RunGroup]:
        return self._groups("policy_digest")

    def by_model(self) -> list[RunGroup]:
        return self._groups("model, weights")

    def by_study(self) -> dict[str, int]:
        rest = "AND study NOT NULL GROUP BY study"
        return dict(self._query(list[tuple[str, int]], "study, count(*)", rest))

    def _groups(self, key: str) -> list[RunGroup]:
        """Largest first. SQLite takes the bare columns from the row that gives the `max`."""
        columns = f"count(*), {STEERED}, max(position), *"
        rows = self._query(list[list[Any]], columns, f"GROUP BY {key} ORDER BY 1 DESC, 3")
        return [RunGroup(typed(row, RunRow), runs, steered) for runs, steered, _, *row in rows]

    def _query(self, kind: type[T], columns: str, rest: str) -> T:
        query = f"SELECT {columns} FROM runs WHERE {self._where} {rest}"
        return typed(self._select(query, *self._values), kind)


def index_in_memory(database: sqlite3.Connection, rows: Iterable[RunRow]) -> SqlSelect:
    """The table that a store has, for a log that lacks it."""
    database.execute(schema.RUNS)
    database.executemany(schema.PUT_RUN, map(astuple, rows))
    return lambda query, *values: database.execute(query, values).fetchall()


def _conditions(filters: Filters, among: list[int] | None) -> tuple[str, list[object]]:
    conditions: dict[str, tuple[object, ...]] = {"1": ()}
    if filters.period.since is not None:
        conditions["time >= ?"] = (filters.period.since,)
    if filters.period.until is not None:
        conditions["time < ?"] = (filters.period.until,)
    if filters.statuses:
        conditions[f"status IN ({', '.join('?' * len(filters.statuses))})"] = filters.statuses
    if among is not None:
        conditions["position IN (SELECT value FROM json_each(?))"] = (json.dumps(among),)
    if filters.policy is not None and is_prefix(filters.policy):
        named = filters.policy, f"{filters.policy.lower()}*"
        conditions["(policy = ? OR policy_digest GLOB ?)"] = named
    elif filters.policy is not None:
        conditions["policy = ?"] = (filters.policy,)
    if filters.token is not None:
        conditions["token = ?"] = (filters.token,)
    if filters.token_id is not None:
        conditions["token_id = ?"] = (filters.token_id,)
    if filters.study is not None:
        conditions["study GLOB ?"] = (f"{filters.study}*",)
    if filters.steered:
        conditions["energy > 0"] = ()
    return " AND ".join(conditions), [value for each in conditions.values() for value in each]
