"""The gradient of attention, a query at a time.

Its sums run over the slots that it sees, in order. Drafts and preemption move tokens to other
slots, and a search must find the same action wherever they lie.
The rows of a request are one span, and fill blocks of their own. Earlier tokens get no gradient.
"""

from functools import partial, reduce
from typing import Any

from replaycert.kernels.cpu.attention import ELEMENTS, QueryTile
from replaycert.kernels.cpu.code import CpuCode, Module
from replaycert.kernels.records import SLOTS
from replaycert.kernels.tables import LoadedRow
from replaycert.kernels.values import Element, IrValue, MemoryArray


def define(module: Module, weigh: Any) -> Any:
    """`pull_back(leader, instruction, head, scratch)`."""
    by_element = [module.function(partial(_of_query, each), arguments=7) for each in ELEMENTS]

    def pull_back(code: CpuCode, *arguments: IrValue) -> None:
        tile, found = QueryTile(code, *arguments), code.stack("int64", 1)
        with code.loop(0, tile.leader.span) as number, code.loop(0, tile.op.group) as member:
            row, head = LoadedRow(tile.leader.address, number), tile.head * tile.op.group + member
            tile.take_query(0, row, head)
            code.call(weigh, 1, found.address, *arguments)
            for is_bf16 in code.cases(tile.op.is_bf16, range(2)):
                code.call(by_element[is_bf16], row.address, head, found.load(), *arguments)

    return module.function(pull_back, arguments=4)


def _of_query(
    element: Element,
    code: CpuCode,
    address: IrValue,
    head: IrValue,
    entries: IrValue,
    *arguments: IrValue,
) -> None:
    tile, row = QueryTile(code, *arguments), LoadedRow(address)
    op, given = tile.op, tile.spare
    code.copy(row.locate(op.second).at(head * op.value_width), given, op.value_width)
    code.clear(given, op.value_width, tile.value_room)
    _pull_to_scores(tile, element, entries, given)
    sums = given.at(tile.value_room)
    code.clear(sums, 0, op.key_width.parts(SLOTS) * SLOTS)
    with code.loop(0, entries) as entry:
        _pull_to_query(tile, element, entry, sums)
        _pull_to_own_rows(tile, entry, given)
    code.copy(sums, row.locate(op.out).at(head * op.key_width), op.key_width)


def _pull_to_query(tile: QueryTile, element: Element, entry: IrValue, sums: MemoryArray) -> None:
    keys, seen, last = tile.keys(entry, element), tile.sees(0, entry), tile.op.key_width - 1
    with tile.code.loop(0, tile.op.key_width, SLOTS) as start:
        indices = [start + offset for offset in range(SLOTS)]
        parts = [keys.load((at > last).choose(last, at) * SLOTS, SLOTS) for at in indices]
        total = sums.load(start, SLOTS)
        for slot, key in enumerate(_transposed([seen.choose(part, 0) for part in parts])):
            total = tile.scores.load(tile.at(entry, 0) + slot).broadcast(SLOTS).fma(key, total)
        sums.store(start, total)


def _transposed(vectors: list[IrValue]) -> list[IrValue]:
    """Each round interleaves the first half of the vectors with the second."""
    half = SLOTS // 2
    low = [lane + side for lane in range(half) for side in (0, SLOTS)]
    high = [lane + half for lane in low]
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [first.shuffle(picks, second) for first, second in pairs for picks in (low, high)]
    return vectors


def _pull_to_scores(
    tile: QueryTile, element: Element, entries: IrValue, given: MemoryArray
) -> None:
    """Leaves each slot's probability in `weights`, and the gradient of its product in `scores`."""
    code, op, room = tile.code, tile.op, tile.value_room
    mean = code.variable(code.filled(0, None))
    with code.loop(0, entries) as entry:
        values, at, spare = tile.values(entry, element), tile.at(entry, 0), tile.at(entry, 1)
        with code.loop(0, SLOTS) as slot:
            dot = code.variable(code.filled(0, SLOTS))
            with code.loop(0, room, SLOTS) as index:
                value = values.load(slot * room + index, SLOTS)
                dot.value = value.fma(given.load(index, SLOTS), dot.value)
            tile.scores.store(spare + slot, dot.value.folded(IrValue.__add__))
        probability = tile.weights.load(at, SLOTS) / tile.totals.load()
        tile.weights.store(at, probability)
        terms = tile.sees(0, entry).choose(probability * tile.scores.load(spare, SLOTS), 0)
        mean.value = reduce(IrValue.__add__, (terms[lane] for lane in range(SLOTS)), mean.value)
    centre, scale, cap = mean.value, op.as_float("scale_bits"), op.as_float("cap_bits")
    with code.loop(0, entries) as entry:
        at = tile.at(entry, 0)
        slope = tile.weights.load(at, SLOTS) * (tile.scores.load(at + SLOTS, SLOTS) - centre)
        capped = tile.scores.load(at, SLOTS) / cap
        slope = (cap > 0).choose(slope * (1 - capped * capped), slope)
        tile.scores.store(at, tile.sees(0, entry).choose(slope * scale, 0))


def _pull_to_own_rows(tile: QueryTile, entry: IrValue, given: MemoryArray) -> None:
    code, op, query = tile.code, tile.op, MemoryArray(tile.queries.load(0), "fp32")
    first = tile.entries.load(entry) * SLOTS - tile.leader.slot
    keys_at = op.heads * op.group * op.key_width
    values_at = keys_at + op.heads * op.key_width
    parts = (
        (keys_at, op.key_width, query, tile.scores),
        (values_at, op.value_width, given, tile.weights),
    )
    with code.when(first > -1), code.loop(0, SLOTS) as slot:  # noqa: SIM117
        with code.when((tile.mask(0, entry) >> slot) & 1 > 0):
            found = LoadedRow(tile.leader.address, first + slot).locate(op.out)
            for start, width, numbers, factors in parts:
                sums, factor = (
                    found.at(start + tile.head * width),
                    factors.load(tile.at(entry, 0) + slot),
                )
                for index, lanes in code.spans(0, width):
                    sums.store(index, sums.load(index, lanes) + numbers.load(index, lanes) * factor)
