"""Matmul and its gradient. Each result is one chain of fused multiply-adds, in the CPU's order.

A block takes a tile of rows and a few panels' width of columns. A chain cannot be split, so its
threads alone would keep too few loads in flight. The whole block therefore copies weights and rows
into shared memory, some chunks ahead of the one that it multiplies.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from replaycert.kernels.code import Variable
from replaycert.kernels.gpu.code import GpuCode
from replaycert.kernels.gpu.device import Kernel, Launch
from replaycert.kernels.gpu.panels import PANEL, PIECE_BYTES, inputs_in_piece
from replaycert.kernels.gpu.stage import Member, StageRows
from replaycert.kernels.program import PADDING
from replaycert.kernels.records import Instruction
from replaycert.kernels.tables import LoadedRecord, instruction_at
from replaycert.kernels.values import I32, SIZES, Element, IrValue, MemoryArray

THREADS = 128
FLOATS = PIECE_BYTES // SIZES["fp32"]
"""In one copy or load."""


class Tiling(NamedTuple):
    """How a block shares out its work. It changes no bit."""

    rows: int
    columns: int
    thread_columns: int
    """Each thread keeps sums for so many columns, in each of its rows."""
    chunk: int
    """Terms of a chain that are copied together. FP32 weights come half as many at a time."""
    buffers: int
    unrolled: int

    @property
    def across(self) -> int:
        """So many threads share a row."""
        return self.columns // self.thread_columns

    @property
    def down(self) -> int:
        """And so many a column."""
        return THREADS // self.across

    @property
    def row_room(self) -> int:
        """The padding puts neighbouring rows in different banks."""
        return self.chunk + FLOATS

    @property
    def weight_bytes(self) -> int:
        return self.chunk * self.columns * SIZES["bf16"]

    @property
    def buffer_bytes(self) -> int:
        return self.weight_bytes + self.rows * self.row_room * SIZES["fp32"]


FORMS = {
    4: Tiling(rows=4, columns=32, thread_columns=1, chunk=256, buffers=4, unrolled=32),
    8: Tiling(rows=8, columns=32, thread_columns=1, chunk=256, buffers=4, unrolled=32),
    128: Tiling(rows=32, columns=32, thread_columns=2, chunk=64, buffers=4, unrolled=16),
}
"""For passes of at most so many rows."""
FOR_PROMPTS = Tiling(rows=128, columns=64, thread_columns=8, chunk=32, buffers=3, unrolled=8)


def linear(op: Instruction, stage: int, rows: int) -> Launch:
    """For a stage of at most so many rows. Their matrix may have fewer outputs than this one."""
    return _launch(_FORWARD, op.outputs, stage, rows)


def linear_gradient(op: Instruction, stage: int, rows: int) -> Launch:
    return _launch(_BACKWARD, op.inputs, stage, rows)


def _launch(kernels: dict[Tiling, Kernel], columns: int, stage: int, rows: int) -> Launch:
    form = next((form for most, form in FORMS.items() if rows <= most), FOR_PROMPTS)
    return Launch(kernels[form], (-(-rows // form.rows), -(-columns // form.columns)), (stage,))


class _RowTile:
    """A block's rows, of which it may have none."""

    def __init__(self, code: GpuCode, form: Tiling, address: IrValue) -> None:
        self.code, self.form, stage = code, form, LoadedRecord(StageRows, address)
        self.count = stage.size - code.x * form.rows
        self.op = instruction_at(stage.instruction)
        self._members = stage.members

    def member(self, row: IrValue) -> LoadedRecord:
        """The last stands in for any past it."""
        place = self.code.x * self.form.rows + row.at_most(self.count - 1)
        return LoadedRecord(Member, self._members, place)


