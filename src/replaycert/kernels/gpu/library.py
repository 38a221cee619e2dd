"""A pass on a GPU: for each stage, the row operators and then a matmul or attention, as a graph.

What varies between passes is read from the device's memory, so a graph serves every pass that has
the same stages and about as many rows.
"""

import threading
import weakref
from collections import OrderedDict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaycert.kernels.gpu import attention, attention_gradient, matmul
from replaycert.kernels.gpu.device import Device, Launch
from replaycert.kernels.gpu.rows import RUN_ROWS
from replaycert.kernels.gpu.stage import LIST_MEMBERS, Member, StageRows
from replaycert.kernels.records import COLUMN, Instruction, RowRecord
from replaycert.kernels.tape import KINDS, Tape

KERNELS = LIST_MEMBERS, RUN_ROWS, *matmul.KERNELS, *attention.KERNELS, *attention_gradient.KERNELS
MOST_GRAPHS = 128
ROW_BYTES, STAGE_BYTES, MEMBER_BYTES = (
    8 * len(each._fields) for each in (RowRecord, StageRows, Member)
)
COUNT_BYTES = 16


class GpuLibrary:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._passes: OrderedDict[_PassShape, _CapturedPass] = OrderedDict()
        self._lock = threading.Lock()

    def run(self, rows: NDArray[np.int64], tape: Tape) -> None:
        """One pass over a table of `records.Row`, whose tapes all have this one's stages.

        The table is the host's, and every address in it is the device's. `tape` is its first row's.
        """
        shape = _PassShape(_last_operators(tape), _stages_run(rows, tape), bucket_of(len(rows)))
        with self._lock:
            found = self._passes.pop(shape, None) or _CapturedPass(self.device, shape)
            self._passes[shape] = found
            if len(self._passes) > MOST_GRAPHS:
                self._passes.popitem(last=False)
            found.run(rows)


def bucket_of(count: int) -> int:
    """The least of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on that holds so many rows."""
    step = 1 << max((count - 1).bit_length() - 2, 0)
    return count + -count % step


class _PassShape(NamedTuple):
    """All that a pass's launches depend on."""

    last_operators: bytes
    stages: tuple[int, ...]
    """Those that some row may run."""
    rows: int


class _CapturedPass:
    """A graph, and the tables that its launches name."""

    def __init__(self, device: Device, shape: _PassShape) -> None:
        table = np.frombuffer(shape.last_operators, np.int64).reshape(-1, len(Instruction._fields))
        ops = [Instruction(*fields) for fields in table.tolist()]
        note_bytes = max(attention_gradient.note_bytes(op, shape.rows) for op in ops)
        sizes = shape.rows * ROW_BYTES, len(ops) * STAGE_BYTES, len(ops) * shape.rows * MEMBER_BYTES
        self._device, self._count = device, device.allocate(COUNT_BYTES + sum(sizes) + note_bytes)
        weakref.finalize(self, device.free, self._count).atexit = False
        rows = self._count + COUNT_BYTES
        stages = rows + sizes[0]
        members = stages + sizes[1]
        notes = members + sizes[2]
        grid = len(ops), -(-shape.rows // LIST_MEMBERS.threads)
        launches = [Launch(LIST_MEMBERS, grid, (self._count, rows, stages, members, shape.rows))]
        for number in shape.stages:
            launches.append(Launch(RUN_ROWS, (shape.rows, 1), (self._count, rows, number)))
            launches += _across_rows(ops[number], stages + number * STAGE_BYTES, shape.rows, notes)
        self._graph = device.record(launches)

    def run(self, rows: NDArray[np.int64]) -> None:
        count = np.array([len(rows), 0], np.int64)
        self._device.upload(self._count, np.concatenate([count, rows.ravel()]))
        self._graph.replay()


def _across_rows(op: Instruction, stage: int, rows: int, notes: int) -> list[Launch]:
    if op.kind == KINDS["linear"]:
        return [matmul.linear(op, stage, rows)]
    if op.kind == KINDS["linear_gradient"]:
        return [matmul.linear_gradient(op, stage, rows)]
    if op.kind == KINDS["attention"]:
        return [attention.attention(op, stage, rows)]
    if op.kind == KINDS["attention_gradient"]:
        return attention_gradient.attention_gradient(op, stage, rows, notes)
    return []


def _last_operators(tape: Tape) -> bytes:
    """Without their operands' places, which the kernels read for each row."""
    ops = tape.instructions[tape.stage_ends]
    ops[:, [Instruction._fields.index(name) for name in ("out", "first", "second", "panels")]] = 0
    return ops.tobytes()


def _stages_run(rows: NDArray[np.int64], tape: Tape) -> tuple[int, ...]:
    """A search runs only some blocks. Rows of another tape count their instructions otherwise."""
    ends = tape.stage_ends
    if (rows[:, COLUMN.stage_ends] != rows[0, COLUMN.stage_ends]).any():
        return tuple(range(len(ends)))
    begins = np.append(0, ends[:-1] + 1)
    is_early = begins < rows[:, COLUMN.early].max()
    is_late = (ends >= rows[:, COLUMN.start].min()) & (begins < rows[:, COLUMN.stop].max())
    return tuple(np.flatnonzero(is_early | is_late).tolist())
