"""Attention over blocks of the KV cache. A query's sums run over the slots that it sees, in order.

A block holds its keys transposed, so one vector scores all its slots, and each lane is one chain.
Values are summed a slot at a time, across their width. A few queries that share a head of the cache
take each block together, and one passes over what it does not see, so its company changes nothing.
"""

import math
from functools import partial, reduce
from typing import Any

from replaycert.kernels import elementary
from replaycert.kernels.cpu.code import CpuCode, Module
from replaycert.kernels.cpu.target import Target
from replaycert.kernels.records import MOST_QUERIES, SLOTS
from replaycert.kernels.tables import LoadedRecord, LoadedRow, instruction_at
from replaycert.kernels.values import I32, I64, Element, IrValue, MemoryArray, round_to_bf16

ELEMENTS: tuple[Element, Element] = "fp32", "bf16"
EVERY_SLOT = (1 << SLOTS) - 1


class QueryTile:
    """Some queries of one head of the cache, as they lie in a thread's scratch memory."""

    def __init__(
        self, code: CpuCode, leader: IrValue, op: IrValue, head: IrValue, scratch: IrValue
    ) -> None:
        self.code, self.leader, self.op, self.head = (
            code,
            LoadedRow(leader),
            instruction_at(op),
            head,
        )
        self.arguments = leader, op, head, scratch
        room = (self.leader.block_count + 2) * (MOST_QUERIES * SLOTS)
        self.scores = MemoryArray(scratch, "fp32")
        self.weights = self.scores.at(room)
        """Like `scores`, [entries, MOST_QUERIES, SLOTS]."""
        self.totals = self.weights.at(room)
        self.queries = MemoryArray(self.totals.at(SLOTS).address, "int64")
        self.masks = self.queries.at(SLOTS // 2)
        self.entries = self.masks.at(SLOTS // 2)
        """The blocks that any of the queries sees."""
        self.spare = MemoryArray(
            self.entries.at(self.leader.block_count.parts(8) * 8 + 8).address, "fp32"
        )
        self.value_room = self.op.value_width.parts(SLOTS) * SLOTS

    def take_query(self, place: IrValue | int, row: LoadedRow, head: IrValue) -> None:
        op = self.op
        self.queries.store(place, row.locate(op.first).at(head * op.key_width).address)
        self.masks.store(
            place, MemoryArray(row.masks, "int16").at(op.window * row.block_count).address
        )

    def mask(self, place: IrValue | int, entry: IrValue) -> IrValue:
        bits: IrValue = MemoryArray(self.masks.load(place), "int16").whole(self.entries.load(entry))
        return bits & EVERY_SLOT

    def sees(self, place: IrValue | int, entry: IrValue) -> IrValue:
        bits = self.mask(place, entry).cast("trunc", I32)
        return (self.code.vector([1 << slot for slot in range(SLOTS)]) & bits) > 0

    def keys(self, entry: IrValue, element: Element) -> MemoryArray:
        start = self.op.keys_at + self.head * self.op.key_width * SLOTS
        return MemoryArray(self._block(entry), element).at(start)

    def values(self, entry: IrValue, element: Element) -> MemoryArray:
        start = self.op.values_at + self.head * self.value_room * SLOTS
        return MemoryArray(self._block(entry), element).at(start)

    def at(self, entry: IrValue, place: IrValue | int) -> IrValue:
        return (entry * MOST_QUERIES + place) * SLOTS

    def _block(self, entry: IrValue) -> IrValue:
        return MemoryArray(self.leader.blocks, "int64").load(self.entries.load(entry))


def define_weights(module: Module) -> Any:
    """`weigh(count, *tile)` fills the tile's scores, weights and totals. It returns its entries."""
    most = module.target.tile_queries
    scorers = {
        2 * count + is_bf16: module.function(partial(_score, count, element), arguments=5)
        for count in range(1, most + 1)
        for is_bf16, element in enumerate(ELEMENTS)
    }

    def weigh(code: CpuCode, count: IrValue, found: IrValue, *arguments: IrValue) -> None:
        tile = QueryTile(code, *arguments)
        entries = _list_entries(tile, count)
        for case in code.cases(count * 2 + tile.op.is_bf16, scorers):
            code.call(scorers[case], entries, *arguments)
        with code.loop(0, count) as query:
            _exponentiate(tile, query, entries)
        totals = [code.variable(code.filled(0, None)) for _ in range(most)]
        with code.loop(0, entries) as entry, code.loop(0, SLOTS) as slot:
            for place, total in enumerate(totals):
                total.value += tile.weights.load(tile.at(entry, place) + slot)
        for place, total in enumerate(totals):
            tile.totals.store(place, total.value)
        MemoryArray(found, "int64").store(0, entries)

    return module.function(weigh, arguments=6)


def define(module: Module, weigh: Any) -> Any:
    """`attend(leader, instruction, head, scratch)`, for the rows of the leader's span."""
    target = module.target
    summers = {
        2 * count + is_bf16: module.function(partial(_sum_values, count, element), arguments=5)
        for count in range(1, target.tile_queries + 1)
        for is_bf16, element in enumerate(ELEMENTS)
    }

    def attend(code: CpuCode, *arguments: IrValue) -> None:
        tile, found = QueryTile(code, *arguments), code.stack("int64", 1)
        op, queries = tile.op, tile.leader.span * tile.op.group
        tiles = queries.parts(target.tile_queries)

        def query(number: IrValue) -> tuple[LoadedRow, IrValue]:
            row = LoadedRow(tile.leader.address, number // op.group)
            return row, tile.head * op.group + number % op.group

        with code.loop(0, tiles) as number:
            first = number * queries // tiles
            count = (number + 1) * queries // tiles - first
            with code.loop(0, count) as place:
                tile.take_query(place, *query(first + place))
            code.call(weigh, count, found.address, *arguments)
            for case in code.cases(count * 2 + op.is_bf16, summers):
                code.call(summers[case], found.load(), *arguments)
            with code.loop(0, count) as place:
                _finish(tile, op, place, *query(first + place))

    return module.function(attend, arguments=4)


def _list_entries(tile: QueryTile, count: IrValue) -> IrValue:
    """The last is listed again, since they are scored in pairs."""
    code = tile.code
    entries = code.variable(code.integer(0))
    with code.loop(0, tile.leader.block_count) as block:
        tile.entries.store(entries.value, block)
        seen = code.variable(code.integer(0))
        with code.loop(0, count) as place:
            seen.value |= tile.mask(place, entries.value)
        entries.value += (seen.value > 0).cast("zext", I64)
    tile.entries.store(entries.value, tile.entries.load(entries.value - 1))
    return entries.value


def _score(
    count: int, element: Element, code: CpuCode, entries: IrValue, *arguments: IrValue
) -> None:
    tile = QueryTile(code, *arguments)
    queries = [MemoryArray(tile.queries.load(place), "fp32") for place in range(count)]
    width = tile.op.key_width
    with code.loop(0, entries, 2) as first:
        blocks = [tile.keys(first + side, element) for side in range(2)]
        following = [tile.values(first + side, element) for side in range(2)]
        totals = [[code.variable(code.filled(0, SLOTS)) for _ in blocks] for _ in queries]
        with code.loop(0, width) as index:
            keys = [block.load(index * SLOTS, SLOTS) for block in blocks]
            for values in following:
                values.prefetch(index * SLOTS, nearest=False)
            for query, pair in zip(queries, totals, strict=True):
                number = query.load(index).broadcast(SLOTS)
                for key, total in zip(keys, pair, strict=True):
                    total.value = number.fma(key, total.value)
        for place, pair in enumerate(totals):
            for side, total in enumerate(pair):
                tile.scores.store(tile.at(first + side, place), total.value)


def _exponentiate(tile: QueryTile, place: IrValue, entries: IrValue) -> None:
    code, scale, cap = tile.code, tile.op.as_float("scale_bits"), tile.op.as_float("cap_bits")
    largest = code.variable(code.filled(-math.inf, SLOTS))
    with code.loop(0, entries) as entry:
        score = code.variable(tile.scores.load(tile.at(entry, place), SLOTS) * scale)
        with code.when(cap > 0):
            score.value = elementary.FUNCTIONS["tanh"](score.value / cap) * cap
        score.value = tile.sees(place, entry).choose(score.value, -math.inf)
        tile.scores.store(tile.at(entry, place), score.value)
        largest.value = largest.value.at_least(score.value)
    most = largest.value.folded(IrValue.at_least)
    with code.loop(0, entries) as entry:
        at = tile.at(entry, place)
        tile.weights.store(at, elementary.exp(tile.scores.load(at, SLOTS) - most))


def _sum_values(
    count: int, element: Element, code: CpuCode, entries: IrValue, *arguments: IrValue
) -> None:
    """Into `spare`, as [queries, value_room]."""
    tile, wide = QueryTile(code, *arguments), _widest(code.target)
    whole = tile.value_room - tile.value_room % (wide * SLOTS)
    with code.loop(0, whole, wide * SLOTS) as start:
        _sum_part(tile, count, element, entries, start, wide)
    with code.loop(whole, tile.value_room, SLOTS) as start:
        _sum_part(tile, count, element, entries, start, 1)


def _widest(target: Target) -> int:
    """So many vectors for each query fill the registers."""
    return 4 if target.lanes == SLOTS else 2


def _sum_part(
    tile: QueryTile, count: int, element: Element, entries: IrValue, start: IrValue, vectors: int
) -> None:
    code, room = tile.code, tile.value_room
    sums = [[code.variable(code.filled(0, SLOTS)) for _ in range(vectors)] for _ in range(count)]
    with code.loop(0, entries) as entry:
        block = tile.values(entry, element).at(start)
        masks = [tile.mask(place, entry) for place in range(count)]
        is_whole = reduce(IrValue.__and__, masks).equals(EVERY_SLOT)
        for checks in (False, True):
            with code.when(is_whole.equals(int(not checks))), code.loop(0, SLOTS) as slot:
                values = [block.load(slot * room + n * SLOTS, SLOTS) for n in range(vectors)]
                for place, totals in enumerate(sums):
                    weight = tile.weights.load(tile.at(entry, place) + slot).broadcast(SLOTS)
                    # An unseen slot has a weight of zero, which is not enough if it holds NaN.
                    is_seen = (masks[place] >> slot) & 1 > 0 if checks else None
                    with code.when(is_seen):
                        for value, total in zip(values, totals, strict=True):
                            total.value = weight.fma(value, total.value)
    for place, totals in enumerate(sums):
        for number, total in enumerate(totals):
            tile.spare.store(room * place + start + number * SLOTS, total.value)


def _finish(
    tile: QueryTile, op: LoadedRecord, place: IrValue, row: LoadedRow, head: IrValue
) -> None:
    out, total = row.locate(op.out).at(head * op.value_width), tile.totals.load(place)
    for index, lanes in tile.code.spans(0, op.value_width):
        # Adding zero drops the sign of a zero.
        result = tile.spare.load(place * tile.value_room + index, lanes) / total + 0
        out.store(index, (op.rounds > 0).choose(round_to_bf16(result), result))