class _TileProduct(ABC):
    """A tile times some columns of a matrix."""

    def __init__(self, tile: _RowTile, element: Element, terms: IrValue, columns: IrValue) -> None:
        self.tile, self.element = tile, element
        self.code, self.form = code, form = tile.code, tile.form
        self.terms = terms
        self.padded_terms = terms.parts(PADDING) * PADDING
        """The CPU adds the padding's zeros too, which can change the sign of a zero."""
        self.columns = columns.parts(PADDING) * PADDING
        self.first_column = code.y * form.columns
        self.chunk = form.chunk * SIZES["bf16"] // SIZES[element]
        self.panels = MemoryArray(tile.op.panels, element)
        self.place = code.thread % form.across
        """Among the threads that share its rows."""
        self.rows = [code.thread // form.across + n for n in range(0, form.rows, form.down)]
        self._copied = [
            (row, piece * FLOATS, MemoryArray(tile.member(row).first, "fp32"))
            for row, piece in self.shared_out(form.rows, self.chunk // FLOATS)
        ]
        """What this thread copies of each chunk of the rows."""

    @abstractmethod
    def copy_weights(self, start: IrValue, buffer: MemoryArray) -> None:
        """Those of the chunk that begins at this term."""

    @abstractmethod
    def weights(self, buffer: MemoryArray, start: IrValue) -> Iterator[IrValue]:
        """For each unrolled term from this one of the chunk on, those of the thread's columns."""

    @abstractmethod
    def column(self, number: int) -> IrValue:
        """One of the thread's, counted from the block's first."""

    def run(self) -> None:
        code, form, ahead = self.code, self.form, self.form.buffers - 1
        with code.when(self.first_column < self.columns):
            sums = [code.variable(code.filled(0, form.thread_columns)) for _ in self.rows]
            with code.loop(0, self.padded_terms.parts(self.chunk) + ahead) as latest:
                # Past the barrier, every thread is done with the buffer that is filled next.
                code.wait_for_copies(ahead - 1)
                code.barrier()
                self._fetch(latest)
                with code.when((latest > ahead - 1) & (self.rows[0] < self.tile.count)):
                    self._multiply(latest - ahead, sums)
            for row, total in zip(self.rows, sums, strict=True):
                with code.when(row < self.tile.count):
                    self._hand_back(MemoryArray(self.tile.member(row).out, "fp32"), total.value)

    def _multiply(self, chunk: IrValue, sums: list[Variable]) -> None:
        form, (weights, numbers) = self.form, self._buffer(chunk)
        size = (self.padded_terms - chunk * self.chunk).at_most(self.chunk)
        with self.code.loop(0, size, form.unrolled) as start:
            terms, own = (
                self.weights(weights, start),
                numbers.at(self.rows[0] * form.row_room + start),
            )
            for offset in range(0, form.unrolled, FLOATS):
                factors = [next(terms) for _ in range(FLOATS)]
                for number, total in enumerate(sums):
                    loaded = own.load(number * form.down * form.row_room + offset, FLOATS)
                    for lane, factor in enumerate(factors):
                        total.value = factor.fma(loaded[lane], total.value)

    def _buffer(self, chunk: IrValue) -> tuple[MemoryArray, MemoryArray]:
        """Its weights, and its [rows, row_room]."""
        start = chunk % self.form.buffers * self.form.buffer_bytes
        numbers = self.code.shared("fp32", start + self.form.weight_bytes)
        return self.code.shared(self.element, start), numbers

    def _fetch(self, chunk: IrValue) -> None:
        code, start = self.code, chunk * self.chunk
        weights, numbers = self._buffer(chunk)
        with code.when(start < self.padded_terms):
            self.copy_weights(start, weights)
            for row, offset, source in self._copied:
                at = start + offset
                with code.when((row < self.tile.count) & (at < self.padded_terms)):
                    place = numbers.at(row * self.form.row_room + offset)
                    self._copy_numbers(source.at(at), place, self.terms - at)
        code.commit_copies()

    def _copy_numbers(self, source: MemoryArray, destination: MemoryArray, left: IrValue) -> None:
        """What a row holds past its last term may be anything, so zeros stand in for it."""
        code = self.code
        with code.when(left > FLOATS - 1):
            code.copy_async(source, destination)
        with code.when(left < FLOATS):
            is_term = code.vector(list(range(FLOATS))) < left.cast("trunc", I32)
            destination.store(0, is_term.choose(source.load(0, FLOATS), 0))

    def shared_out(self, height: int, width: int) -> Iterator[tuple[IrValue, IrValue]]:
        """This thread's places in a table, in which neighbouring threads go along the width."""
        for first in range(0, height * width, THREADS):
            if width > THREADS:
                yield self.code.integer(first // width), self.code.thread + first % width
            else:
                yield self.code.thread // width + first // width, self.code.thread % width

    def _hand_back(self, target: MemoryArray, sums: IrValue) -> None:
        for number in range(self.form.thread_columns):
            column = self.first_column + self.column(number)
            with self.code.when(column < self.columns):
                target.store(column, sums[number])


class _ForwardProduct(_TileProduct):
    """A buffer holds a chunk of each panel, as it lies in the matrix."""

    def __init__(self, tile: _RowTile, element: Element) -> None:
        super().__init__(tile, element, tile.op.inputs, tile.op.outputs)
        self.piece = inputs_in_piece(element)

    def copy_weights(self, start: IrValue, buffer: MemoryArray) -> None:
        size = self.chunk * PANEL
        for panel, piece in self.shared_out(self.form.columns // PANEL, size // self.piece):
            output, at = self.first_column + panel * PANEL, start * PANEL + piece * self.piece
            with self.code.when((output < self.columns) & (at < self.padded_terms * PANEL)):
                source = self.panels.at(output * self.padded_terms + at)
                self.code.copy_async(source, buffer.at(panel * size + piece * self.piece))

    def weights(self, buffer: MemoryArray, start: IrValue) -> Iterator[IrValue]:
        form, own = self.form, buffer.at(start * PANEL + self.place * self.piece)
        for term in range(0, form.unrolled, self.piece):
            pieces = []
            for column in range(0, form.columns, form.across):
                at = (column // PANEL * self.chunk + term) * PANEL + column % PANEL * self.piece
                pieces.append(own.at(at).viewed("int32").load(0, FLOATS))
            words = _joined(pieces)
            for index in range(FLOATS):
                word = words.shuffle(range(index, FLOATS * len(pieces), FLOATS))
                if self.element == "bf16":
                    yield (word << 16).from_bits()
                    yield (word & -0x10000).from_bits()
                else:
                    yield word.from_bits()

    def column(self, number: int) -> IrValue:
        return self.place + number * self.form.across


class _BackwardProduct(_TileProduct):
    """Its terms are the matrix's outputs. A buffer holds [outputs, the block's inputs]."""

    def __init__(self, tile: _RowTile) -> None:
        super().__init__(tile, "bf16", tile.op.outputs, tile.op.inputs)

    def copy_weights(self, start: IrValue, buffer: MemoryArray) -> None:
        size, width = inputs_in_piece("bf16"), self.form.columns
        for term, piece in self.shared_out(self.chunk, width // size):
            output, column = start + term, self.first_column + piece * size
            with self.code.when((output < self.padded_terms) & (column < self.columns)):
                at = (output // PANEL * self.columns + column) * PANEL + output % PANEL * size
                self.code.copy_async(self.panels.at(at), buffer.at(term * width + piece * size))

    def weights(self, buffer: MemoryArray, start: IrValue) -> Iterator[IrValue]:
        form = self.form
        own = buffer.at(start * form.columns + self.column(0))
        for term in range(form.unrolled):
            yield own.load(term * form.columns, form.thread_columns)

    def column(self, number: int) -> IrValue:
        return self.place * self.form.thread_columns + number


def _joined(vectors: list[IrValue]) -> IrValue:
    """End to end. Their number is a power of two."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [first.shuffle(range(2 * (first.lanes or 1)), second) for first, second in pairs]
    return vectors[0]


def _linear(form: Tiling, code: GpuCode, stage: IrValue) -> None:
    tile = _RowTile(code, form, stage)
    with code.when(tile.count > 0):
        for is_bf16 in code.cases(tile.op.is_bf16, range(2)):
            _ForwardProduct(tile, "bf16" if is_bf16 else "fp32").run()


def _pull_back(form: Tiling, code: GpuCode, stage: IrValue) -> None:
    tile = _RowTile(code, form, stage)
    with code.when(tile.count > 0):
        _BackwardProduct(tile).run()


_FORWARD, _BACKWARD = (
    {
        form: Kernel(
            f"{name}_{form.rows}", partial(body, form), THREADS, form.buffers * form.buffer_bytes
        )
        for form in (*FORMS.values(), FOR_PROMPTS)
    }
    for name, body in (("linear", _linear), ("linear_gradient", _pull_back))
)
KERNELS = (*_FORWARD.values(), *_BACKWARD.values())
