"""The operators that take a row at a time. Each is `kernel(row, instruction)`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from replaycert.kernels import elementary
from replaycert.kernels.cpu.code import CpuCode, Module
from replaycert.kernels.program import PADDING, Kind
from replaycert.kernels.records import SLOTS, Action, Edit
from replaycert.kernels.tables import Fields, Row, instruction_at
from replaycert.kernels.tape import KINDS
from replaycert.kernels.values import F32, F64, I16, I64, Array, Element, Value, round_to_bf16

STRANDS = 16
"""A row is summed in this many interleaved strands on every CPU, and they are then folded."""

Term = Callable[[Value, int | None], Value]
"""Gives the terms of a sum from an index on, in so many lanes."""
Kernel = Callable[[CpuCode, Row, Fields], None]


def define(module: Module) -> Any:
    """`run(row, instruction)`. It also exports `logsumexp`, `exponentials` and `gumbel`."""
    kernels: dict[Kind, Kernel] = {
        "token": lambda code, row, op: row.locate(op.out).store(0, row.token.cast("sitofp", F32)),
        "position": lambda code, row, op: row.locate(op.out).store(
            0, row.position.cast("sitofp", F32)
        ),
        "embed": _embed,
        "row_of": _row_of,
        "zero": lambda code, row, op: code.clear(row.locate(op.out), 0, op.size),
        "gather": _gather,
        "scatter": _scatter,
        "function": _function,
        **{kind: partial(_binary, join) for kind, join in elementary.BINARY.items()},
        "sum": _sum,
        "site": _site,
        "site_gradient": _site_gradient,
        "store": _store,
    }

    def compiled(kernel: Kernel) -> Any:
        return module.function(lambda code, row, op: kernel(code, Row(row), instruction_at(op)))

    functions = {KINDS[kind]: compiled(kernel) for kind, kernel in kernels.items()}

    def run(code: CpuCode, row: Value, address: Value) -> None:
        op = instruction_at(address)
        for kind in code.cases(op.kind, functions):
            code.call(functions[kind], row, address)
        with code.when((op.rounds > 0) & op.kind.equals(KINDS["site"]).equals(0)):
            out = Row(row).locate(op.out)
            with code.loop(0, op.size, code.target.lanes) as index:
                out.store(index, round_to_bf16(out.load(index, code.target.lanes)))

    module.function(_logsumexp, "logsumexp")
    module.function(_exp, "exponentials")
    module.function(_gumbel, "gumbel")
    return module.function(run)


def _embed(code: CpuCode, row: Row, op: Fields) -> None:
    """One output's weights, from the panels that a tied head multiplies by."""
    out, lanes = row.locate(op.out), code.target.lanes
    output = _whole(row.locate(op.first).load(), op.outputs)
    start = output // (2 * lanes) * op.inputs.parts(PADDING) * PADDING * (2 * lanes)
    place = output % (2 * lanes)
    element: Element
    for element in ("fp32", "bf16"):
        within = place % lanes * 2 + place // lanes if element == "bf16" else place
        weights = Array(op.panels, element).at(start + within)
        with code.when(op.is_bf16.equals(int(element == "bf16"))), code.loop(0, op.size) as index:
            out.store(index, weights.load(index * (2 * lanes)))


def _row_of(code: CpuCode, row: Row, op: Fields) -> None:
    start = _whole(row.locate(op.first).load(), op.which) * op.size
    code.copy(row.locate(op.second).at(start), row.locate(op.out), op.size)


def _whole(number: Value, limit: Value) -> Value:
    """The caller keeps an index in range. This only keeps a fault from reading other memory."""
    return number.cast("fptosi", I64).at_least(0).at_most(limit - 1)


def _gather(code: CpuCode, row: Row, op: Fields) -> None:
    numbers, out, runs = row.locate(op.first), row.locate(op.out), row.locate(op.second)
    with code.loop(0, op.which) as number:
        source, target, length, step = _run(runs, number)
        with code.when(step > 0):
            code.copy(numbers.at(source), out.at(target), length)
        with code.when(step < 1):
            repeated = numbers.load(source)
            for index, lanes in code.spans(0, length):
                out.store(target + index, repeated.broadcast(lanes) if lanes else repeated)


