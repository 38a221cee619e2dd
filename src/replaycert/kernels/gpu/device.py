"""What a pass asks of a GPU. The CUDA driver and the emulator each provide it."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

WARP = 32
MOST_THREADS = 1024
MOST_SHARED_BYTES = 99 * 1024
"""What every card of compute capability 8.0 or later can give one block."""
MOST_BLOCKS = 2**31 - 1, 65535
"""Along a grid's x, and its y."""
USE_STOCK = "REPLAYCERT_MATMUL=stock runs on torch's own kernels, but not portably"


class DeviceFault(RuntimeError):
    """A kernel or its caller did what a card does not allow."""


class Kernel(NamedTuple):
    """A device compiles it at its first launch."""

    name: str
    body: Callable[..., None]
    """Takes a `GpuCode`, and then the launch's arguments: each a 64-bit integer or an address."""
    threads: int
    """In a block. They fill whole warps."""
    shared_bytes: int = 0
    """Dynamic shared memory, for each block."""

    @property
    def argument_count(self) -> int:
        return len(inspect.signature(self.body).parameters) - 1


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int]
    """Blocks along x and y."""
    arguments: tuple[int, ...]


class Graph(Protocol):
    """Launches that were recorded, with their grids and arguments. Dropping it frees it."""

    def replay(self) -> None: ...


class Device(Hashable, Protocol):
    """Its calls take effect in the order that they are made. Any thread may make them."""

    @property
    def name(self) -> str: ...

    def total_bytes(self) -> int: ...

    def free_bytes(self) -> int: ...

    def allocate(self, size: int) -> int:
        """The address of so many bytes, not cleared. Raises MemoryError if there is no room."""

    def free(self, address: int) -> None: ...

    def upload(self, address: int, array: np.ndarray) -> None:
        """The array is contiguous, and may be changed as soon as this returns."""

    def download(self, address: int, array: np.ndarray) -> None:
        """Fills a contiguous array, once all earlier calls have taken effect."""

    def clear(self, address: int, size: int) -> None: ...

    def launch(self, launch: Launch) -> None: ...

    def record(self, launches: Sequence[Launch]) -> Graph:
        """It runs none of them."""
