"""A GPU as the portable back end's platform. A pass's arrays go up together, and come back so."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from replaycert.engine.platform import Staging
from replaycert.engine.rows import Integers
from replaycert.kernels.cpu.library import Workspace
from replaycert.kernels.gpu.buffer import Buffer
from replaycert.kernels.gpu.device import Device
from replaycert.kernels.gpu.library import GpuLibrary
from replaycert.kernels.tape import Tape

ALIGNMENT = 128
FIRST_BYTES = 2**16


class GpuPlatform:
    is_host = False
    pass_scale = 4

    def __init__(self, device: Device) -> None:
        self._device, self._library = device, GpuLibrary(device)
        self._inputs, self._outputs, self._scratch = (_Area(device) for _ in range(3))
        self._on_host = Workspace()

    def allocate(self, size: int) -> Buffer:
        return Buffer(self._device, size)

    def keep(self, array: np.ndarray) -> Buffer:
        memory = self.allocate(array.nbytes)
        if array.size:
            self._device.upload(memory.address, array)
        return memory

    def address(self, memory: Buffer) -> int:
        return memory.address

    def clear(self, memory: Buffer) -> None:
        self._device.clear(memory.address, memory.size)

    def read(self, memory: Buffer) -> NDArray[np.uint8]:
        found = np.empty(memory.size, np.uint8)
        if memory.size:
            self._device.download(memory.address, found)
        return found

    def run(self, rows_in: Callable[[Staging], Integers], tape: Tape, threads: int) -> None:
        staged, rows = self._stage(rows_in)
        inputs, outputs = staged.inputs, staged.outputs
        if inputs.size:
            sent = self._on_host.take("inputs", inputs.size)
            for array, place in inputs.within(sent):
                place[...] = array
            self._device.upload(inputs.address, sent)
        if staged.totals and outputs.size:
            self._device.clear(outputs.address, outputs.size)
        self._library.run(rows, tape)
        if outputs.size:
            received = self._on_host.take("outputs", outputs.size)
            self._device.download(outputs.address, received)
            for array, place in outputs.within(received):
                array[...] = array + place if id(array) in staged.totals else place

    def _stage(self, rows_in: Callable[[Staging], Integers]) -> tuple["_Staged", Integers]:
        """An area moves when it grows, so a pass that outgrows one is staged again."""
        while True:
            inputs, outputs = _Packing(self._inputs.address), _Packing(self._outputs.address)
            staged = _Staged(inputs, outputs, self._scratch)
            rows = rows_in(staged)
            if inputs.size <= self._inputs.size and outputs.size <= self._outputs.size:
                return staged, rows
            self._inputs.reserve(inputs.size)
            self._outputs.reserve(outputs.size)


class _Area:
    """Memory that one pass after another uses."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._memory: Buffer | None = None
        self.address = self.size = 0

    def reserve(self, size: int) -> None:
        if size > self.size:
            self._memory, self.address, self.size = None, 0, 0  # so that both are never held
            self._memory = Buffer(self.device, max(size + size // 4, FIRST_BYTES))
            self.address, self.size = self._memory.address, self._memory.size


class _Packing:
    """Arrays one after another, from an address on."""

    def __init__(self, address: int) -> None:
        self.address, self.size = address, 0
        self._placed: list[tuple[np.ndarray, int]] = []

    def add(self, array: np.ndarray) -> int:
        start = self.size
        self._placed.append((array, start))
        self.size += array.nbytes + -array.nbytes % ALIGNMENT
        return self.address + start

    def within(self, memory: NDArray[np.uint8]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each array, and its place in a copy of them all."""
        return [
            (array, np.ndarray(array.shape, array.dtype, memory, start))
            for array, start in self._placed
            if array.size
        ]


class _Staged:
    def __init__(self, inputs: _Packing, outputs: _Packing, scratch: _Area) -> None:
        self.inputs, self.outputs, self._scratch = inputs, outputs, scratch
        self.totals: set[int] = set()

    def to_read(self, array: np.ndarray) -> int:
        return self.inputs.add(array)

    def to_fill(self, array: np.ndarray) -> int:
        return self.outputs.add(array)

    def to_add_to(self, array: np.ndarray) -> int:
        self.totals.add(id(array))
        return self.outputs.add(array)

    def scratch(self, size: int, is_cleared: bool) -> int:
        self._scratch.reserve(size)
        if is_cleared and size:
            self._scratch.device.clear(self._scratch.address, size)
        return self._scratch.address