def _scatter(code: CpuCode, row: Row, op: Fields) -> None:
    """The transpose of `gather`. It adds to what is there."""
    numbers, out, runs = row.locate(op.first), row.locate(op.out), row.locate(op.second)
    with code.loop(0, op.which) as number:
        source, target, length, step = _run(runs, number)
        with code.when(step > 0):
            for index, lanes in code.spans(0, length):
                added = out.load(source + index, lanes) + numbers.load(target + index, lanes)
                out.store(source + index, added)
        with code.when(step < 1):
            out.store(source, out.load(source) + row_sum(code, length, numbers.at(target).load))


def _run(runs: Array, number: Value) -> list[Value]:
    return [Array(runs.address, "int32").whole(number * 4 + field) for field in range(4)]


def _function(code: CpuCode, row: Row, op: Fields) -> None:
    """Every value has room for whole vectors, so nothing is left over."""
    numbers, out, lanes = row.locate(op.first), row.locate(op.out), code.target.lanes
    functions = list(elementary.FUNCTIONS.values())
    for number in code.cases(op.which, range(len(functions))):
        with code.loop(0, op.size, lanes) as index:
            out.store(index, functions[number](numbers.load(index, lanes)))


def _binary(join: Callable[[Value, Value], Value], code: CpuCode, row: Row, op: Fields) -> None:
    first, second, out = row.locate(op.first), row.locate(op.second), row.locate(op.out)
    lanes = code.target.lanes
    with code.loop(0, op.size, lanes) as index:
        out.store(index, join(first.load(index, lanes), second.load(index, lanes)))


def _sum(code: CpuCode, row: Row, op: Fields) -> None:
    numbers, out, width = row.locate(op.first), row.locate(op.out), op.which
    with code.loop(0, op.size) as index:
        out.store(index, row_sum(code, width, numbers.at(index * width).load))


def _site(code: CpuCode, row: Row, op: Fields) -> None:
    hidden, size = _in_place(code, row, op), op.size

    def rounded(numbers: Value) -> Value:
        return (op.rounds > 0).choose(round_to_bf16(numbers), numbers)

    with code.loop(0, row.edit_count) as number:
        edit = Fields(Edit, row.edits, number)
        place = Array(edit.places, "int32").whole(row.number)
        with code.when(edit.site.equals(op.which) & (place > -1)):
            given, fired = Array(edit.numbers, "fp32").at(place * size), Array(edit.fired, "int32")
            fired.store(place, fired.load(place) + 1)
            for action in code.cases(edit.action, Action):
                if action == Action.CAPTURE:
                    code.copy(hidden, given, size)
                elif action != Action.KEEP:
                    scale = code.filled(1, None)
                    if action == Action.ADD_RELATIVE:
                        with code.when(edit.before > 0):
                            code.copy(hidden, Array(edit.before, "fp32").at(place * size), size)
                        scale = _dot(code, hidden, hidden, size).sqrt()
                    for index, lanes in code.spans(0, size):
                        new = rounded(given.load(index, lanes) * scale)
                        if action != Action.REPLACE:
                            new = rounded(hidden.load(index, lanes) + new)
                        hidden.store(index, new)


def _site_gradient(code: CpuCode, row: Row, op: Fields) -> None:
    gradient, size = _in_place(code, row, op), op.size
    with code.loop(0, row.edit_count) as number:
        edit = Fields(Edit, row.edits, row.edit_count - 1 - number)
        place = Array(edit.places, "int32").whole(row.number)
        with code.when(edit.site.equals(op.which) & (place > -1) & (edit.gradient > 0)):
            written, before, found = (
                Array(start, "fp32").at(place * size)
                for start in (edit.numbers, edit.before, edit.gradient)
            )
            code.copy(gradient, found, size)
            with code.when(edit.action.equals(Action.REPLACE)):
                code.clear(gradient, 0, size)
            with code.when(edit.action.equals(Action.ADD_RELATIVE)):
                norm = _dot(code, before, before, size).sqrt()
                along = _dot(code, found, written, size) / norm.at_least(1e-30)
                for index, lanes in code.spans(0, size):
                    given = found.load(index, lanes)
                    found.store(index, given * norm)
                    gradient.store(index, given + before.load(index, lanes) * along)


