"""Weights in the kernels' own layout. One copy serves both precisions and the gradient."""

import mmap
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from replaycert.kernels.cpu.library import CpuLibrary
from replaycert.kernels.program import padded

ARENA_BYTES = 2**28
PANELS_AT_ONCE = 64


class Arena:
    """Memory for weights, on huge pages where the system has them. Streaming is quicker there."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)
        self._taking = threading.Lock()

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        with self._taking:
            if size > len(self._free):
                memory = mmap.mmap(-1, max(size, ARENA_BYTES), flags=mmap.MAP_PRIVATE)
                with suppress(AttributeError, OSError):  # not every system has them
                    memory.madvise(mmap.MADV_HUGEPAGE)
                self._free = torch.frombuffer(memory, dtype=torch.uint8)
            taken, self._free = self._free[:size], self._free[size:]
        return taken.view(dtype).view(shape).data  # with a count of writes of its own


def to_panels(
    library: CpuLibrary,
    weights: Sequence[Tensor],
    dtype: torch.dtype,
    arena: Arena,
    when_read: Callable[[Tensor], None] | None = None,
) -> Tensor:
    """Each [outputs, inputs] is padded: -> [panels, padded inputs, a panel's outputs]."""
    width, inputs = library.target.panel, padded(weights[0].shape[1])
    counts = [padded(len(weight)) // width for weight in weights]
    panels = arena.take((sum(counts), inputs, width), dtype)
    for weight, own in zip(weights, panels.split(counts), strict=True):
        parts = weight.split(PANELS_AT_ONCE * width)
        for part, filled in zip(parts, own.split(PANELS_AT_ONCE), strict=False):
            _fill(library, filled, part.to(dtype))
            if when_read:
                when_read(part)
    return panels


def _fill(library: CpuLibrary, panels: Tensor, weights: Tensor) -> None:
    count, inputs, width = panels.shape
    padding = 0, inputs - weights.shape[1], 0, count * width - len(weights)
    rows = (torch.nn.functional.pad(weights, padding) if any(padding) else weights).contiguous()
    if panels.dtype == torch.bfloat16:
        library.fill_panels(rows.data_ptr(), count, inputs, panels.data_ptr())
    else:
        panels.copy_(rows.view(count, width, inputs).transpose(1, 2))
