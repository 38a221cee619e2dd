"""The row operators on a GPU: a block takes a row, and interprets one stage of its instructions."""

from collections.abc import Callable, Iterator
from functools import partial

from replaycert.kernels import records
from replaycert.kernels.gpu.code import GpuCode
from replaycert.kernels.gpu.device import WARP, Kernel
from replaycert.kernels.gpu.panels import weight_at
from replaycert.kernels.rows import OPERATORS, STRANDS, Team, Term, round_result
from replaycert.kernels.tables import LoadedRecord, LoadedRow
from replaycert.kernels.tape import KINDS
from replaycert.kernels.values import F64, IrOperand, IrValue, MemoryArray

THREADS = 256
INSTRUCTIONS_AT_ONCE = 32
"""So many are fetched together, since each fetch would otherwise wait on memory by itself."""
TERMS_AT_ONCE = 16
"""Likewise, for each strand of a sum."""
ROW_WORDS, INSTRUCTION_WORDS = len(records.RowRecord._fields), len(records.Instruction._fields)


def _run_rows(code: GpuCode, count: IrValue, rows: IrValue, stage: IrValue) -> None:
    """`count` is where the number of rows lies. Block x takes row x."""
    team, kept = _BlockThreads(code, code.thread, code.integer(THREADS)), code.shared("int64")
    fetched = kept.at(ROW_WORDS)
    operators = {KINDS[kind]: operator for kind, operator in OPERATORS.items()}
    with code.when(code.x < MemoryArray(count, "int64").load()):
        code.copy(
            MemoryArray(LoadedRow(rows, code.x).address, "int64"), kept, code.integer(ROW_WORDS)
        )
        code.barrier()
        row = LoadedRow(kept)
        begin, end = row.bounds(stage)
        with code.loop(begin, end, INSTRUCTIONS_AT_ONCE) as first:
            size = (end - first).at_most(INSTRUCTIONS_AT_ONCE)
            instructions = MemoryArray(row.instruction(first).address, "int64")
            code.copy(instructions, fetched, size * INSTRUCTION_WORDS)
            code.barrier()
            with code.loop(0, size) as place, code.when(row.runs(first + place)):
                op = LoadedRecord(records.Instruction, fetched, place)
                for kind in code.cases(op.kind, operators):
                    operators[kind](team, row, op)
                round_result(team, row, op)
                code.barrier()


RUN_ROWS = Kernel(
    "run_rows", _run_rows, THREADS, 8 * (ROW_WORDS + INSTRUCTIONS_AT_ONCE * INSTRUCTION_WORDS)
)


class _BlockThreads(Team):
    """Some of a block's threads, as many as a power of two."""

    code: GpuCode
    lanes = 4

    def __init__(self, code: GpuCode, rank: IrValue, size: IrValue) -> None:
        self.code, self._rank, self._size = code, rank, size

    def indices(self, start: IrOperand, stop: IrValue, step: int = 1) -> Iterator[IrValue]:
        first = ((self._rank - start) & (self._size - 1)) * step + start
        with self.code.loop(first, stop, self._size * step) as index:
            yield index

    def spans(self, start: IrOperand, stop: IrValue) -> Iterator[tuple[IrValue, None]]:
        return ((index, None) for index in self.indices(start, stop))

    def owns(self, index: IrOperand) -> IrValue:
        return ((self._size - 1) & index).equals(self._rank)

    def parts(self, count: IrValue) -> Iterator[tuple[IrValue, Team]]:
        """The more tasks there are, the fewer threads each has."""
        code, most = self.code, THREADS.bit_length() - 1
        shift = code.integer(most)
        for power in range(most):
            shift = (count > 2**power).choose(code.integer(most - 1 - power), shift)
        size = code.integer(1) << shift
        with code.loop(self._rank >> shift, count, self._size >> shift) as number:
            yield number, _BlockThreads(code, self._rank & (size - 1), size)

    def sums(self, count: IrValue) -> Iterator[tuple[IrValue, IrValue]]:
        """A warp takes two. It stays together for its shuffles, even if only one is left."""
        with self.code.loop(self._rank // WARP * 2, count, self._size // STRANDS) as first:
            number = first + self._rank % WARP // STRANDS
            yield number.at_most(count - 1), (number < count) & (self._rank % STRANDS).equals(0)

    def barrier(self) -> None:
        self.code.barrier()

    def fold_strands(self, whole: IrValue, term: Term) -> IrValue:
        """A thread is a strand, and each half of a warp comes to the whole sum."""
        code = self.code
        strand = code.variable(code.filled(0, None, F64))
        with code.loop(code.thread % STRANDS, whole, STRANDS * TERMS_AT_ONCE) as first:
            indices = [first + STRANDS * number for number in range(TERMS_AT_ONCE)]
            # A strand is never -0, so adding 0 past the end changes no bit.
            terms = [(at < whole).choose(term(at.at_most(whole - 1), None), 0) for at in indices]
            for each in terms:
                strand.value += each.cast("fpext", F64)
        total, half = strand.value, STRANDS // 2
        while half:
            total += code.from_lane(total, code.thread ^ half)
            half //= 2
        return total

    def weights_of(
        self, panels: MemoryArray, inputs: IrValue, output: IrValue
    ) -> Callable[[IrValue], IrValue]:
        return partial(weight_at, panels, inputs, output)

    def move(self, source: MemoryArray, destination: MemoryArray, size: IrValue) -> None:
        is_aligned = ((source.address | destination.address) & (4 * self.lanes - 1)).equals(0)
        whole = is_aligned.choose(size - size % self.lanes, 0)
        for index in self.vectors(whole):
            destination.store(index, source.load(index, self.lanes))
        for index in self.indices(whole, size):
            destination.store(index, source.load(index))
