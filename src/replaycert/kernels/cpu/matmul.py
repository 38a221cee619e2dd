"""Matmul. Each output is one chain of fused multiply-adds over the inputs, in order, in FP32.

Vectors run across outputs, so neither their width, nor the rows beside a row, nor the number of
threads can change a bit.

A matrix is kept in panels of `2 * lanes` outputs, [panel][input][2 * lanes]. In BF16, outputs j
and j + lanes share one 32-bit word, so that a shift and a mask widen them. Rows are copied into
tiles, [input // CHUNK][row][CHUNK], so that the inner loop reads them at fixed offsets.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from replaycert.kernels import records
from replaycert.kernels.cpu.code import CpuCode, Module
from replaycert.kernels.program import PADDING, OpKind
from replaycert.kernels.tables import LoadedRecord, instruction_at
from replaycert.kernels.values import SIZES, Element, IrValue, MemoryArray

CHUNK = 8
CACHE_LINE = 64
PREFETCH_BYTES = 6144
BLOCK_BYTES = 384 * 1024
"""Rows are taken in blocks of about this size, which stay in the second-level cache."""
TASKS_A_THREAD = 4
STRIP = 256
"""Outputs that the backward pass transposes at once."""
SQUARES_AHEAD = 3


class RowTiles(NamedTuple):
    """Rows, shared out evenly among the fewest tiles that hold them."""

    rows: IrValue
    number: IrValue

    @staticmethod
    def of(code: CpuCode, rows: IrValue) -> "RowTiles":
        return RowTiles(rows, rows.parts(code.target.tile_rows))

    def span(self, tile: IrValue) -> tuple[IrValue, IrValue]:
        """A tile's first row, and how many it has."""
        first = tile * self.rows // self.number
        return first, (tile + 1) * self.rows // self.number - first


class MatmulKernel(NamedTuple):
    count_tasks: Callable[[CpuCode, LoadedRecord, IrValue, IrValue], IrValue]
    """From its instruction, its rows and the threads."""
    task: Any
    """`task(number, pass, instruction, rows)`, once the rows are in their tiles."""


def define(module: Module) -> dict[OpKind, MatmulKernel]:
    """It also exports `fill_panels`."""
    narrow, wide = _define_tiles(module, "bf16"), _define_tiles(module, "fp32")
    module.function(_fill_panels, "fill_panels")
    forward = module.function(partial(_linear, narrow, wide))
    return {
        "linear": MatmulKernel(
            lambda *given: IrValue.__mul__(*_blocks_and_groups(*given)), forward
        ),
        "linear_gradient": MatmulKernel(
            _groups_of_strips, module.function(partial(_pull_back, narrow))
        ),
    }


def pack_row(
    code: CpuCode,
    x: IrValue,
    width: IrValue,
    tiles: IrValue,
    first: IrValue,
    count: IrValue,
    place: IrValue,
) -> None:
    """Into its place in the tile of `count` rows that begins at the row `first`."""
    source, whole = MemoryArray(x, "fp32"), width - width % CHUNK
    copy = MemoryArray(tiles, "fp32").at(first * _padded(width) + place * CHUNK)
    with code.loop(0, whole, CHUNK) as index:
        copy.store(index * count, source.load(index, CHUNK))
    with code.loop(whole, _padded(width), CHUNK) as index:
        copy.store(index * count, code.filled(0, CHUNK))
    with code.loop(whole, width) as index:
        copy.store(whole * count + index - whole, source.load(index))


def _padded(size: IrValue) -> IrValue:
    return size.parts(PADDING) * PADDING


def _define_tiles(module: Module, weights: Element) -> Any:
    """`multiply(rows, ...)` calls the `_tile` for so many rows."""
    sizes = range(1, module.target.tile_rows + 1)
    by_size = {rows: module.function(partial(_tile, rows, weights)) for rows in sizes}

    def multiply(code: CpuCode, rows: IrValue, *arguments: IrValue) -> None:
        for size in code.cases(rows, by_size):
            code.call(by_size[size], *arguments)

    return module.function(multiply, arguments=7)


