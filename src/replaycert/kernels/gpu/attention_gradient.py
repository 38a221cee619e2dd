"""The gradient of attention, with each sum in the CPU's order.

One kernel finds the gradient of each query, and notes three sums of its softmax. From those a
second finds the gradient of each row's own key and value, so no two blocks add to one number.
The rows of a request are one span, and fill blocks of their own. Earlier tokens get no gradient.
"""

from collections.abc import Callable
from typing import NamedTuple

from replaycert.kernels import elementary
from replaycert.kernels.gpu import attention
from replaycert.kernels.gpu.attention import (
    THREADS,
    TILE_BLOCKS,
    BlockQueries,
    KvHead,
    member_of_block,
)
from replaycert.kernels.gpu.code import GpuCode
from replaycert.kernels.gpu.device import Kernel, Launch
from replaycert.kernels.gpu.stage import Member
from replaycert.kernels.records import SLOTS, Instruction
from replaycert.kernels.tables import LoadedRecord, LoadedRow
from replaycert.kernels.tape import KINDS
from replaycert.kernels.values import SIZES, IrValue, MemoryArray


class _Softmax(NamedTuple):
    """Of one query."""

    largest: IrValue
    total: IrValue
    mean: IrValue
    """Of the gradients of its probabilities, each weighted by its probability."""


def note_bytes(op: Instruction, rows: int) -> int:
    """The room that a stage with this last operator needs for the first kernel's notes."""
    if op.kind != KINDS["attention_gradient"]:
        return 0
    return rows * op.heads * op.group * len(_Softmax._fields) * SIZES["fp32"]


def attention_gradient(op: Instruction, stage: int, rows: int, notes: int) -> list[Launch]:
    """For a `Stage` of at most so many rows."""
    return [
        Launch(_TO_QUERIES, (rows, op.heads * op.group), (stage, notes)),
        Launch(_TO_OWN_ROWS, (rows, op.heads), (stage, notes)),
    ]


def _note(notes: IrValue, op: LoadedRecord, place: IrValue, head: IrValue) -> MemoryArray:
    """Where the `_Softmax` lies of a query head of the member at this place."""
    return MemoryArray(notes, "fp32").at(
        (place * op.heads * op.group + head) * len(_Softmax._fields)
    )


def _pull_to_queries(code: GpuCode, stage: IrValue, notes: IrValue) -> None:
    with member_of_block(code, stage) as (own, op):
        queries = BlockQueries(code, own, op, code.integer(1), lanes=1)
        head, weights = queries.head, queries.weights
        pulled = MemoryArray(own.second, "fp32").at(code.y * head.value_width)

        def replace_weight(tile: IrValue, by: Callable[[IrValue, IrValue], IrValue]) -> None:
            """Of this thread's slot, given its probability and the gradient of that."""
            with code.when(queries.sees(0, tile)):
                probability = weights.load(code.thread) / queries.totals.load(0)
                gradient = _dot(head, queries.block(tile), queries.slot, pulled)
                weights.store(code.thread, by(probability, gradient))
            code.barrier()

        with queries.totalling(queries.totals) as total, queries.each_tile():
            queries.add_weights(total)
        with queries.totalling(queries.totals.at(1)) as mean, queries.each_tile() as tile:
            replace_weight(tile, IrValue.__mul__)
            queries.add_weights(mean)
        softmax = _Softmax(queries.largest.load(0), queries.totals.load(0), queries.totals.load(1))
        with code.when(code.thread.equals(0)):
            for index, number in enumerate(softmax):
                _note(notes, op, code.x, code.y).store(index, number)
        with code.loop(0, head.key_width, THREADS) as start:
            column, found = start + code.thread, code.variable(code.filled(0, None))
            with queries.each_tile() as tile:
                score = queries.scores(tile).load()
                replace_weight(tile, lambda *both: _slope(head, score, softmax, *both))
                with code.when(column < head.key_width):
                    found.value = _add_keys(queries, column, found.value)
            with code.when(column < head.key_width):
                MemoryArray(own.out, "fp32").store(code.y * head.key_width + column, found.value)


def _add_keys(queries: BlockQueries, column: IrValue, start: IrValue) -> IrValue:
    """One column of a tile's keys, each times the slope that stands in its weight's place."""
    code = queries.code
    total = code.variable(start)
    for element in queries.head.elements():
        with code.loop(0, TILE_BLOCKS) as entry:
            keys = queries.head.keys(queries.blocks.load(entry), element)
            numbers = keys.load(column * SLOTS, SLOTS)
            slopes, seen = queries.weights.load(entry * SLOTS, SLOTS), queries.seen.load(entry * 2)
            for slot in range(SLOTS):
                added = slopes[slot].fma(numbers[slot], total.value)
                total.value = ((seen >> slot) & 1 > 0).choose(added, total.value)
    return total.value


