"""Which rows run each stage's last operator. A kernel lists them at the start of a pass.

The stage's matmul or attention is launched for a bucket of rows, and reads the real ones here.
"""

from typing import NamedTuple

from replaycert.kernels.gpu.code import GpuCode
from replaycert.kernels.gpu.device import Kernel
from replaycert.kernels.tables import LoadedRecord, LoadedRow
from replaycert.kernels.values import IrValue, MemoryArray


class StageRows(NamedTuple):
    size: int
    """How many members it has. That may be 0, and then `instruction` is not set."""
    members: int
    """A `Member` for each, in the order of the pass's rows, so a span's are side by side."""
    instruction: int
    """The first member's. All have the same matrix, but each has a cache of its own precision."""


class Member(NamedTuple):
    row: int
    """The address of its `records.Row`."""
    instruction: int
    first: int
    second: int
    out: int
    """The addresses of the instruction's operands, in this row."""
    leader: int
    """The place among the members of the row that begins its span."""


def _list_members(
    code: GpuCode, count: IrValue, rows: IrValue, stages: IrValue, members: IrValue, room: IrValue
) -> None:
    """Block x lists stage x, in `room` members, and each of its threads places a row.

    `count` is where the number of rows lies.
    """
    total, number = MemoryArray(count, "int64").load(), code.y * code.kernel.threads + code.thread
    stage, listed = (
        LoadedRecord(StageRows, stages, code.x),
        LoadedRecord(Member, members, code.x * room).address,
    )
    with code.when(number < total):
        size, leader = code.variable(code.integer(0)), code.variable(code.integer(0))
        with code.loop(0, number + 1) as index:
            other = LoadedRow(rows, index)
            is_member = other.runs(other.bounds(code.x)[1])
            leader.value = (is_member & (other.span > 0)).choose(size.value, leader.value)
            size.value = is_member.choose(size.value + 1, size.value)
        row = LoadedRow(rows, number)
        _, end = row.bounds(code.x)
        with code.when(row.runs(end)):
            op, member = row.instruction(end), LoadedRecord(Member, listed, size.value - 1)
            member.set("row", row.address)
            member.set("instruction", op.address)
            for operand in ("first", "second", "out"):
                member.set(operand, row.locate(getattr(op, operand)).address)
            member.set("leader", leader.value)
            with code.when(size.value.equals(1)):
                stage.set("instruction", op.address)
        with code.when(number.equals(total - 1)):
            stage.set("size", size.value)
            stage.set("members", listed)


LIST_MEMBERS = Kernel("list_members", _list_members, threads=64)
