"""A GPU on the CPU: it runs the kernels' own IR, and refuses what a card would get wrong.

Its addresses are not the host's, every allocation has exact bounds, and memory starts as NaN.
"""

import ctypes
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding
from numpy.typing import NDArray

from replaycert.kernels import disk_cache
from replaycert.kernels.cpu import compiler
from replaycert.kernels.cpu.library import address_of, aligned
from replaycert.kernels.cpu.target import Target, chosen_target
from replaycert.kernels.gpu.device import (
    MOST_BLOCKS,
    MOST_SHARED_BYTES,
    MOST_THREADS,
    WARP,
    DeviceFault,
    Graph,
    Kernel,
    Launch,
)
from replaycert.kernels.gpu.emulated_code import (
    FIRST_ALLOCATION,
    FRAME_BYTES,
    MOST_ALLOCATIONS,
    MOST_COPIES,
    OFFSET_BITS,
    AsyncCopy,
    EmulatedThread,
    EmulatorState,
    Fault,
    emulated,
)


class Emulator:
    name = "emulator"

    def __init__(self, capacity: int = 2**30) -> None:
        self._target, self._free_bytes = chosen_target(), capacity
        self._capacity = capacity
        self._memory: dict[int, NDArray[np.uint8]] = {}
        self._allocations = np.zeros((MOST_ALLOCATIONS, 2), np.int64)
        # A number is taken again as late as can be, so that a stale address is refused.
        self._next_number = 0
        self._parts: list[np.ndarray] = [
            aligned(MOST_SHARED_BYTES),
            aligned((MOST_THREADS + 16) * FRAME_BYTES),
            aligned(MOST_THREADS * 8 * len(EmulatedThread._fields)),
            aligned(MOST_THREADS * MOST_COPIES * 8 * len(AsyncCopy._fields)),
            np.zeros(1024, np.uint8),
        ]
        self._lock = threading.RLock()  # the collector may free memory during any call
        self.launches = 0

    def total_bytes(self) -> int:
        return self._capacity

    def free_bytes(self) -> int:
        return self._free_bytes

    def allocate(self, size: int) -> int:
        if size <= 0:
            raise DeviceFault(f"an allocation of {size} bytes")
        with self._lock:
            is_full = len(self._memory) == MOST_ALLOCATIONS
            if is_full or size > min(self._free_bytes, 2**OFFSET_BITS):
                raise MemoryError(f"the emulator has no room for {size} bytes")
            while self._next_number in self._memory:
                self._next_number = (self._next_number + 1) % MOST_ALLOCATIONS
            number = self._next_number
            self._next_number = (number + 1) % MOST_ALLOCATIONS
            self._memory[number] = memory = np.full(size, 0xFF, np.uint8)
            self._allocations[number] = address_of(memory), size
            self._free_bytes -= size
        return (FIRST_ALLOCATION + number) << OFFSET_BITS

    def free(self, address: int) -> None:
        number, offset = _split(address)
        with self._lock:
            if offset or number not in self._memory:
                raise DeviceFault(f"{address:#x} is not an allocation")
            self._allocations[number] = 0
            self._free_bytes += len(self._memory.pop(number))

    def upload(self, address: int, array: np.ndarray) -> None:
        self._bytes_at(address, array.nbytes)[:] = _bytes_of(array)

    def download(self, address: int, array: np.ndarray) -> None:
        _bytes_of(array)[:] = self._bytes_at(address, array.nbytes)

    def clear(self, address: int, size: int) -> None:
        self._bytes_at(address, size)[:] = 0

    def launch(self, launch: Launch) -> None:
        kernel, grid, arguments = launch
        if not all(0 < count <= most for count, most in zip(grid, MOST_BLOCKS, strict=True)):
            raise DeviceFault(f"{kernel.name}: a grid of {grid}")
        with self._lock:
            _, run, count = _loaded(kernel, self._target)
            if len(arguments) != count:
                raise DeviceFault(f"{kernel.name}: {len(arguments)} arguments for {count}")
            self.launches += 1
            # Passes repeat, so the plain count would give a kernel the same order each time.
            turn = self.launches.bit_count()
            places = map(address_of, [self._allocations, *self._parts])
            state = np.array(EmulatorState(*places)._replace(turn=turn), np.int64)
            run(address_of(state), *grid, *arguments)
        after = EmulatorState(*state.tolist())
        if after.fault:
            what = Fault(after.fault).name.lower().replace("_", " ")
            raise DeviceFault(f"{kernel.name}: {what}, at {after.fault_address:#x}")

    def record(self, launches: Sequence[Launch]) -> Graph:
        return _EmulatedGraph(self, tuple(launches))

    def _bytes_at(self, address: int, size: int) -> NDArray[np.uint8]:
        number, offset = _split(address)
        with self._lock:
            memory = self._memory.get(number)
        if memory is None or offset + size > len(memory):
            raise DeviceFault(f"{size} bytes at {address:#x} are outside global memory")
        return memory[offset : offset + size]


class _EmulatedGraph(NamedTuple):
    device: Emulator
    launches: tuple[Launch, ...]

    def replay(self) -> None:
        for launch in self.launches:
            self.device.launch(launch)


def _split(address: int) -> tuple[int, int]:
    number, offset = divmod(int(address), 2**OFFSET_BITS)
    return number - FIRST_ALLOCATION, offset


def _bytes_of(array: np.ndarray) -> NDArray[np.uint8]:
    if not array.flags.c_contiguous:
        raise DeviceFault("an array that is not contiguous")
    return array.reshape(-1).view(np.uint8)


@cache
def _loaded(kernel: Kernel, target: Target) -> tuple[Any, Any, int]:
    """The engine that holds its code, its entry, and how many arguments it takes."""
    has_whole_warps = kernel.threads in range(WARP, MOST_THREADS + 1, WARP)
    if not has_whole_warps or kernel.shared_bytes > MOST_SHARED_BYTES:
        raise DeviceFault(
            f"{kernel.name}: a block of {kernel.threads} threads and {kernel.shared_bytes} bytes"
        )
    module, machine = emulated(kernel, target), compiler.machine_for(target)
    key = str(module), target, machine.triple, binding.llvm_version_info
    code = disk_cache.made(
        "emulated", key, lambda: bytes(machine.emit_object(compiler.optimized(module, machine)))
    )
    engine = compiler.linked(code, target)
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (3 + kernel.argument_count))
    return engine, signature(engine.get_function_address("launch")), kernel.argument_count