def _in_place(code: CpuCode, row: Row, op: Fields) -> Array:
    with code.when(op.first.equals(op.out).equals(0)):
        code.copy(row.locate(op.first), row.locate(op.out), op.size)
    return row.locate(op.out)


def _store(code: CpuCode, row: Row, op: Fields) -> None:
    """The row's keys and values, into its slot."""
    keys, values, width = row.locate(op.first), row.locate(op.second), op.value_width
    block, slot = Array(row.blocks, "int64").load(row.slot // SLOTS), row.slot % SLOTS
    room = width.parts(SLOTS) * SLOTS
    element: Element
    for element in ("fp32", "bf16"):
        with code.when(op.is_bf16.equals(int(element == "bf16"))):
            # They are rounded already, so a BF16 key is the upper half of its bits.
            column = Array(block, "int16" if element == "bf16" else element).at(op.keys_at + slot)
            with code.loop(0, op.heads * op.key_width) as index:
                key = keys.load(index)
                half = (key.bits() >> 16).cast("trunc", I16)
                column.store(index * SLOTS, half if element == "bf16" else key)
            with code.loop(0, op.heads) as head:
                kept = Array(block, element).at(op.values_at + (head * SLOTS + slot) * room)
                code.copy(values.at(head * width), kept, width)
                code.clear(kept, width, room)


def _logsumexp(
    code: CpuCode, x: Value, rows: Value, stride: Value, width: Value, out: Value
) -> None:
    with code.standard_rounding(), code.loop(0, rows) as row:
        numbers = Array(x, "fp32").at(row * stride)
        largest = _row_max(code, numbers, width)
        total = _wide_sum(code, width, lambda *at: elementary.exp(numbers.load(*at) - largest))
        result = largest.cast("fpext", F64) + elementary.log(total)
        Array(out, "fp32").store(row, result.cast("fptrunc", F32))


def _exp(code: CpuCode, x: Value, size: Value, out: Value) -> None:
    with code.standard_rounding():
        for index, lanes in code.spans(0, size):
            Array(out, "fp32").store(index, elementary.exp(Array(x, "fp32").load(index, lanes)))


def _gumbel(code: CpuCode, bits: Value, size: Value, out: Value) -> None:
    with code.standard_rounding():
        for index, lanes in code.spans(0, size):
            drawn = Array(bits, "int32").load(index, lanes)
            Array(out, "fp32").store(index, elementary.gumbel(drawn))


def _dot(code: CpuCode, first: Array, second: Array, size: Value) -> Value:
    return row_sum(code, size, lambda *at: first.load(*at) * second.load(*at))


def row_sum(code: CpuCode, width: Value, term: Term) -> Value:
    return _wide_sum(code, width, term).cast("fptrunc", F32)


def _wide_sum(code: CpuCode, width: Value, term: Term) -> Value:
    """Each term is FP32, and their sum is FP64."""
    strands = code.variable(code.filled(0, STRANDS, F64))
    whole = width - width % STRANDS
    with code.loop(0, whole, STRANDS) as index:
        strands.value += term(index, STRANDS).cast("fpext", F64)
    total = code.variable(strands.value.folded(Value.__add__))
    with code.loop(whole, width) as index:
        total.value += term(index, None).cast("fpext", F64)
    return total.value


def _row_max(code: CpuCode, row: Array, width: Value) -> Value:
    strands = code.variable(code.filled(-math.inf, STRANDS))
    whole = width - width % STRANDS
    with code.loop(0, whole, STRANDS) as index:
        strands.value = strands.value.at_least(row.load(index, STRANDS))
    largest = code.variable(strands.value.folded(Value.at_least))
    with code.loop(whole, width) as index:
        largest.value = largest.value.at_least(row.load(index))
    return largest.value
