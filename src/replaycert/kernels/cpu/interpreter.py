"""A whole pass as one call. Every thread walks the stages, and takes whatever tasks are left.

A stage is some operators that take a row at a time, and then one that takes all the rows together.
Threads wait for tasks to be done, and not for each other, so one that has lost its core while it
held no task holds nobody up.
"""

from typing import Any, NamedTuple

from replaycert.kernels import records
from replaycert.kernels.cpu import attention, attention_gradient, matmul, rows
from replaycert.kernels.cpu.code import CpuCode, Module
from replaycert.kernels.cpu.matmul import RowTiles
from replaycert.kernels.program import OpKind
from replaycert.kernels.tables import LoadedRecord, LoadedRow
from replaycert.kernels.tape import KINDS
from replaycert.kernels.values import IrValue, MemoryArray


class _StageKernels(NamedTuple):
    of_row: Any
    pack: Any
    products: dict[OpKind, matmul.MatmulKernel]
    attentions: dict[OpKind, Any]


def define(module: Module) -> None:
    """Exports `run_pass(address)`, and `swap_flags(address)` for the caller's own arithmetic."""
    weigh = attention.define_weights(module)
    kernels = _StageKernels(
        of_row=rows.define(module),
        pack=module.function(matmul.pack_row),
        products=matmul.define(module),
        attentions={
            "attention": attention.define(module, weigh),
            "attention_gradient": attention_gradient.define(module, weigh),
        },
    )

    def work(code: CpuCode, address: IrValue) -> None:
        given = LoadedRecord(records.PassRecord, address)
        with code.standard_rounding():
            counters = MemoryArray(given.counters, "int64")
            scratch = given.scratch + code.take_next(counters) * given.scratch_bytes
            with code.loop(0, given.stages) as number:
                own = counters.at((number + 1) * records.COUNTER_WORDS)
                _StageRunner(code, kernels, given, number, scratch).run(own)

    worker = module.function(work)

    def run_pass(code: CpuCode, address: IrValue) -> None:
        code.on_threads(worker, address, LoadedRecord(records.PassRecord, address).threads)

    def swap_flags(code: CpuCode, slot: IrValue) -> None:
        flags = MemoryArray(slot, "int64")
        flags.store(0, code.swap_flags(flags.load()))

    module.function(run_pass, "run_pass")
    module.function(swap_flags, "swap_flags")


class _StageRunner:
    def __init__(
        self,
        code: CpuCode,
        kernels: _StageKernels,
        given: LoadedRecord,
        number: IrValue,
        scratch: IrValue,
    ) -> None:
        self.code, self.kernels, self.given, self.number = code, kernels, given, number
        count = given.row_count
        self.together = _List(code, MemoryArray(scratch, "int64"))
        """The rows that run its last operator."""
        self.others = _List(code, self.together.items.at(count))
        self.leaders = _List(code, self.others.items.at(count))
        self.scratch = self.together.items.at((count * 3).parts(8) * 8).address

    def run(self, counters: MemoryArray) -> None:
        code = self.code
        self._sort_rows()
        tiles = RowTiles.of(code, self.together.size)
        with code.shared_loop(counters, tiles.number + self.others.size) as task:
            with code.when(task < tiles.number):
                self._run_tile(*tiles.span(task))
            with code.when(task > tiles.number - 1):
                self._run_row(self.others.row(task - tiles.number))
        with code.when(self.together.size > 0):
            self._run_together(counters.at(records.COUNTER_WORDS // 2))

    def _sort_rows(self) -> None:
        code = self.code
        with code.loop(0, self.given.row_count) as index:
            row = LoadedRow(self.given.rows, index)
            begin, end = row.bounds(self.number)
            is_together = row.runs(end)
            with code.when(is_together):
                self.together.add(row)
                with code.when(row.span > 0):
                    self.leaders.add(row)
            has_work = (begin < row.early) | ((row.start < end) & (begin < row.stop))
            with code.when(has_work & is_together.equals(0)):
                self.others.add(row)

    def _run_row(self, row: LoadedRow) -> None:
        code = self.code
        with code.loop(*row.bounds(self.number)) as at, code.when(row.runs(at)):
            code.call(self.kernels.of_row, row.address, row.instruction(at).address)

    def _run_tile(self, first: IrValue, count: IrValue) -> None:
        """One thread takes a whole tile, since its rows share cache lines there."""
        code, given = self.code, self.given
        with code.loop(0, count) as place:
            row = self.together.row(first + place)
            self._run_row(row)
            op = row.instruction(row.bounds(self.number)[1])
            is_forward = op.kind.equals(KINDS["linear"])
            with code.when(is_forward | op.kind.equals(KINDS["linear_gradient"])):
                width = is_forward.choose(op.inputs, op.outputs)
                numbers = row.locate(op.first).address
                code.call(self.kernels.pack, numbers, width, given.tiles, first, count, place)
                MemoryArray(given.targets, "int64").store(first + place, row.locate(op.out).address)

    def _run_together(self, counters: MemoryArray) -> None:
        code, given, count = self.code, self.given, self.together.size
        first = self.together.row(code.integer(0))
        op = first.instruction(first.bounds(self.number)[1])
        for kind, product in self.kernels.products.items():
            with code.when(op.kind.equals(KINDS[kind])):
                tasks = product.count_tasks(code, op, count, given.threads)
                with code.shared_loop(counters, tasks) as task:
                    code.call(product.task, task, given.address, op.address, count)
        for kind, kernel in self.kernels.attentions.items():
            with code.when(op.kind.equals(KINDS[kind])):
                spans = self.leaders.size
                with code.shared_loop(counters, spans * op.heads) as task:
                    leader = self.leaders.row(spans - 1 - task % spans)
                    own = leader.instruction(leader.bounds(self.number)[1])
                    code.call(kernel, leader.address, own.address, task // spans, self.scratch)


class _List:
    """Of rows."""

    def __init__(self, code: CpuCode, items: MemoryArray) -> None:
        self.items = items
        self._size = code.variable(code.integer(0))

    @property
    def size(self) -> IrValue:
        return self._size.value

    def add(self, row: LoadedRow) -> None:
        self.items.store(self.size, row.address)
        self._size.value += 1

    def row(self, index: IrValue) -> LoadedRow:
        return LoadedRow(self.items.load(index))
