"""Weights in the GPU kernels' layout. One copy serves both precisions, lookups and the gradient.

A matrix is kept in panels of 32 outputs, one for each lane of a warp. A panel is cut along its
inputs into pieces of 16 bytes, which a lane reads at once: [panel][piece][output][inputs in a
piece]. A panel stands by itself, so some of a matrix's panels, one after another, are a matrix too.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from replaycert.kernels.program import PADDING, padded
from replaycert.kernels.values import SIZES, Element, IrValue, MemoryArray

PANEL = PADDING
PIECE_BYTES = 16
PANELS_AT_ONCE = 64


def shape_of(weights: Sequence[Tensor]) -> tuple[int, int, int]:
    """How many panels these [outputs, inputs] take, their padded inputs, and a panel's outputs."""
    count = sum(padded(len(weight)) // PANEL for weight in weights)
    return count, padded(weights[0].shape[1]), PANEL


def in_parts(
    weights: Sequence[Tensor], dtype: torch.dtype, when_read: Callable[[Tensor], None] | None = None
) -> Iterator[Tensor]:
    """The matrix's bytes in order, a few panels at a time, so that the host never holds it all."""
    for weight in weights:
        for part in weight.split(PANELS_AT_ONCE * PANEL):
            padding = 0, -part.shape[1] % PADDING, 0, -len(part) % PANEL
            rows = torch.nn.functional.pad(part.to(dtype), padding)
            pieces = rows.reshape(len(rows) // PANEL, PANEL, -1, PIECE_BYTES // dtype.itemsize)
            packed = pieces.transpose(1, 2).clone(memory_format=torch.contiguous_format)
            if when_read:
                when_read(part)
            yield packed.view(-1).view(torch.uint8)


def weight_at(panels: MemoryArray, inputs: IrValue, output: IrValue, index: IrValue) -> IrValue:
    """One weight of a matrix with so many inputs."""
    piece = inputs_in_piece(panels.element)
    start = output // PANEL * inputs.parts(PADDING) * (PADDING * PANEL)
    return panels.load(start + (index // piece * PANEL + output % PANEL) * piece + index % piece)


def inputs_in_piece(element: Element) -> int:
    return PIECE_BYTES // SIZES[element]
