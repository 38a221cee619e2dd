"""Attention over blocks of the KV cache, with each sum in the CPU's order.

A block of threads takes one query head, of one row or of a span's rows, and walks the cache a tile
of slots at a time. A thread scores one slot for each query, and then sums one column of values.
The largest score must be known before any weight. Scores that do not fit in shared memory are
therefore computed again, and attention needs no other memory.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, reduce
from itertools import accumulate

from replaycert.errors import BadInput
from replaycert.kernels import elementary
from replaycert.kernels.code import Variable
from replaycert.kernels.gpu.code import GpuCode
from replaycert.kernels.gpu.device import USE_STOCK, Kernel, Launch
from replaycert.kernels.gpu.stage import Member, StageRows
from replaycert.kernels.records import SLOTS, Instruction
from replaycert.kernels.tables import LoadedRecord, LoadedRow, instruction_at
from replaycert.kernels.values import (
    F32,
    I64,
    Element,
    IrOperand,
    IrValue,
    MemoryArray,
    round_to_bf16,
)

THREADS = 128
"""And so many slots make a tile."""
TILE_BLOCKS = THREADS // SLOTS
MOST_LANES = 12
"""A block takes so many queries at once, in a pass of more rows than `FEW_ROWS`."""
FEW_ROWS = 64
LOADS_AT_ONCE = {1: 32, MOST_LANES: 8}
"""From the cache, by lanes. A lone query has registers to spare, and little to do as it waits."""
WIDEST_HEAD = 6144
"""Shared memory has room for so many numbers of queries."""
KEPT_TILES = 48
"""And for the scores of so many tiles, between the queries."""
EVERY_SLOT = (1 << SLOTS) - 1
UNSEEN = -(2**31)
"""The bits of an unseen slot's weight: minus zero, which `exp` never gives."""

_FLOATS = {
    "queries": WIDEST_HEAD,
    "scores": KEPT_TILES * THREADS,
    "weights": MOST_LANES * THREADS,
    "largest": 16,
    "totals": 16,
    "masks": 2 * 16,
    "blocks": 2 * TILE_BLOCKS,
    "seen": 4 * TILE_BLOCKS,
}
*_STARTS, SHARED_BYTES = accumulate((4 * size for size in _FLOATS.values()), initial=0)
_OFFSETS = dict(zip(_FLOATS, _STARTS, strict=True))


def require_room_for_keys(width: int) -> None:
    if width > WIDEST_HEAD:
        raise BadInput(f"a GPU takes keys at most {WIDEST_HEAD} wide, not {width}. {USE_STOCK}")


def attention(op: Instruction, stage: int, rows: int) -> Launch:
    """For a `StageRows` of at most so many rows."""
    require_room_for_keys(op.key_width)
    is_alone = rows <= FEW_ROWS or op.key_width * MOST_LANES > WIDEST_HEAD
    return Launch(_ALONE if is_alone else _TOGETHER, (rows, op.heads * op.group), (stage,))


@contextmanager
def member_of_block(code: GpuCode, address: IrValue) -> Iterator[tuple[LoadedRecord, LoadedRecord]]:
    """With its instruction. What is written within runs only if the stage has so many."""
    stage = LoadedRecord(StageRows, address)
    with code.when(code.x < stage.size):
        member = LoadedRecord(Member, stage.members, code.x)
        yield member, instruction_at(member.instruction)


