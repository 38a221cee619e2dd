"""A weight matrix in the kernels' own layout. One copy serves both precisions and the gradient."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

from replaycert.kernels.library import ELEMENTS, Library
from replaycert.kernels.native.matmul import PADDING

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


def to_panels(library: Library, weight: Tensor, dtype: torch.dtype, arena: Arena) -> Tensor:
    """[outputs, inputs] -> [panels, padded inputs, a panel's outputs]"""
    outputs, inputs = weight.shape
    width, lanes = library.target.panel, library.target.lanes
    padded = _padded(inputs)
    panels = arena.take((_padded(outputs) // width, padded, width), dtype)  # zeros at first
    for first in range(0, outputs, PANELS_AT_ONCE * width):
        part = weight[first : first + PANELS_AT_ONCE * width].to(dtype)
        if len(part) % width:
            part = torch.nn.functional.pad(part, (0, 0, 0, -len(part) % width))
        halves = part.unflatten(0, (-1, 2, lanes))  # [panels, half, lane, input]
        filled = panels[first // width :][: len(halves), :inputs]
        if dtype == torch.bfloat16:
            filled.unflatten(2, (lanes, 2)).copy_(halves.permute(0, 3, 2, 1))
        else:
            filled.unflatten(2, (2, lanes)).copy_(halves.permute(0, 3, 1, 2))
    return panels


def gather(panels: Tensor, ids: Tensor, inputs: int) -> Tensor:
    """The matrix's rows for some outputs, as an embedding gives them: [...] -> [..., inputs]"""
    width = panels.shape[2]
    place = ids % width
    if panels.dtype == torch.bfloat16:
        # Outputs j and j + lanes stand side by side.
        place = place % (width // 2) * 2 + place // (width // 2)
    return panels[ids // width, :inputs, place]


def linear(
    library: Library, rows: Tensor, panels: Tensor, outputs: int, bias: Tensor | None
) -> Tensor:
    """[..., inputs] -> [..., outputs]. The bias is of the rows' type."""
    rows = rows.contiguous()
    *leading, inputs = rows.shape
    padded = panels.shape[1]
    if not padded - PADDING < inputs <= padded:
        raise ValueError(f"rows of {inputs} numbers do not fit this matrix")
    count = rows.numel() // inputs
    out = rows.new_empty((*leading, outputs))
    if count:
        library.call(
            f"linear_{ELEMENTS[rows.dtype]}_{ELEMENTS[panels.dtype]}",
            library.threads(),
            rows.data_ptr(),
            count,
            inputs,
            panels.data_ptr(),
            outputs,
            0 if bias is None else bias.data_ptr(),
            out.data_ptr(),
            library.scratch(count * padded),
        )
    return out


def pull_back(library: Library, gradient: Tensor, bf16_panels: Tensor, inputs: int) -> Tensor:
    """[..., outputs] -> [..., inputs]"""
    gradient = gradient.contiguous()
    *leading, outputs = gradient.shape
    count, threads = gradient.numel() // outputs, library.threads()
    out = gradient.new_empty((*leading, inputs))
    if count:
        library.call(
            f"pull_back_{ELEMENTS[gradient.dtype]}",
            threads,
            gradient.data_ptr(),
            count,
            outputs,
            bf16_panels.data_ptr(),
            inputs,
            out.data_ptr(),
            library.scratch(count * (_padded(outputs) + _padded(inputs))),
        )
    return out


def _padded(size: int) -> int:
    return size + -size % PADDING
