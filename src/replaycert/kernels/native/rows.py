"""Kernels that take each number, or each row, by itself."""

import math
from collections.abc import Callable

from replaycert.kernels.native import elementary
from replaycert.kernels.native.program import Code, Program
from replaycert.kernels.native.values import F32, F64, I32, Array, Element, Value, round_to_bf16

SPAN = 4096
"""Numbers in one task of an elementwise kernel."""
STRANDS = 16
"""A row is summed in this many interleaved strands on every CPU, and they are then folded."""

Term = Callable[[Value, int | None], Value]
"""Gives the terms of a sum from an index on, in so many lanes."""


def define(program: Program) -> None:
    element: Element
    for element in ("fp32", "bf16"):
        for name, function in elementary.FUNCTIONS.items():
            _define_elementwise(program, name, function, element)
        _define_rms_norm(program, element)
        _define_rms_norm_gradient(program, element)
    program.parallel(_power, "power")
    program.parallel(_sum, "sum")
    program.parallel(_logsumexp, "logsumexp")


def _define_elementwise(
    program: Program, name: str, function: Callable[[Value], Value], element: Element
) -> None:
    def task(code: Code, number: Value, _: Value, x: Value, out: Value, size: Value) -> None:
        start = number * SPAN
        for index, lanes in code.spans(start, (start + SPAN).at_most(size)):
            Array(out, element).store(index, function(Array(x, element).load(index, lanes)))

    program.parallel(task, f"{name}_{element}")


def _power(
    code: Code, number: Value, _: Value, base: Value, exponent: Value, out: Value, size: Value
) -> None:
    start = number * SPAN
    with code.loop(start, (start + SPAN).at_most(size)) as index:
        operands = Array(base, "fp32").load(index), Array(exponent, "fp32").load(index)
        Array(out, "fp32").store(index, elementary.power(*operands))


def _sum(code: Code, row: Value, _: Value, x: Value, out: Value, width: Value) -> None:
    total = _row_sum(code, width, Array(x, "fp32").at(row * width).load)
    Array(out, "fp32").store(row, total.cast("fptrunc", F32))


def _define_rms_norm(program: Program, element: Element) -> None:
    def task(
        code: Code,
        row: Value,
        _: Value,
        x: Value,
        weight: Value,
        out: Value,
        width: Value,
        epsilon_bits: Value,
        offset_bits: Value,
        rounds_first: Value,
    ) -> None:
        """`x / rms * (offset + weight)`. Some families round `x / rms` before they scale it."""
        numbers, result = (Array(each, element).at(row * width) for each in (x, out))
        epsilon, offset = (b.cast("trunc", I32).from_bits() for b in (epsilon_bits, offset_bits))
        factor = _inverse_rms(code, numbers, width, epsilon)
        for index, lanes in code.spans(0, width):
            unit = numbers.load(index, lanes) * factor
            if element == "bf16":
                unit = (rounds_first > 0).choose(round_to_bf16(unit), unit)
            result.store(index, unit * (Array(weight, element).load(index, lanes) + offset))

    program.parallel(task, f"rms_norm_{element}")


def _define_rms_norm_gradient(program: Program, element: Element) -> None:
    def task(
        code: Code,
        row: Value,
        _: Value,
        x: Value,
        weight: Value,
        out: Value,
        width: Value,
        epsilon_bits: Value,
        offset_bits: Value,
        gradient: Value,
    ) -> None:
        numbers, given, result = (Array(a, element).at(row * width) for a in (x, gradient, out))
        epsilon, offset = (b.cast("trunc", I32).from_bits() for b in (epsilon_bits, offset_bits))
        factor = _inverse_rms(code, numbers, width, epsilon)

        def of_unit(index: Value, lanes: int | None) -> Value:
            return given.load(index, lanes) * (Array(weight, element).load(index, lanes) + offset)

        along = _mean(code, width, lambda *place: of_unit(*place) * numbers.load(*place))
        for index, lanes in code.spans(0, width):
            radial = numbers.load(index, lanes) * (along * factor * factor)
            result.store(index, (of_unit(index, lanes) - radial) * factor)

    program.parallel(task, f"rms_norm_gradient_{element}")


def _inverse_rms(code: Code, row: Array, width: Value, epsilon: Value) -> Value:
    mean_square = _mean(code, width, lambda *place: row.load(*place) * row.load(*place))
    return 1 / (mean_square + epsilon).sqrt()


def _mean(code: Code, width: Value, term: Term) -> Value:
    return _row_sum(code, width, term).cast("fptrunc", F32) / width.cast("sitofp", F32)


def _logsumexp(code: Code, row: Value, _: Value, x: Value, out: Value, width: Value) -> None:
    numbers = Array(x, "fp32").at(row * width)
    largest = _row_max(code, numbers, width)
    total = _row_sum(code, width, lambda *place: elementary.exp(numbers.load(*place) - largest))
    result = largest.cast("fpext", F64) + elementary.log(total)
    Array(out, "fp32").store(row, result.cast("fptrunc", F32))


def _row_sum(code: Code, width: Value, term: Term) -> Value:
    """Each term is FP32, and their sum is FP64."""
    strands = code.variable(code.filled(0, STRANDS, F64))
    whole = width - width % STRANDS
    with code.loop(0, whole, STRANDS) as index:
        strands.value += term(index, STRANDS).cast("fpext", F64)
    total = code.variable(strands.value.folded(Value.__add__))
    with code.loop(whole, width) as index:
        total.value += term(index, None).cast("fpext", F64)
    return total.value


def _row_max(code: Code, row: Array, width: Value) -> Value:
    strands = code.variable(code.filled(-math.inf, STRANDS))
    whole = width - width % STRANDS
    with code.loop(0, whole, STRANDS) as index:
        strands.value = strands.value.at_least(row.load(index, STRANDS))
    largest = code.variable(strands.value.folded(Value.at_least))
    with code.loop(whole, width) as index:
        largest.value = largest.value.at_least(row.load(index))
    return largest.value
