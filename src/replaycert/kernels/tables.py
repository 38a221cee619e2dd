"""A pass's tables, as a kernel reads them."""

from typing import Any

from replaycert.kernels import records
from replaycert.kernels.values import I32, IrOperand, IrValue, MemoryArray


class LoadedRecord:
    """One record in memory. Each attribute is loaded where it is named."""

    def __init__(self, layout: Any, table: IrValue | MemoryArray, index: IrOperand = 0) -> None:
        self._names = layout._fields
        words = (
            table.viewed("int64") if isinstance(table, MemoryArray) else MemoryArray(table, "int64")
        )
        self._record = words.at(words.address.like(index) * len(self._names))
        self.address = self._record.address

    def __getattr__(self, name: str) -> IrValue:
        return self._record.load(self._names.index(name))

    def set(self, name: str, value: IrOperand) -> None:
        self._record.store(self._names.index(name), self.address.like(value))

    def as_float(self, name: str) -> IrValue:
        """A field that holds the bits of an FP32 number."""
        return self.__getattr__(name).cast("trunc", I32).from_bits()


class LoadedRow(LoadedRecord):
    def __init__(self, table: IrValue | MemoryArray, index: IrOperand = 0) -> None:
        super().__init__(records.RowRecord, table, index)

    def instruction(self, at: IrValue) -> LoadedRecord:
        return LoadedRecord(records.Instruction, self.instructions, at)

    def bounds(self, stage: IrValue) -> tuple[IrValue, IrValue]:
        """The stage's first instruction, and its last, which takes all the rows together."""
        ends = MemoryArray(self.stage_ends, "int64")
        earlier = ends.load((stage - 1).at_least(0))
        return (stage > 0).choose(earlier + 1, 0), ends.load(stage)

    def runs(self, at: IrValue) -> IrValue:
        return (at < self.early) | ((at > self.start - 1) & (at < self.stop))

    def locate(self, operand: IrValue) -> MemoryArray:
        space = operand % len(records.Space)
        return MemoryArray(self._record.load(space) + operand - space, "fp32")


def instruction_at(address: IrValue) -> LoadedRecord:
    return LoadedRecord(records.Instruction, address)
