"""Where the portable back end's memory lies and its passes run: this CPU, or a GPU."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from replaycert.engine.rows import Integers
from replaycert.kernels.cpu.library import CpuLibrary, Workspace, address_of, aligned
from replaycert.kernels.tape import Tape

Memory = Any
"""Bytes that outlive a pass, in a platform's own type. They are freed with their last holder."""


class Staging(Protocol):
    """Gives one pass's arrays the addresses at which its kernels find them. Each is contiguous."""

    def to_read(self, array: np.ndarray) -> int: ...

    def to_fill(self, array: np.ndarray) -> int:
        """The pass fills it."""

    def to_add_to(self, array: np.ndarray) -> int:
        """The pass adds to each number, or sets one that is still zero."""

    def scratch(self, size: int, is_cleared: bool) -> int:
        """So many bytes for the rows' values. A pass asks once."""


class Platform(Protocol):
    is_host: bool
    """Whether its memory is NumPy's arrays."""
    pass_scale: int
    """How many times a CPU's rows it takes to fill a pass."""

    def allocate(self, size: int) -> Memory:
        """Not cleared."""

    def keep(self, array: np.ndarray) -> Memory:
        """A table that many passes read."""

    def address(self, memory: Memory) -> int: ...

    def clear(self, memory: Memory) -> None: ...

    def read(self, memory: Memory) -> NDArray[np.uint8]: ...

    def run(self, rows_in: Callable[[Staging], Integers], tape: Tape, threads: int) -> None:
        """One pass over a table of `records.Row`, which it may ask for more than once."""


class CpuPlatform:
    """Nothing is copied, since the kernels read the arrays where they are."""

    is_host = True
    pass_scale = 1

    def __init__(self, library: CpuLibrary) -> None:
        self._library, self._workspace = library, Workspace()

    def allocate(self, size: int) -> Memory:
        return aligned(size)

    def keep(self, array: np.ndarray) -> Memory:
        return array

    def address(self, memory: Memory) -> int:
        return address_of(memory)

    def clear(self, memory: Memory) -> None:
        memory[:] = 0

    def read(self, memory: Memory) -> NDArray[np.uint8]:
        found: NDArray[np.uint8] = memory.reshape(-1).view(np.uint8)
        return found

    def run(self, rows_in: Callable[[Staging], Integers], tape: Tape, threads: int) -> None:
        staging = _InPlace(self._workspace)
        self._library.run(rows_in(staging), tape, threads, self._workspace)


class _InPlace:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._held: list[np.ndarray] = []

    def to_read(self, array: np.ndarray) -> int:
        self._held.append(array)
        return address_of(array)

    to_fill = to_add_to = to_read

    def scratch(self, size: int, is_cleared: bool) -> int:
        memory = self._workspace.take("rows", size)
        if is_cleared:
            memory[:] = 0
        return address_of(memory)
