"""The compiled kernels of this process, and the calls into them. Each lets go of the GIL."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from replaycert.kernels import records
from replaycert.kernels.cpu import compiler
from replaycert.kernels.cpu.target import STANDARD_FLAGS, Target, chosen_target
from replaycert.kernels.program import Program, padded
from replaycert.kernels.records import SLOTS, Space
from replaycert.kernels.tape import Tape, Weights

VERSION = 1
"""Of the arithmetic. Certificates name this, so any change to a bit needs a new one."""
ALIGNMENT = 64

_LOADING = threading.Lock()


def aligned(size: int) -> NDArray[np.uint8]:
    """So many bytes, not cleared, that begin a cache line."""
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -address_of(memory) % ALIGNMENT
    return memory[start : start + size]


def address_of(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])


class Workspace:
    """Memory that one pass after another uses."""

    def __init__(self) -> None:
        self._parts: dict[str, NDArray[np.uint8]] = {}

    def take(self, name: str, size: int) -> NDArray[np.uint8]:
        if name not in self._parts or len(self._parts[name]) < size:
            self._parts[name] = aligned(size)
        return self._parts[name][:size]


class CpuLibrary:
    """Its kernels keep no state, so any threads may call them at once."""

    def __init__(self, target: Target) -> None:
        self.target = target
        # Torch's own threads spin between operators, so a second pool would fight them for cores.
        start_threads = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
        self._has_threads = start_threads is not None
        symbols = {"GOMP_parallel": start_threads, "sched_yield": ctypes.CDLL(None).sched_yield}
        # With one thread the first is never called, but the linker wants some address.
        addresses = {
            n: ctypes.cast(each or 1, ctypes.c_void_p).value or 1 for n, each in symbols.items()
        }
        self._engine = compiler.load(target, addresses)
        os.register_at_fork(after_in_child=self._lose_threads)
        self._run_pass, self._logsumexp = self._bind("run_pass", 1), self._bind("logsumexp", 5)
        self._exp, self._gumbel = self._bind("exponentials", 3), self._bind("gumbel", 3)
        self._swap_flags = self._bind("swap_flags", 1)
        self.fill_panels = self._bind("fill_panels", 4)

    def run(self, rows: NDArray[np.int64], tape: Tape, threads: int, workspace: Workspace) -> None:
        """One pass over a table of `records.RowRecord`, whose tapes all have this one's stages."""
        threads = threads if self._has_threads else 1
        counters = workspace.take(
            "counters", 8 * records.COUNTER_WORDS * (len(tape.stage_ends) + 1)
        )
        counters[:] = 0
        blocks = int(rows[:, records.COLUMN.block_count].max())
        scratch = _scratch_bytes(len(rows), blocks, tape.widest_head)
        given = records.PassRecord(
            rows=address_of(rows),
            row_count=len(rows),
            stages=len(tape.stage_ends),
            threads=threads,
            counters=address_of(counters),
            targets=address_of(workspace.take("targets", 8 * len(rows))),
            tiles=address_of(workspace.take("tiles", 4 * len(rows) * tape.widest_product)),
            scratch=address_of(workspace.take("threads", threads * scratch)),
            scratch_bytes=scratch,
        )
        table = np.array(given, np.int64)
        self._run_pass(address_of(table))

    def apply(
        self,
        program: Program,
        weights: Sequence[Weights] = (),
        given: tuple[int, NDArray[np.float32]] | None = None,
    ) -> NDArray[np.float32]:
        """A program with no attention: [rows, its result]. It is `given` one value of each row."""
        value, numbers = given or (None, np.zeros((1, 0), np.float32))
        tape = Tape(program, weights, saves=frozenset(() if value is None else [value]))
        memory = {
            space: np.zeros((len(numbers), tape.bytes[space] // 4), np.float32)
            for space in (Space.SCRATCH, Space.SAVED, Space.RESULT)
        }
        memory[Space.SAVED][:, : numbers.shape[1]] = numbers
        places = address_of(tape.instructions), address_of(tape.stage_ends)
        row = records.RowRecord(
            0, address_of(tape.constants), 0, 0, *places, 0, 0, len(program.ops)
        )
        rows = np.array([row] * len(numbers), np.int64)
        for space, each in memory.items():
            rows[:, space] = address_of(each) + np.arange(len(rows)) * tape.bytes[space]
        self.run(rows, tape, torch.get_num_threads() if weights else 1, Workspace())
        return memory[Space.RESULT][:, : program.sizes[program.result]]

    def logsumexp(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """[rows, width] -> [rows]"""
        if logits.strides[1] != 4 or logits.dtype != np.float32:
            logits = np.ascontiguousarray(logits, np.float32)
        (rows, width), out = logits.shape, np.empty(len(logits), np.float32)
        self._logsumexp(address_of(logits), rows, logits.strides[0] // 4, width, address_of(out))
        return out

    def exp(self, numbers: NDArray[np.float32]) -> NDArray[np.float32]:
        return _each(self._exp, np.ascontiguousarray(numbers, np.float32))

    def gumbel(self, bits: NDArray[np.uint32]) -> NDArray[np.float32]:
        """Standard Gumbel noise, from uniform bits."""
        return _each(self._gumbel, np.ascontiguousarray(bits, np.uint32))

    @contextmanager
    def standard_rounding(self) -> Iterator[None]:
        """Undo `torch.set_flush_denormal` and its like on this thread, for a while."""
        flags = np.array([STANDARD_FLAGS[self.target.architecture]], np.int64)
        self._swap_flags(address_of(flags))
        try:
            yield
        finally:
            self._swap_flags(address_of(flags))

    def _bind(self, name: str, arguments: int) -> Callable[..., None]:
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arguments)
        return signature(self._engine.get_function_address(name))

    def _lose_threads(self) -> None:
        """A forked child would wait for ever on its parent's pool."""
        self._has_threads = False


def library() -> CpuLibrary:
    with _LOADING:
        return _library_for(chosen_target())


@cache
def _library_for(target: Target) -> CpuLibrary:
    return CpuLibrary(target)


def _each(kernel: Callable[..., None], given: np.ndarray) -> NDArray[np.float32]:
    out = np.empty(given.shape, np.float32)
    kernel(address_of(given), given.size, address_of(out))
    return out


def _scratch_bytes(rows: int, blocks: int, width: int) -> int:
    """For one thread: the interpreter's three lists of rows, and then attention's tile."""
    numbers = (2 * (blocks + 2) + 1) * records.MOST_QUERIES * SLOTS + 2 * SLOTS * padded(width)
    return ALIGNMENT * (-(-(24 * rows + 8 * blocks + 4 * numbers) // ALIGNMENT) + 8)