class KvHead:
    """One head of the cache."""

    def __init__(self, code: GpuCode, op: LoadedRecord, number: IrValue) -> None:
        self.code = code
        self.key_width, self.value_width = op.key_width, op.value_width
        self.value_room = self.value_width.parts(SLOTS) * SLOTS
        self.scale, self.cap = op.as_float("scale_bits"), op.as_float("cap_bits")
        self._is_bf16 = op.is_bf16
        self._keys_at = op.keys_at + number * self.key_width * SLOTS
        self._values_at = op.values_at + number * self.value_room * SLOTS

    def elements(self) -> Iterator[Element]:
        """The caller's loop writes what is done in each precision."""
        for is_bf16 in self.code.cases(self._is_bf16, range(2)):
            yield "bf16" if is_bf16 else "fp32"

    def keys(self, block: IrValue, element: Element) -> MemoryArray:
        """[key_width, SLOTS]"""
        return MemoryArray(block, element).at(self._keys_at)

    def values(self, block: IrValue, element: Element) -> MemoryArray:
        """[SLOTS, value_room]"""
        return MemoryArray(block, element).at(self._values_at)

    def products(self, block: IrValue, slot: IrValue, queries: MemoryArray, lanes: int) -> IrValue:
        """Of one key with each of [key_width, lanes]."""
        code, unrolled = self.code, LOADS_AT_ONCE[lanes]
        total, whole = code.variable(code.filled(0, lanes)), self.key_width & -unrolled
        for element in self.elements():
            key = self.keys(block, element).at(slot)
            for start, stop, size in ((0, whole, unrolled), (whole, self.key_width, 1)):
                with code.loop(start, stop, size) as first:
                    part, factors = key.at(first * SLOTS), queries.at(first * lanes)
                    numbers = [part.load(index * SLOTS) for index in range(size)]
                    for index, number in enumerate(numbers):
                        total.value = _lanes_at(factors, index, lanes).fma(number, total.value)
        return total.value

    def score(self, product: IrValue) -> IrValue:
        score = self.code.variable(product * self.scale)
        with self.code.when(self.cap > 0):
            score.value = elementary.FUNCTIONS["tanh"](score.value / self.cap) * self.cap
        return score.value


def _lanes_at(table: MemoryArray, index: int, lanes: int) -> IrValue:
    """A row of [rows, lanes]. LLVM would load 12 numbers two at a time, so this asks for fours."""
    if lanes == 1:
        return table.load(index * lanes, lanes)
    first, second, third = (table.load(index * lanes + start, 4) for start in range(0, lanes, 4))
    return first.shuffle(range(8), second).shuffle(range(lanes), third.shuffle([*range(4)] * 2))


def masks_of(member: LoadedRecord, op: LoadedRecord) -> MemoryArray:
    row = LoadedRow(member.row)
    return MemoryArray(row.masks, "int16").at(op.window * row.block_count)


