"""The gradient of attention. It only points a finder's way, so no certificate rests on its bits."""

import math

from replaycert.kernels.native import elementary
from replaycert.kernels.native.attention import Shape
from replaycert.kernels.native.program import Code, Program
from replaycert.kernels.native.values import I32, I64, Array, Element, Value


def scratch_size(columns: int) -> int:
    """The 32-bit words that one thread needs, in whole cache lines."""
    return -(-columns // 4) * 16


def define(program: Program) -> None:
    for element in ("fp32", "bf16"):
        _define(program, element)


def _define(program: Program, element: Element) -> None:
    def task(
        code: Code,
        number: Value,
        worker: Value,
        shape: Value,
        of_queries: Value,
        of_keys: Value,
        of_values: Value,
    ) -> None:
        """One key head of one sequence. The shape's `out` is the gradient of the result.

        The three gradients are FP32 [batch, heads, tokens, width], and start as zeros.
        """
        head = _Head(code, element, number, worker, Array(shape, "int64"))
        gradients = (Array(each, "fp32") for each in (of_queries, of_keys, of_values))
        head.pull_back(*gradients)

    program.parallel(task, f"attention_gradient_{element}")


class _Head:
    def __init__(
        self, code: Code, element: Element, number: Value, worker: Value, shape: Array
    ) -> None:
        self.code, self.element, self.number = code, element, number
        self.given = given = {name: shape.load(index) for index, name in enumerate(Shape._fields)}
        self.batch, self.head = number // given["key_heads"], number % given["key_heads"]
        self.scale = given["scale_bits"].cast("trunc", I32).from_bits()
        self.cap = given["cap_bits"].cast("trunc", I32).from_bits()
        # For each column that the query sees:
        self.weights = Array(given["scratch"], "fp32").at(worker * given["scratch_size"])
        self.of_weights = self.weights.at(given["columns"])
        self.slopes = self.of_weights.at(given["columns"])
        self.columns = Array(self.slopes.at(given["columns"]).address, "int32")

    def pull_back(self, of_queries: Array, of_keys: Array, of_values: Array) -> None:
        code, given = self.code, self.given
        rows, group, heads = given["rows"], given["group"], given["key_heads"] * given["group"]
        key_width, value_width = given["key_width"], given["value_width"]
        with code.loop(0, rows * group) as index:
            row, head = index // group, self.head * group + index % group
            start = self.batch * given["query_batch"] + head * given["query_head"]
            query = Array(given["queries"], self.element).at(start + row * given["query_row"])
            place = (self.batch * rows + row) * heads + head
            of_result = Array(given["out"], self.element).at(place * value_width)
            of_query = of_queries.at(((self.batch * heads + head) * rows + row) * key_width)
            count, largest = self._score(index, query, of_result)
            total, mean = self._weigh(count, largest)
            with code.loop(0, count) as seen:
                column = self.columns.load(seen).cast("zext", I64)
                weight = self.weights.load(seen) / total
                of_score = weight * (self.of_weights.load(seen) - mean) * self.slopes.load(seen)
                own = self.number * given["columns"] + column
                self._add(of_query, self._column("key", column), of_score, key_width)
                self._add(of_keys.at(own * key_width), query, of_score, key_width)
                self._add(of_values.at(own * value_width), of_result, weight, value_width)

    def _score(self, index: Value, query: Array, of_result: Array) -> tuple[Value, Value]:
        """Lists the columns that a query sees. Returns their number, and the largest score."""
        code, given, lanes = self.code, self.given, self.code.target.lanes
        seen = Array(given["seen"], "int32").at(index // lanes * given["columns"])
        bit = (code.integer(1) << index % lanes).cast("trunc", I32)
        count, largest = code.variable(code.integer(0)), code.variable(code.filled(-math.inf, None))
        with code.loop(0, given["columns"]) as column, code.when((seen.load(column) & bit) > 0):
            product = self._dot(query, self._column("key", column), given["key_width"])
            score, slope = code.variable(product * self.scale), code.variable(self.scale)
            with code.when(self.cap > 0):
                squashed = elementary.FUNCTIONS["tanh"](score.value / self.cap)
                score.value, slope.value = (
                    squashed * self.cap,
                    (1 - squashed * squashed) * self.scale,
                )
            of_weight = self._dot(of_result, self._column("value", column), given["value_width"])
            self.columns.store(count.value, column.cast("trunc", I32))
            self.weights.store(count.value, score.value)
            self.slopes.store(count.value, slope.value)
            self.of_weights.store(count.value, of_weight)
            count.value, largest.value = count.value + 1, largest.value.at_least(score.value)
        return count.value, largest.value

    def _weigh(self, count: Value, largest: Value) -> tuple[Value, Value]:
        """Turns scores into weights. Returns their sum, and the mean of their gradients."""
        code = self.code
        for index, lanes in code.spans(0, count):
            self.weights.store(index, elementary.exp(self.weights.load(index, lanes) - largest))
        total = code.variable(code.filled(0, None))
        with code.loop(0, count) as index:
            total.value += self.weights.load(index)
        return total.value, self._dot(self.weights, self.of_weights, count) / total.value

    def _column(self, kind: str, column: Value) -> Array:
        given = self.given
        start = self.batch * given[f"{kind}_batch"] + self.head * given[f"{kind}_head"]
        return Array(given[f"{kind}s"], self.element).at(start + column * given[f"{kind}_column"])

    def _dot(self, first: Array, second: Array, size: Value) -> Value:
        code, width = self.code, self.code.target.lanes
        sums = {lanes: code.variable(code.filled(0, lanes)) for lanes in (width, None)}
        for index, lanes in code.spans(0, size):
            sums[lanes].value += first.load(index, lanes) * second.load(index, lanes)
        return sums[width].value.folded(Value.__add__) + sums[None].value

    def _add(self, totals: Array, vector: Array, factor: Value, size: Value) -> None:
        for index, lanes in self.code.spans(0, size):
            totals.store(index, totals.load(index, lanes) + vector.load(index, lanes) * factor)
