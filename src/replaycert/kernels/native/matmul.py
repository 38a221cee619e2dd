"""Matmul. Each output is one chain of fused multiply-adds over the inputs, in order, in FP32.

Vectors run across outputs, so neither their width, nor the rows beside a row, nor the number of
threads can change a bit.

A matrix is kept in panels of `2 * lanes` outputs, [panel][input][2 * lanes]. In BF16, outputs j
and j + lanes share one 32-bit word, so that a shift and a mask widen them. Rows are copied into
tiles, [input // CHUNK][row][CHUNK], so that the inner loop reads them at fixed offsets.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from replaycert.kernels.native.program import Code, Program
from replaycert.kernels.native.values import SIZES, Array, Element, Value

PADDING = 32
"""Inputs and outputs are padded with zeros to a multiple of this on every CPU."""
CHUNK = 8
CACHE_LINE = 64
PREFETCH_BYTES = 6144
BLOCK_BYTES = 384 * 1024
"""Rows are taken in blocks of about this size, which stay in the second-level cache."""
TASKS_A_THREAD = 4
STRIP = 256
"""Outputs that the backward pass transposes at once."""
SQUARES_AHEAD = 3
SMALL_COPY = 2**15


class _Tiles(NamedTuple):
    """Rows, shared out evenly among the fewest tiles that hold them."""

    rows: Value
    number: Value

    @staticmethod
    def of(code: Code, rows: Value) -> "_Tiles":
        return _Tiles(rows, rows.parts(code.target.tile_rows))

    def span(self, tile: Value) -> tuple[Value, Value]:
        """A tile's first row, and how many it has."""
        first = tile * self.rows // self.number
        return first, (tile + 1) * self.rows // self.number - first


def define(program: Program) -> None:
    """Exports `linear_<rows' type>_<weights' type>` and `pull_back_<rows' type>`."""
    multiply = {"bf16": _define_tiles(program, "bf16"), "fp32": _define_tiles(program, "fp32")}
    element: Element
    for element in ("fp32", "bf16"):
        copy_rows = _define_row_copy(program, element)
        _define_linear(program, element, "bf16", copy_rows, multiply["bf16"])
        if element == "fp32":
            _define_linear(program, element, "fp32", copy_rows, multiply["fp32"])
        _define_pull_back(program, element, copy_rows, multiply["bf16"])


def _padded(size: Value) -> Value:
    return size.parts(PADDING) * PADDING


def _define_tiles(program: Program, weights: Element) -> Any:
    """`multiply(rows, ...)` calls the `_tile` for so many rows."""
    sizes = range(1, program.target.tile_rows + 1)
    by_size = {rows: program.function(partial(_tile, rows, weights)) for rows in sizes}

    def multiply(code: Code, rows: Value, *arguments: Value) -> None:
        for size, function in by_size.items():
            with code.when(rows.equals(size)):
                code.call(function, *arguments)

    return program.function(multiply, arguments=7)


def _tile(
    rows: int,
    weights: Element,
    code: Code,
    tile: Value,
    panel: Value,
    inputs: Value,
    sums: Value,
    ahead: Value,
    pace: Value,
) -> None:
    """Adds a tile times a panel to `sums`.

    For each cache line of the panel that it reads, it prefetches `pace` more bytes from `ahead`.
    """
    lanes, kept = code.target.lanes, Array(sums, "fp32")
    totals = [code.variable(kept.load(half * lanes, lanes)) for half in range(2 * rows)]
    words = lanes if weights == "bf16" else 2 * lanes  # for each input
    wanted = code.variable(ahead)
    with code.loop(0, inputs, CHUNK) as first:
        numbers = Array(tile, "fp32").at(first * rows)
        chunk = Array(panel, "int32").at(first * words)
        for step in range(CHUNK):
            for _ in range(_lines_begun(step * words, words)):
                Array(wanted.value, "int32").prefetch(0)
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


