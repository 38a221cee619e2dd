"""The row operators on a CPU, where one thread takes a row, and what scores and samples logits."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from replaycert.kernels import elementary
from replaycert.kernels.cpu.code import CpuCode, Module
from replaycert.kernels.program import PADDING
from replaycert.kernels.rows import OPERATORS, STRANDS, Operator, Team, Term, round_result
from replaycert.kernels.tables import LoadedRow, instruction_at
from replaycert.kernels.tape import KINDS
from replaycert.kernels.values import F32, F64, IrOperand, IrValue, MemoryArray


def define(module: Module) -> Any:
    """`run(row, instruction)`. It also exports `logsumexp`, `exponentials` and `gumbel`."""

    def compiled(operator: Operator) -> Any:
        return module.function(
            lambda code, row, op: operator(_OneThread(code), LoadedRow(row), instruction_at(op))
        )

    functions = {KINDS[kind]: compiled(operator) for kind, operator in OPERATORS.items()}

    def run(code: CpuCode, row: IrValue, address: IrValue) -> None:
        op = instruction_at(address)
        for kind in code.cases(op.kind, functions):
            code.call(functions[kind], row, address)
        round_result(_OneThread(code), LoadedRow(row), op)

    module.function(_logsumexp, "logsumexp")
    module.function(_exp, "exponentials")
    module.function(_gumbel, "gumbel")
    return module.function(run)


class _OneThread(Team):
    def __init__(self, code: CpuCode) -> None:
        self.code, self.lanes = code, code.target.lanes

    def indices(self, start: IrOperand, stop: IrValue, step: int = 1) -> Iterator[IrValue]:
        with self.code.loop(start, stop, step) as index:
            yield index

    def spans(self, start: IrOperand, stop: IrValue) -> Iterator[tuple[IrValue, int | None]]:
        return self.code.spans(start, stop)

    def owns(self, index: IrOperand) -> None:
        return None

    def parts(self, count: IrValue) -> Iterator[tuple[IrValue, Team]]:
        return ((number, self) for number in self.indices(0, count))

    def sums(self, count: IrValue) -> Iterator[tuple[IrValue, None]]:
        return ((number, None) for number in self.indices(0, count))

    def barrier(self) -> None:
        """It has nobody to wait for."""

    def fold_strands(self, whole: IrValue, term: Term) -> IrValue:
        strands = self.code.variable(self.code.filled(0, STRANDS, F64))
        with self.code.loop(0, whole, STRANDS) as index:
            strands.value += term(index, STRANDS).cast("fpext", F64)
        return strands.value.folded(IrValue.__add__)

    def weights_of(
        self, panels: MemoryArray, inputs: IrValue, output: IrValue
    ) -> Callable[[IrValue], IrValue]:
        lanes = self.lanes
        start = output // (2 * lanes) * inputs.parts(PADDING) * PADDING * (2 * lanes)
        place = output % (2 * lanes)
        within = place % lanes * 2 + place // lanes if panels.element == "bf16" else place
        return lambda index: panels.at(start + within).load(index * (2 * lanes))


def _logsumexp(
    code: CpuCode, x: IrValue, rows: IrValue, stride: IrValue, width: IrValue, out: IrValue
) -> None:
    with code.standard_rounding(), code.loop(0, rows) as row:
        numbers = MemoryArray(x, "fp32").at(row * stride)
        largest = _row_max(code, numbers, width)
        total = _OneThread(code).wide_sum(
            width, lambda *at: elementary.exp(numbers.load(*at) - largest)
        )
        result = largest.cast("fpext", F64) + elementary.log(total)
        MemoryArray(out, "fp32").store(row, result.cast("fptrunc", F32))


def _exp(code: CpuCode, x: IrValue, size: IrValue, out: IrValue) -> None:
    with code.standard_rounding():
        for index, lanes in code.spans(0, size):
            MemoryArray(out, "fp32").store(
                index, elementary.exp(MemoryArray(x, "fp32").load(index, lanes))
            )


def _gumbel(code: CpuCode, bits: IrValue, size: IrValue, out: IrValue) -> None:
    with code.standard_rounding():
        for index, lanes in code.spans(0, size):
            drawn = MemoryArray(bits, "int32").load(index, lanes)
            MemoryArray(out, "fp32").store(index, elementary.gumbel(drawn))


def _row_max(code: CpuCode, row: MemoryArray, width: IrValue) -> IrValue:
    strands = code.variable(code.filled(-math.inf, STRANDS))
    whole = width - width % STRANDS
    with code.loop(0, whole, STRANDS) as index:
        strands.value = strands.value.at_least(row.load(index, STRANDS))
    largest = code.variable(strands.value.folded(IrValue.at_least))
    with code.loop(whole, width) as index:
        largest.value = largest.value.at_least(row.load(index))
    return largest.value
