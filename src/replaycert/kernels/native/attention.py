"""Attention. A query's sums run over the columns that it sees, in the order that they stand.

Each lane of a vector is one query: one row in one head of a group that shares its keys. A lane
passes over the columns that it does not see, so the queries beside it change nothing.
"""

import math
from functools import reduce
from typing import NamedTuple

from replaycert.kernels.native import elementary
from replaycert.kernels.native.program import Code, Program
from replaycert.kernels.native.values import I32, Array, Element, Value

COLUMNS = 8
"""Columns that are taken at once."""


class Shape(NamedTuple):
    """What the caller hands over as one array of 64-bit integers. Strides count numbers."""

    queries: int
    query_batch: int
    query_head: int
    query_row: int
    keys: int
    key_batch: int
    key_head: int
    key_column: int
    values: int
    value_batch: int
    value_head: int
    value_column: int
    out: int
    """[batch, rows, heads, value_width]"""
    seen: int
    """int32 [blocks of queries, columns], with a bit for each lane that sees the column."""
    scratch: int
    scratch_size: int
    rows: int
    columns: int
    key_heads: int
    group: int
    key_width: int
    value_width: int
    scale_bits: int
    cap_bits: int
    """The FP32 soft cap of scores, or zero."""


def scratch_size(lanes: int, columns: int, key_width: int, value_width: int) -> int:
    """The 32-bit words that one thread needs, in whole cache lines."""
    words = (columns + COLUMNS) * (lanes + 2) + (key_width + value_width) * (lanes + COLUMNS)
    return -(-words // 16) * 16


def define(program: Program) -> None:
    for element in ("fp32", "bf16"):
        _define(program, element)


def _define(program: Program, element: Element) -> None:
    def task(code: Code, number: Value, worker: Value, shape: Value) -> None:
        block = _Block(code, element, number, worker, Array(shape, "int64"))
        block.gather_queries()
        count = block.list_columns()
        largest = block.score(count)
        total = block.weigh_values(count, largest)
        block.scatter_results(total)

    program.parallel(task, f"attention_{element}")


class _Block:
    """One task: a vector of queries, of one key head of one sequence."""

    def __init__(
        self, code: Code, element: Element, number: Value, worker: Value, shape: Array
    ) -> None:
        self.code, self.element, self.lanes = code, element, code.target.lanes
        self.given = given = {name: shape.load(index) for index, name in enumerate(Shape._fields)}
        blocks = (given["rows"] * given["group"]).parts(self.lanes)
        self.block = blocks - 1 - number % blocks  # the longest tasks first
        self.head = number // blocks % given["key_heads"]
        self.batch = number // blocks // given["key_heads"]
        room = given["columns"] + COLUMNS
        self.queries = Array(given["scratch"], "fp32").at(worker * given["scratch_size"])
        self.sums = self.queries.at(given["key_width"] * self.lanes)
        self.scores = self.sums.at(given["value_width"] * self.lanes)
        self.widened = self.scores.at(room * self.lanes)
        after = self.widened.at((given["key_width"] + given["value_width"]) * COLUMNS)
        self.columns = Array(after.address, "int32")
        self.seen_by = self.columns.at(room)

    def gather_queries(self) -> None:
        """Into [key_width][lanes]. Lanes past the last query repeat it, and see nothing."""
        code, given = self.code, self.given
        with code.loop(0, self.lanes) as lane:
            row, head = self._query(lane.at_most(self._used_lanes() - 1))
            start = self.batch * given["query_batch"] + head * given["query_head"]
            query = Array(given["queries"], self.element).at(start + row * given["query_row"])
            with code.loop(0, given["key_width"]) as index:
                self.queries.store(index * self.lanes + lane, query.load(index))

    def list_columns(self) -> Value:
        """Those that any lane sees, and then unseen repeats up to a multiple of `COLUMNS`."""
        code, given = self.code, self.given
        seen = Array(given["seen"], "int32").at(self.block * given["columns"])
        count = code.variable(code.integer(0))
        with code.loop(0, given["columns"]) as column, code.when(seen.load(column) > 0):
            self.columns.store(count.value, column.cast("trunc", I32))
            self.seen_by.store(count.value, seen.load(column))
            count.value += 1
        padded = count.value.parts(COLUMNS) * COLUMNS
        with code.loop(count.value, padded) as index:
            self.columns.store(index, self.columns.load(0))
            self.seen_by.store(index, code.filled(0, None, I32))
        return padded

    def score(self, count: Value) -> Value:
        """Fills `scores`, and returns each lane's largest."""
        code, lanes, width = self.code, self.lanes, self.given["key_width"]
        scale, cap = (
            self.given[n].cast("trunc", I32).from_bits() for n in ("scale_bits", "cap_bits")
        )
        largest = code.variable(code.filled(-math.inf, lanes))
        with code.loop(0, count, COLUMNS) as first:
            keys = self._widen("key", first)
            totals = [code.variable(code.filled(0, lanes)) for _ in keys]
            with code.loop(0, width) as index:
                queries = self.queries.load(index * lanes, lanes)
                for key, total in zip(keys, totals, strict=True):
                    total.value = queries.fma(key.load(index), total.value)
            for offset, total in enumerate(totals):
                self.scores.store((first + offset) * lanes, total.value * scale)
            with code.loop(first, first + COLUMNS) as place:
                score = code.variable(self.scores.load(place * lanes, lanes))
                with code.when(cap > 0):
                    score.value = elementary.FUNCTIONS["tanh"](score.value / cap) * cap
                is_seen = self._lanes_in(self.seen_by.load(place))
                score.value = is_seen.choose(score.value, -math.inf)
                self.scores.store(place * lanes, score.value)
                largest.value = largest.value.at_least(score.value)
        return largest.value

    def weigh_values(self, count: Value, largest: Value) -> Value:
        """Fills `sums`, and returns the sum of each lane's weights."""
        code, lanes, width = self.code, self.lanes, self.given["value_width"]
        total = code.variable(code.filled(0, lanes))
        every_lane = ((code.integer(1) << self._used_lanes()) - 1).cast("trunc", I32)
        code.clear(self.sums, 0, width * lanes)
        with code.loop(0, count, COLUMNS) as first:
            values = self._widen("value", first)
            with code.loop(first, first + COLUMNS) as place:
                weight = elementary.exp(self.scores.load(place * lanes, lanes) - largest)
                self.scores.store(place * lanes, weight)
                total.value += weight
            seen_by = [self.seen_by.load(first + place) for place in range(COLUMNS)]
            is_whole = reduce(Value.__and__, seen_by).equals(every_lane)
            with code.when(is_whole):
                self._add_values(first, values, None)
            with code.when(is_whole.equals(0)):
                self._add_values(first, values, [self._lanes_in(bits) for bits in seen_by])
        return total.value

    def _add_values(self, first: Value, values: list[Array], seen: list[Value] | None) -> None:
        """An unseen value has a weight of zero, which is not enough if it is infinite."""
        lanes = self.lanes
        weights = [self.scores.load((first + place) * lanes, lanes) for place in range(COLUMNS)]
        with self.code.loop(0, self.given["value_width"]) as index:
            running = self.sums.load(index * lanes, lanes)
            for place, (weight, value) in enumerate(zip(weights, values, strict=True)):
                added = weight.fma(value.load(index), running)
                running = added if seen is None else seen[place].choose(added, running)
            self.sums.store(index * lanes, running)

    def _lanes_in(self, bits: Value) -> Value:
        return (self.code.vector([1 << lane for lane in range(self.lanes)]) & bits) > 0

    def scatter_results(self, total: Value) -> None:
        code, given, lanes, width = self.code, self.given, self.lanes, self.given["value_width"]
        with code.loop(0, width) as index:
            # Adding zero drops the sign of a zero.
            self.sums.store(index * lanes, self.sums.load(index * lanes, lanes) / total + 0)
        with code.loop(0, self._used_lanes()) as lane:
            row, head = self._query(lane)
            place = (self.batch * given["rows"] + row) * given["key_heads"] * given["group"] + head
            result = Array(given["out"], self.element).at(place * width)
            with code.loop(0, width) as index:
                result.store(index, self.sums.load(index * lanes + lane))

    def _widen(self, kind: str, first: Value) -> list[Array]:
        """The next keys or values, in FP32."""
        code, given, width = self.code, self.given, self.given[f"{kind}_width"]
        start = self.batch * given[f"{kind}_batch"] + self.head * given[f"{kind}_head"]
        matrix = Array(given[f"{kind}s"], self.element).at(start)

        def source(place: Value | int) -> Array:
            column = self.columns.load(first + place).cast("zext", first.element)
            return matrix.at(column * given[f"{kind}_column"])

        if self.element == "fp32":
            return [source(place) for place in range(COLUMNS)]
        with code.loop(0, COLUMNS) as place:
            code.copy(source(place), self.widened.at(place * width), width)
        return [self.widened.at(width * place) for place in range(COLUMNS)]

    def _used_lanes(self) -> Value:
        queries = self.given["rows"] * self.given["group"]
        return (queries - self.block * self.lanes).at_most(self.lanes)

    def _query(self, lane: Value) -> tuple[Value, Value]:
        """A lane's row and head."""
        query, group = self.block * self.lanes + lane, self.given["group"]
        return query // group, self.head * group + query % group