def _define_row_copy(program: Program, element: Element) -> Any:
    def task(
        code: Code, tile: Value, _: Value, x: Value, rows: Value, width: Value, tiles: Value
    ) -> None:
        first, count = _Tiles.of(code, rows).span(tile)
        whole = width - width % CHUNK
        with code.loop(0, count) as row:
            source = Array(x, element).at((first + row) * width)
            copy = Array(tiles, "fp32").at(first * _padded(width) + row * CHUNK)
            with code.loop(0, whole, CHUNK) as index:
                copy.store(index * count, source.load(index, CHUNK))
            with code.loop(whole, _padded(width), CHUNK) as index:
                copy.store(index * count, code.filled(0, CHUNK))
            with code.loop(whole, width) as index:
                copy.store(whole * count + index - whole, source.load(index))

    run = program.parallel(task)

    def copy_rows(
        code: Code, threads: Value, x: Value, rows: Value, width: Value, tiles: Value
    ) -> None:
        threads = (rows * width > SMALL_COPY).choose(threads, 1)
        code.call(run, _Tiles.of(code, rows).number, threads, x, rows, width, tiles)

    return program.function(copy_rows)


def _define_linear(
    program: Program, element: Element, weights: Element, copy_rows: Any, multiply: Any
) -> None:
    width = program.target.panel

    def task(
        code: Code,
        number: Value,
        _: Value,
        tiled: Value,
        rows: Value,
        padded: Value,
        panels: Value,
        outputs: Value,
        bias: Value,
        out: Value,
        blocks: Value,
        groups: Value,
    ) -> None:
        """One block of rows times one group of panels."""
        tiles, sums = _Tiles.of(code, rows), code.stack("fp32", code.target.tile_rows * width)
        with code.loop(*_share(outputs.parts(width), number % groups, groups)) as panel:
            matrix = Array(panels, weights).at(panel * padded * width)
            column = panel * width
            start, stop = _share(tiles.number, number // groups, blocks)
            with code.loop(start, stop) as tile:
                panel_bytes = padded * width * SIZES[weights]
                ahead, pace = _prefetching(matrix.address, panel_bytes, tile - start, stop - start)
                first, count = tiles.span(tile)
                code.clear(sums, 0, count * width)
                numbers = Array(tiled, "fp32").at(first * padded)
                operands = numbers.address, matrix.address, padded, sums.address
                code.call(multiply, count, *operands, ahead, pace)
                used = (outputs - column).at_most(width)
                with code.when(bias > 0), code.loop(0, count) as row:
                    _add(code, sums.at(row * width), Array(bias, element).at(column), used)
                with code.loop(0, count) as row:
                    result = Array(out, element).at((first + row) * outputs + column)
                    code.copy(sums.at(row * width), result, used)

    run = program.parallel(task)

    def linear(
        code: Code,
        threads: Value,
        x: Value,
        rows: Value,
        inputs: Value,
        panels: Value,
        outputs: Value,
        bias: Value,
        out: Value,
        scratch: Value,
    ) -> None:
        """[rows, inputs] -> [rows, outputs]. `scratch` holds the padded rows in FP32."""
        padded = _padded(inputs)
        code.call(copy_rows, threads, x, rows, inputs, scratch)
        blocks = (rows * padded * 4).parts(BLOCK_BYTES).at_most(_Tiles.of(code, rows).number)
        groups = (threads * TASKS_A_THREAD).at_most(outputs.parts(width))
        shared = scratch, rows, padded, panels, outputs, bias, out, blocks, groups
        code.call(run, blocks * groups, threads, *shared)

    program.function(linear, f"linear_{element}_{weights}")


def _define_pull_back(program: Program, element: Element, copy_rows: Any, multiply: Any) -> None:
    """The gradient of the rows, from the same BF16 panels, transposed as they are read."""
    width = program.target.panel

    def task(
        code: Code,
        number: Value,
        _: Value,
        tiled: Value,
        rows: Value,
        outputs: Value,
        panels: Value,
        inputs: Value,
        out: Value,
        all_sums: Value,
        groups: Value,
    ) -> None:
        """A group of strips, each a panel's width of inputs."""
        tiles, lanes = _Tiles.of(code, rows), code.target.lanes
        first_strip, last_strip = _share(inputs.parts(width), number, groups)
        strips = last_strip - first_strip
        # With few rows memory is the limit, and one square at a time reads it in order.
        height = (tiles.number < 2).choose(code.integer(PADDING), STRIP)
        squares = height // width
        transposed = code.stack("int32", STRIP * lanes)

        def square(index: Value) -> Array:
            """The squares of these strips, counted in the order that they are read."""
            band, within = index // (strips * squares), index % (strips * squares)
            output, strip = (band * squares + within % squares) * width, within // squares
            start = output * _padded(inputs) + (first_strip + strip) * width * width
            return Array(Array(panels, "bf16").at(start).address, "int32")

        def sums_of(strip: Value) -> Array:
            return Array(all_sums, "fp32").at((first_strip + strip) * rows * width)

        code.clear(sums_of(code.integer(0)), 0, strips * rows * width)
        with code.loop(0, outputs.parts(height)) as band, code.loop(0, strips) as strip:
            size = (outputs - band * height).at_most(height)
            with code.loop(0, size // width) as offset:
                index = (band * strips + strip) * squares + offset
                result = transposed.at(offset * width * lanes)
                _transpose(code, square(index), result, square(index + SQUARES_AHEAD).prefetch)
            with code.loop(0, tiles.number) as tile:
                first, count = tiles.span(tile)
                numbers = Array(tiled, "fp32").at(first * outputs + band * height * count)
                operands = (
                    numbers.address,
                    transposed.address,
                    size,
                    sums_of(strip).at(first * width).address,
                )
                code.call(multiply, count, *operands, transposed.address, 0)
        with code.loop(0, strips) as strip, code.loop(0, rows) as row:
            column = (first_strip + strip) * width
            result = Array(out, element).at(row * inputs + column)
            code.copy(sums_of(strip).at(row * width), result, (inputs - column).at_most(width))

    run = program.parallel(task)

    def pull_back(
        code: Code,
        threads: Value,
        gradient: Value,
        rows: Value,
        outputs: Value,
        panels: Value,
        inputs: Value,
        out: Value,
        scratch: Value,
    ) -> None:
        """[rows, outputs] -> [rows, inputs]. `scratch` also holds the sums."""
        padded = _padded(outputs)
        code.call(copy_rows, threads, gradient, rows, outputs, scratch)
        sums = Array(scratch, "fp32").at(rows * padded).address
        strips = inputs.parts(width)
        groups = (rows > program.target.tile_rows).choose(strips, strips.at_most(threads))
        code.call(run, groups, threads, scratch, rows, padded, panels, inputs, out, sums, groups)

    program.function(pull_back, f"pull_back_{element}")


def _transpose(code: Code, source: Array, result: Array, prefetch: Callable[[int], None]) -> None:
    """A square of a BF16 panel, [input][output pairs] -> [output][input pairs]."""
    lanes = code.target.lanes
    for word in range(0, 2 * lanes * lanes, 16):
        prefetch(word)
    for half in range(2):
        vectors = []
        for index in range(lanes):
            low, high = (
                source.load(index * lanes, lanes),
                source.load((index + lanes) * lanes, lanes),
            )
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
        for index, vector in enumerate(vectors):
            result.store((half * lanes + index) * lanes, vector)


def _lines_begun(first_word: int, words: int) -> int:
    """How many cache lines begin among these 32-bit words."""
    return len([n for n in range(first_word, first_word + words) if 4 * n % CACHE_LINE == 0])


def _prefetching(panel: Value, size: Value, tile: Value, tiles: Value) -> tuple[Value, Value]:
    """Where a tile fetches from, and at what pace.

    A lone tile reads a little ahead. Several each fetch their share of the next panel, so that
    memory is busy while they compute.
    """
    share = size + size * tile // tiles
    return panel + (tiles > 1).choose(share, PREFETCH_BYTES), tiles.like(CACHE_LINE).parts(tiles)


def _share(total: Value, part: Value, parts: Value) -> tuple[Value, Value]:
    return total * part // parts, total * (part + 1) // parts


def _add(code: Code, totals: Array, addends: Array, size: Value) -> None:
    for index, lanes in code.spans(0, size):
        totals.store(index, totals.load(index, lanes) + addends.load(index, lanes))
