"""Attention on tensors, and its gradient."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from replaycert.kernels.library import ELEMENTS, Library, fp32_bits
from replaycert.kernels.native import attention as native
from replaycert.kernels.native import attention_gradient


class Visibility:
    """Which columns each row sees. The layers of a pass share one."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask  # bool [rows, columns]
        self._by_lane: dict[tuple[int, int], Tensor] = {}

    def by_lane(self, lanes: int, group: int) -> Tensor:
        """int32 [blocks of queries, columns], with a bit for each lane that sees the column."""
        if (lanes, group) not in self._by_lane:
            rows, columns = self.mask.shape
            queries = torch.arange(rows * group)
            bits = self.mask[queries // group].int() << (queries % lanes).int()[:, None]
            blocks = torch.zeros(-(-len(queries) // lanes), columns, dtype=torch.int32)
            self._by_lane[lanes, group] = blocks.index_add_(0, queries // lanes, bits)
        return self._by_lane[lanes, group]


class Scoring(NamedTuple):
    visibility: Visibility
    scale: float
    soft_cap: float | None


def attend(
    library: Library, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
) -> Tensor:
    """Each is [batch, its heads, its tokens, width]. The result is [batch, rows, heads, width]."""
    if queries.requires_grad or keys.requires_grad or values.requires_grad:
        result: Tensor = _Attention.apply(queries, keys, values, library, scoring)  # type: ignore[no-untyped-call]
        return result
    return _attend(library, queries, keys, values, scoring)


def _attend(
    library: Library, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
) -> Tensor:
    queries, keys, values = _checked(queries, keys, values, scoring)
    batch, heads, rows, key_width = queries.shape
    _, key_heads, columns, value_width = values.shape
    lanes = library.target.lanes
    out = queries.new_empty((batch, rows, heads, value_width))
    words = native.scratch_size(lanes, columns, key_width, value_width)
    shape = _shape(library, (queries, keys, values), out, scoring, words)
    tasks = batch * key_heads * -(-rows * (heads // key_heads) // lanes)
    kernel = f"attention_{ELEMENTS[queries.dtype]}"
    library.call(kernel, tasks, library.threads(), shape.buffer_info()[0])
    return out


def _pull_back(
    library: Library, gradient: Tensor, operands: Sequence[Tensor], scoring: Scoring
) -> list[Tensor]:
    """The gradients of the queries, the keys and the values."""
    queries, keys, values = operands = _checked(operands[0], operands[1], operands[2], scoring)
    gradient, sizes = gradient.contiguous(), [each.numel() for each in operands]
    batch, key_heads, columns, _ = keys.shape
    shape = _shape(library, operands, gradient, scoring, attention_gradient.scratch_size(columns))
    found = torch.zeros(sum(sizes), dtype=torch.float32)
    addresses = [found.data_ptr() + 4 * start for start in accumulate(sizes[:-1], initial=0)]
    kernel = f"attention_gradient_{ELEMENTS[queries.dtype]}"
    library.call(kernel, batch * key_heads, library.threads(), shape.buffer_info()[0], *addresses)
    parts = found.to(values.dtype).split(sizes)
    return [part.view(operand.shape) for part, operand in zip(parts, operands, strict=True)]


def _checked(
    queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
) -> tuple[Tensor, Tensor, Tensor]:
    batch, heads, rows, key_width = queries.shape
    _, key_heads, columns, _ = values.shape
    fits = (
        keys.shape == (batch, key_heads, columns, key_width)
        and values.shape[0] == batch
        and heads % key_heads == 0
        and scoring.visibility.mask.shape == (rows, columns)
        and queries.dtype == keys.dtype == values.dtype
    )
    if not fits:
        raise ValueError("the queries, keys, values and mask do not fit one another")
    if queries.stride(3) == keys.stride(3) == values.stride(3) == 1:
        return queries, keys, values
    return queries.contiguous(), keys.contiguous(), values.contiguous()


def _shape(
    library: Library, operands: Sequence[Tensor], out: Tensor, scoring: Scoring, words: int
) -> "array[int]":
    """`words` is the scratch that each thread needs."""
    queries, keys, values = operands
    _, heads, rows, key_width = queries.shape
    _, key_heads, columns, value_width = values.shape
    group = heads // key_heads
    shape = native.Shape._make(
        (
            *_located(queries),
            *_located(keys),
            *_located(values),
            out.data_ptr(),
            scoring.visibility.by_lane(library.target.lanes, group).data_ptr(),
            library.scratch(library.threads() * words),
            words,
            rows,
            columns,
            key_heads,
            group,
            key_width,
            value_width,
            fp32_bits(scoring.scale),
            fp32_bits(scoring.soft_cap or 0),
        )
    )
    return array("q", shape)


def _located(tensor: Tensor) -> tuple[int, ...]:
    return tensor.data_ptr(), *tensor.stride()[:3]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, library: Library, scoring: Scoring
    ) -> Tensor:
        ctx.save_for_backward(queries, keys, values)
        ctx.library, ctx.scoring = library, scoring
        return _attend(library, queries, keys, values, scoring)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *_pull_back(ctx.library, gradient, ctx.saved_tensors, ctx.scoring), None, None