def _tile(
    rows: int,
    weights: Element,
    code: CpuCode,
    tile: IrValue,
    panel: IrValue,
    inputs: IrValue,
    sums: IrValue,
    ahead: IrValue,
    pace: IrValue,
) -> None:
    """Adds a tile times a panel to `sums`.

    For each cache line of the panel that it reads, it prefetches `pace` more bytes from `ahead`.
    """
    lanes, kept = code.target.lanes, MemoryArray(sums, "fp32")
    totals = [code.variable(kept.load(half * lanes, lanes)) for half in range(2 * rows)]
    words = lanes if weights == "bf16" else 2 * lanes  # for each input
    wanted = code.variable(ahead)
    with code.loop(0, inputs, CHUNK) as first:
        numbers = MemoryArray(tile, "fp32").at(first * rows)
        chunk = MemoryArray(panel, "int32").at(first * words)
        for step in range(CHUNK):
            for _ in range(_lines_begun(step * words, words)):
                MemoryArray(wanted.value, "int32").prefetch(0)
                wanted.value += pace
            pair = chunk.load(step * words, lanes)
            if weights == "bf16":
                halves = (pair << 16).from_bits(), (pair & -0x10000).from_bits()
            else:
                halves = pair.from_bits(), chunk.load(step * words + lanes, lanes).from_bits()
            for row in range(rows):
                number = numbers.load(row * CHUNK + step).broadcast(lanes)
                for half, total in zip(halves, totals[2 * row : 2 * row + 2], strict=True):
                    total.value = half.fma(number, total.value)
    for index, total in enumerate(totals):
        kept.store(index * lanes, total.value)


def _blocks_and_groups(
    code: CpuCode, op: LoadedRecord, rows: IrValue, threads: IrValue
) -> tuple[IrValue, IrValue]:
    """How many blocks of rows, and how many groups of panels. A task is one of each."""
    blocks = (
        (rows * _padded(op.inputs) * 4).parts(BLOCK_BYTES).at_most(RowTiles.of(code, rows).number)
    )
    return blocks, (threads * TASKS_A_THREAD).at_most(op.outputs.parts(code.target.panel))