class BlockQueries:
    """The block's query head, in `count` members from `first` on. It finds their `largest`."""

    def __init__(
        self, code: GpuCode, first: LoadedRecord, op: LoadedRecord, count: IrValue, lanes: int
    ) -> None:
        self.code, self.count, self.lanes = code, count, lanes
        self.head = KvHead(code, op, code.y // op.group)
        self._queries, self._scores, self.weights, self.largest, self.totals = (
            code.shared("fp32", _OFFSETS[name])
            for name in ("queries", "scores", "weights", "largest", "totals")
        )
        self._masks, self.blocks, self.seen = (
            code.shared("int64", _OFFSETS[name]) for name in ("masks", "blocks", "seen")
        )
        self.slot = code.thread % SLOTS
        self._addresses = MemoryArray(LoadedRow(first.row).blocks, "int64")
        self._kept = KEPT_TILES // lanes
        self._take(first, op)
        self._start, self._stop = self._blocks_seen(LoadedRow(first.row).block_count)
        self.tiles = (self._stop - self._start).parts(TILE_BLOCKS)
        self._find_largest()

    def block(self, tile: IrValue) -> IrValue:
        """The address of the block that holds this thread's slot."""
        return self._addresses.load(self._entry(tile).at_most(self._stop - 1))

    def sees(self, place: IrOperand, tile: IrValue) -> IrValue:
        return (self._mask(place, tile) >> self.slot) & 1 > 0

    def scores(self, tile: IrValue) -> MemoryArray:
        """This thread's, `THREADS` apart. The tiles that are not kept share the last one's room."""
        start = tile.at_most(self._kept - 1) * self.lanes * THREADS
        return self._scores.at(start + self.code.thread)

    @contextmanager
    def each_tile(self) -> Iterator[IrValue]:
        """Within, all can read the tile's [slots, lanes] of `weights`, and its `blocks`.

        For each block `seen` has the slots that any query sees, and then those that all do.
        """
        code = self.code
        with code.loop(0, self.tiles) as tile:
            with code.when((self.tiles > self._kept) & (tile > self._kept - 2)):
                self._score(tile)
            by_any, by_all = (code.variable(code.integer(start)) for start in (0, EVERY_SLOT))
            with code.loop(0, self.count) as place:
                mask, score = self._mask(place, tile), self.scores(tile).load(place * THREADS)
                by_any.value |= mask
                by_all.value &= mask
                weight = elementary.exp(score - self.largest.load(place))
                bits = ((mask >> self.slot) & 1 > 0).choose(weight.bits(), UNSEEN)
                self.weights.store(code.thread * self.lanes + place, bits.from_bits())
            with code.when(self.slot.equals(0)):
                entry = code.thread // SLOTS
                self.blocks.store(entry, self.block(tile))
                self.seen.store(entry * 2, by_any.value)
                self.seen.store(entry * 2 + 1, by_all.value)
            code.barrier()
            yield tile
            code.barrier()

    @contextmanager
    def totalling(self, totals: MemoryArray) -> Iterator[Variable]:
        """Each query has a thread that may `add_weights` to this. All can then read its total."""
        code = self.code
        total = code.variable(code.filled(0, None))
        yield total
        with code.when(self._totalled() < self.count):
            totals.store(self._totalled(), total.value)
        code.barrier()

    def add_weights(self, total: Variable) -> None:
        code, place = self.code, self._totalled()
        with code.when(place < self.count), code.loop(0, THREADS, SLOTS) as first:
            for slot in range(SLOTS):
                total.value += self.weights.load((first + slot) * self.lanes + place)

    def _totalled(self) -> IrValue:
        """The last threads keep the totals, since a narrow head leaves them idle."""
        return THREADS - 1 - self.code.thread

    def _take(self, first: LoadedRecord, op: LoadedRecord) -> None:
        code, width = self.code, self.head.key_width
        with code.loop(0, self.count) as place:
            query = MemoryArray(LoadedRecord(Member, first.address, place).first, "fp32").at(
                code.y * width
            )
            for index, _ in code.spans(0, width):
                self._queries.store(index * self.lanes + place, query.load(index))
        with code.when(code.thread < self.count):
            member = LoadedRecord(Member, first.address, code.thread)
            self._masks.store(code.thread, masks_of(member, op).address)
        code.barrier()

    def _blocks_seen(self, block_count: IrValue) -> tuple[IrValue, IrValue]:
        """The first that any query sees, and the one after the last."""
        code = self.code
        minus_start, stop = code.variable(0 - block_count), code.variable(code.integer(0))
        for entry, _ in code.spans(0, block_count):
            with code.loop(0, self.count) as place:
                mask = MemoryArray(self._masks.load(place), "int16").whole(entry)
                with code.when(mask & EVERY_SLOT > 0):
                    minus_start.value, stop.value = minus_start.value.at_least(0 - entry), entry + 1
        for index, bound in enumerate((minus_start, stop)):
            self.weights.store(code.thread + index * THREADS, bound.value.cast("sitofp", F32))
        self._reduce(code.integer(2))
        first, second = (self.largest.load(index).cast("fptosi", I64) for index in range(2))
        return 0 - first, second

    def _find_largest(self) -> None:
        code, own = self.code, self.weights.at(self.code.thread)
        with code.loop(0, self.count) as place:
            own.store(place * THREADS, code.filled(-math.inf, None))
        with code.loop(0, self.tiles) as tile:
            self._score(tile)
            with code.loop(0, self.count * THREADS, THREADS) as at:
                own.store(at, own.load(at).at_least(self.scores(tile).load(at)))
        self._reduce(self.count)

    def _reduce(self, count: IrValue) -> None:
        """From [count, THREADS] in `weights` to each one's `largest`."""
        code = self.code
        code.barrier()
        with code.when(code.thread < count):
            numbers = self.weights.at(code.thread * THREADS)
            largest = code.variable(numbers.load(0, SLOTS))
            with code.loop(SLOTS, THREADS, SLOTS) as index:
                largest.value = largest.value.at_least(numbers.load(index, SLOTS))
            self.largest.store(code.thread, largest.value.folded(IrValue.at_least))
        code.barrier()

    def _score(self, tile: IrValue) -> None:
        code, scores = self.code, self.scores(tile)
        seen_by = code.variable(code.integer(0))
        with code.loop(0, self.count) as place:
            seen_by.value |= self.sees(place, tile).cast("zext", I64) << place
        with code.when(seen_by.value > 0):
            products = self.head.products(self.block(tile), self.slot, self._queries, self.lanes)
            for lane in range(self.lanes):
                scores.store(lane * THREADS, products[lane])
        with code.loop(0, self.count) as place:
            score = code.variable(code.filled(-math.inf, None))
            with code.when((seen_by.value >> place) & 1 > 0):
                score.value = self.head.score(scores.load(place * THREADS))
            scores.store(place * THREADS, score.value)

    def _entry(self, tile: IrValue) -> IrValue:
        return self._start + tile * TILE_BLOCKS + self.code.thread // SLOTS

    def _mask(self, place: IrOperand, tile: IrValue) -> IrValue:
        entry, masks = self._entry(tile), MemoryArray(self._masks.load(place), "int16")
        bits = masks.whole(entry.at_most(self._stop - 1)) & EVERY_SLOT
        return (entry < self._stop).choose(bits, 0)


def _attend(lanes: int, code: GpuCode, stage: IrValue) -> None:
    with member_of_block(code, stage) as (own, op):
        place = code.x - own.leader
        span = LoadedRow(LoadedRecord(Member, own.address, 0 - place).row).span
        count = code.integer(1) if lanes == 1 else (span - place).at_most(lanes)
        with code.when((place % lanes).equals(0)):
            queries = BlockQueries(code, own, op, count, lanes)
            with code.loop(0, queries.head.value_width, THREADS) as start:
                _attend_column(queries, own, op, start + code.thread)


def _attend_column(
    queries: BlockQueries, first: LoadedRecord, op: LoadedRecord, column: IrValue
) -> None:
    code, width = queries.code, queries.head.value_width
    sums = code.variable(code.filled(0, queries.lanes))
    with queries.totalling(queries.totals) as total, queries.each_tile():
        with code.when(column < width):
            for element in queries.head.elements():
                _sum_values(queries, element, column, sums)
        queries.add_weights(total)
    finished = queries.weights.at(code.thread * queries.lanes)
    finished.store(0, sums.value)
    with code.when(column < width), code.loop(0, queries.count) as place:
        # Adding zero drops the sign of a zero.
        result = finished.load(place) / queries.totals.load(place) + 0
        out = MemoryArray(LoadedRecord(Member, first.address, place).out, "fp32").at(code.y * width)
        out.store(column, (op.rounds > 0).choose(round_to_bf16(result), result))
    code.barrier()


def _sum_values(queries: BlockQueries, element: Element, column: IrValue, sums: Variable) -> None:
    """Adds a tile's."""
    code, head, lanes = queries.code, queries.head, queries.lanes
    at_once = LOADS_AT_ONCE[lanes]
    with code.loop(0, THREADS, at_once) as first:
        entries = [(first + start) // SLOTS for start in range(0, at_once, SLOTS)]
        by_any = reduce(IrValue.__or__, (queries.seen.load(entry * 2) for entry in entries))
        by_all = reduce(IrValue.__and__, (queries.seen.load(entry * 2 + 1) for entry in entries))
        with code.when(by_any > 0):
            values = []
            for entry in entries:
                block = head.values(queries.blocks.load(entry), element)
                value = block.at(first % SLOTS * head.value_room + column)
                for _ in range(min(at_once, SLOTS)):
                    values.append(value.load())
                    value = value.at(head.value_room)
            for is_whole in code.cases(by_all.equals(EVERY_SLOT).cast("zext", I64), range(2)):
                _add_values(queries.weights.at(first * lanes), values, sums, checks=not is_whole)


def _add_values(weights: MemoryArray, values: list[IrValue], sums: Variable, checks: bool) -> None:
    lanes = sums.value.lanes or 1
    for slot, value in enumerate(values):
        weight = _lanes_at(weights, slot, lanes)
        added = weight.fma(value, sums.value)
        if checks:  # a weight of zero is not enough if the slot holds NaN
            added = weight.bits().equals(UNSEEN).choose(sums.value, added)
        sums.value = added


_ALONE, _TOGETHER = KERNELS = tuple(
    Kernel(f"attention_{lanes}", partial(_attend, lanes), THREADS, SHARED_BYTES)
    for lanes in (1, MOST_LANES)
)