def _dot(head: KvHead, block: IrValue, slot: IrValue, pulled: MemoryArray) -> IrValue:
    """Of a slot's value with the gradient of a query's result, in `SLOTS` strands."""
    code, last = head.code, head.value_width - 1
    strands = [code.variable(code.filled(0, None)) for _ in range(SLOTS)]
    for element in head.elements():
        with code.loop(0, head.value_room, SLOTS) as start:
            values = head.values(block, element).load(slot * head.value_room + start, SLOTS)
            for lane, strand in enumerate(strands):
                factor = (start + lane > last).choose(
                    code.filled(0, None), pulled.load((start + lane).at_most(last))
                )
                strand.value = values[lane].fma(factor, strand.value)
    sums = [strand.value for strand in strands]
    while len(sums) > 1:
        half = len(sums) // 2
        sums = [first + second for first, second in zip(sums[:half], sums[half:], strict=True)]
    return sums[0]


def _slope(
    head: KvHead, score: IrValue, softmax: _Softmax, probability: IrValue, gradient: IrValue
) -> IrValue:
    """The gradient of the product of a query and a key."""
    slope, capped = probability * (gradient - softmax.mean), score / head.cap
    return (head.cap > 0).choose(slope * (1 - capped * capped), slope) * head.scale


def _pull_to_own_rows(code: GpuCode, stage: IrValue, notes: IrValue) -> None:
    """A thread weighs the row's slot for one query of the span, and then sums one column."""
    with member_of_block(code, stage) as (own, op):
        head, group, first = KvHead(code, op, code.y), op.group, own.leader
        leader = LoadedRecord(Member, own.address, first - code.x)
        row = LoadedRow(own.row)
        entry, slot = row.slot // SLOTS, row.slot % SLOTS
        block = MemoryArray(row.blocks, "int64").load(entry)
        slopes, probabilities = (code.shared("fp32", 4 * THREADS * n) for n in range(2))
        queries, pulls = (code.shared("int64", 8 * THREADS * n) for n in range(1, 3))
        keys_at = op.heads * group * head.key_width
        parts = (
            (keys_at, head.key_width, queries, slopes),
            (keys_at + op.heads * head.key_width, head.value_width, pulls, probabilities),
        )
        count = LoadedRow(leader.row).span * group
        with code.loop(0, count, THREADS) as start:
            number = (start + code.thread).at_most(count - 1)
            asker = LoadedRecord(Member, leader.address, number // group)
            asking = code.y * group + number % group
            for addresses in (queries, pulls):
                addresses.store(code.thread, code.integer(0))
            with code.when((attention.masks_of(asker, op).whole(entry) >> slot) & 1 > 0):
                query = MemoryArray(asker.first, "fp32").at(asking * head.key_width)
                pulled = MemoryArray(asker.second, "fp32").at(asking * head.value_width)
                note = _note(notes, op, first + number // group, asking)
                softmax = _Softmax(*map(note.load, range(len(_Softmax._fields))))
                score = head.score(head.products(block, slot, query, 1)[0])
                probability = elementary.exp(score - softmax.largest) / softmax.total
                gradient = _dot(head, block, slot, pulled)
                slopes.store(code.thread, _slope(head, score, softmax, probability, gradient))
                probabilities.store(code.thread, probability)
                queries.store(code.thread, query.address)
                pulls.store(code.thread, pulled.address)
            code.barrier()
            for at, width, addresses, factors in parts:
                out = MemoryArray(own.out, "fp32").at(at + code.y * width)
                _add_rows(code, addresses, factors, (count - start).at_most(THREADS), out, width)
            code.barrier()


def _add_rows(
    code: GpuCode,
    addresses: MemoryArray,
    factors: MemoryArray,
    count: IrValue,
    out: MemoryArray,
    width: IrValue,
) -> None:
    """Each of so many rows times its factor, but for those whose address is 0."""
    for column, _ in code.spans(0, width):
        total = code.variable(out.load(column))
        with code.loop(0, count) as place:
            numbers = MemoryArray(addresses.load(place), "fp32")
            with code.when(numbers.address > 0):
                total.value += numbers.load(column) * factors.load(place)
        out.store(column, total.value)


_TO_QUERIES = Kernel("gradient_of_queries", _pull_to_queries, THREADS, attention.SHARED_BYTES)
_TO_OWN_ROWS = Kernel("gradient_of_keys_and_values", _pull_to_own_rows, THREADS, 24 * THREADS)
KERNELS = _TO_QUERIES, _TO_OWN_ROWS