def _linear(
    narrow: Any,
    wide: Any,
    code: CpuCode,
    number: IrValue,
    given: IrValue,
    address: IrValue,
    rows: IrValue,
) -> None:
    """Each row's result has room for whole panels."""
    shared, op, width = (
        LoadedRecord(records.PassRecord, given),
        instruction_at(address),
        code.target.panel,
    )
    tiles, padded = RowTiles.of(code, rows), _padded(op.inputs)
    blocks, groups = _blocks_and_groups(code, op, rows, shared.threads)
    sums = code.stack("fp32", code.target.tile_rows * width)
    panel_bytes = padded * width * (op.is_bf16 > 0).choose(rows.like(SIZES["bf16"]), SIZES["fp32"])
    with code.loop(*_share(op.outputs.parts(width), number % groups, groups)) as panel:
        matrix = op.panels + panel * panel_bytes
        start, stop = _share(tiles.number, number // groups, blocks)
        with code.loop(start, stop) as tile:
            ahead, pace = _prefetching(matrix, panel_bytes, tile - start, stop - start)
            first, count = tiles.span(tile)
            code.clear(sums, 0, count * width)
            numbers = MemoryArray(shared.tiles, "fp32").at(first * padded)
            operands = numbers.address, matrix, padded, sums.address
            for is_bf16 in code.cases(op.is_bf16, range(2)):
                code.call(narrow if is_bf16 else wide, count, *operands, ahead, pace)
            _hand_back(code, shared, sums, first, count, panel * width)


def _hand_back(
    code: CpuCode,
    shared: LoadedRecord,
    sums: MemoryArray,
    first: IrValue,
    count: IrValue,
    column: IrValue,
) -> None:
    """A panel's width of results for each of some rows."""
    width = code.target.panel
    with code.loop(0, count) as row:
        result = MemoryArray(MemoryArray(shared.targets, "int64").load(first + row), "fp32")
        result.store(column, sums.load(row * width, width))


def _groups_of_strips(code: CpuCode, op: LoadedRecord, rows: IrValue, threads: IrValue) -> IrValue:
    strips = op.inputs.parts(code.target.panel)
    return (rows > code.target.tile_rows).choose(strips, strips.at_most(threads))


def _pull_back(
    multiply: Any, code: CpuCode, number: IrValue, given: IrValue, address: IrValue, rows: IrValue
) -> None:
    """The gradient of the rows, from the same BF16 panels, transposed as they are read.

    A task is a group of strips, each a panel's width of inputs.
    """
    shared, op = LoadedRecord(records.PassRecord, given), instruction_at(address)
    tiles, lanes, width = RowTiles.of(code, rows), code.target.lanes, code.target.panel
    inputs, outputs, tiled = op.inputs, _padded(op.outputs), MemoryArray(shared.tiles, "fp32")
    groups = _groups_of_strips(code, op, rows, shared.threads)
    first_strip, last_strip = _share(inputs.parts(width), number, groups)
    strips = last_strip - first_strip
    # With few rows memory is the limit, and one square at a time reads it in order.
    height = (tiles.number < 2).choose(code.integer(PADDING), STRIP)
    squares = height // width
    transposed, panels = code.stack("int32", STRIP * lanes), MemoryArray(op.panels, "bf16")

    def square(index: IrValue) -> MemoryArray:
        """The squares of these strips, counted in the order that they are read."""
        band, within = index // (strips * squares), index % (strips * squares)
        output, strip = (band * squares + within % squares) * width, within // squares
        start = output * _padded(inputs) + (first_strip + strip) * width * width
        return MemoryArray(panels.at(start).address, "int32")

    def sums_of(strip: IrValue) -> MemoryArray:
        return tiled.at(rows * outputs + (first_strip + strip) * rows * width)

    code.clear(sums_of(code.integer(0)), 0, strips * rows * width)
    with code.loop(0, outputs.parts(height)) as band, code.loop(0, strips) as strip:
        size = (outputs - band * height).at_most(height)
        with code.loop(0, size // width) as offset:
            index = (band * strips + strip) * squares + offset
            result = transposed.at(offset * width * lanes)
            _transpose(code, square(index), result, square(index + SQUARES_AHEAD).prefetch)
        with code.loop(0, tiles.number) as tile:
            first, count = tiles.span(tile)
            numbers = tiled.at(first * outputs + band * height * count)
            operands = numbers.address, transposed.address, size
            sums = sums_of(strip).at(first * width)
            code.call(multiply, count, *operands, sums.address, transposed.address, 0)
    with code.loop(0, strips) as strip:
        column = (first_strip + strip) * width
        _hand_back(code, shared, sums_of(strip), code.integer(0), rows, column)


def _fill_panels(
    code: CpuCode, weights: IrValue, count: IrValue, inputs: IrValue, panels: IrValue
) -> None:
    """So many BF16 panels, from as many rows of BF16 weights as fill them, each padded."""
    lanes, words = code.target.lanes, inputs // 2
    with code.loop(0, count) as panel, code.loop(0, words, lanes) as first:
        source = MemoryArray(weights, "int32").at(panel * words * (2 * lanes) + first)
        result = MemoryArray(panels, "int32").at((panel * inputs + first * 2) * lanes)
        for half, index, vector in _transposed(source, words, lanes):
            result.store((2 * index + half) * lanes, vector)


def _transpose(
    code: CpuCode, source: MemoryArray, result: MemoryArray, prefetch: Callable[[int], None]
) -> None:
    """A square of a BF16 panel, [input][output pairs] -> [output][input pairs]."""
    lanes = code.target.lanes
    for word in range(0, 2 * lanes * lanes, 16):
        prefetch(word)
    for half, index, vector in _transposed(source, code.integer(lanes), lanes):
        result.store((half * lanes + index) * lanes, vector)


def _transposed(
    source: MemoryArray, stride: IrValue, lanes: int
) -> Iterator[tuple[int, int, IrValue]]:
    """Each half of each word of `2 * lanes` rows, as a column whose rows j and j + lanes pair."""
    for half in range(2):
        vectors = []
        for index in range(lanes):
            low, high = (source.load(stride * row, lanes) for row in (index, index + lanes))
            vectors.append(
                (low >> 16) | (high & -0x10000) if half else (low & 0xFFFF) | (high << 16)
            )
        distance = lanes // 2
        while distance:  # swap the off-diagonal blocks, from the largest to single words
            upper = [n if n & distance == 0 else lanes + n - distance for n in range(lanes)]
            lower = [n + distance if n & distance == 0 else lanes + n for n in range(lanes)]
            for index in (n for n in range(lanes) if n & distance == 0):
                first, second = vectors[index], vectors[index + distance]
                vectors[index] = first.shuffle(upper, second)
                vectors[index + distance] = first.shuffle(lower, second)
            distance //= 2
        yield from ((half, index, vector) for index, vector in enumerate(vectors))


def _lines_begun(first_word: int, words: int) -> int:
    """How many cache lines begin among these 32-bit words."""
    return len([n for n in range(first_word, first_word + words) if 4 * n % CACHE_LINE == 0])


def _prefetching(
    panel: IrValue, size: IrValue, tile: IrValue, tiles: IrValue
) -> tuple[IrValue, IrValue]:
    """Where a tile fetches from, and at what pace.

    A lone tile reads a little ahead. Several each fetch their share of the next panel, so that
    memory is busy while they compute.
    """
    share = size + size * tile // tiles
    return panel + (tiles > 1).choose(share, PREFETCH_BYTES), tiles.like(CACHE_LINE).parts(tiles)


def _share(total: IrValue, part: IrValue, parts: IrValue) -> tuple[IrValue, IrValue]:
    return total * part // parts, total * (part + 1) // parts
