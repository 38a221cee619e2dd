"""Weights in the kernels' own layout. One copy serves both precisions and the gradient."""

import mmap
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from replaycert.kernels.cpu.target import Target
from replaycert.kernels.program import padded

ARENA_BYTES = 2**28
PANELS_AT_ONCE = 64


class Arena:
    """Memory for weights, on huge pages where the system has them. Streaming is quicker there."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        if size > len(self._free):
            memory = mmap.mmap(-1, max(size, ARENA_BYTES), flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # not every system has them
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(memory, dtype=torch.uint8)
        taken, self._free = self._free[:size], self._free[size:]
        return taken.view(dtype).view(shape).data  # with a count of writes of its own


def to_panels(
    target: Target, weights: Sequence[Tensor], dtype: torch.dtype, arena: Arena
) -> Tensor:
    """Each is [outputs, inputs], and is padded: -> [panels, padded inputs, a panel's outputs]."""
    counts = [padded(len(weight)) // target.panel for weight in weights]
    panels = arena.take((sum(counts), padded(weights[0].shape[1]), target.panel), dtype)
    for weight, own in zip(weights, panels.split(counts), strict=True):
        _fill(own, weight, target.lanes)  # they are zeros at first
    return panels


def _fill(panels: Tensor, weight: Tensor, lanes: int) -> None:
    (outputs, inputs), width = weight.shape, 2 * lanes
    for first in range(0, outputs, PANELS_AT_ONCE * width):
        part = weight[first : first + PANELS_AT_ONCE * width].to(panels.dtype)
        if len(part) % width:
            part = torch.nn.functional.pad(part, (0, 0, 0, -len(part) % width))
        halves = part.unflatten(0, (-1, 2, lanes))  # [panels, half, lane, input]
        filled = panels[first // width :][: len(halves), :inputs]
        if panels.dtype == torch.bfloat16:
            filled.unflatten(2, (lanes, 2)).copy_(halves.permute(0, 3, 2, 1))
        else:
            filled.unflatten(2, (2, lanes)).copy_(halves.permute(0, 3, 1, 2))
