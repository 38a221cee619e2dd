"""Attention on tensors, and its gradient."""

from array import array
from typing import Any, NamedTuple

import torch
from torch import Tensor

from replaycert.kernels.library import ELEMENTS, Library, fp32_bits
from replaycert.kernels.native.attention import Shape, scratch_size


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
    if not queries.stride(3) == keys.stride(3) == values.stride(3) == 1:
        queries, keys, values = queries.contiguous(), keys.contiguous(), values.contiguous()
    batch, heads, rows, key_width = queries.shape
    _, key_heads, columns, value_width = values.shape
    fits = (
        keys.shape == (batch, key_heads, columns, key_width)
        and len(values) == batch
        and heads % key_heads == 0
        and scoring.visibility.mask.shape == (rows, columns)
        and queries.dtype == keys.dtype == values.dtype
    )
    if not fits:
        raise ValueError("the queries, keys, values and mask do not fit one another")
    lanes, group, threads = library.target.lanes, heads // key_heads, library.threads()
    seen = scoring.visibility.by_lane(lanes, group)
    out = queries.new_empty((batch, rows, heads, value_width))
    words = scratch_size(lanes, columns, key_width, value_width)
    shape = Shape._make(
        (
            *_located(queries),
            *_located(keys),
            *_located(values),
            out.data_ptr(),
            seen.data_ptr(),
            library.scratch(threads * words),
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
    packed, tasks = array("q", shape), batch * key_heads * seen.shape[0]
    library.call(f"attention_{ELEMENTS[queries.dtype]}", tasks, threads, packed.buffer_info()[0])
    return out


def _located(tensor: Tensor) -> tuple[int, ...]:
    return tensor.data_ptr(), *tensor.stride()[:3]


class _Attention(torch.autograd.Function):
    """A gradient only points a finder's way, so torch's own operators compute it."""

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, library: Library, scoring: Scoring
    ) -> Tensor:
        ctx.save_for_backward(queries, keys, values)
        ctx.scoring = scoring
        return _attend(library, queries, keys, values, scoring)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values = (each.float() for each in ctx.saved_tensors)
        scoring: Scoring = ctx.scoring
        batch, heads, rows, _ = queries.shape
        grouped = batch, keys.shape[1], heads // keys.shape[1] * rows, -1
        queries = queries.reshape(grouped) * scoring.scale
        of_result = gradient.float().transpose(1, 2).reshape(grouped)
        scores = queries @ keys.mT  # [batch, key heads, group * rows, columns]
        slope = None
        if scoring.soft_cap:
            squashed = (scores / scoring.soft_cap).tanh()
            scores, slope = squashed * scoring.soft_cap, 1 - squashed.square()
        by_row = scores.view(batch, heads, rows, -1)
        weights = by_row.where(scoring.visibility.mask, -torch.inf).softmax(-1).view_as(scores)
        of_weights = of_result @ values.mT
        of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
        if slope is not None:
            of_scores = of_scores * slope
        of_queries = (of_scores @ keys).view(batch, heads, rows, -1) * scoring.scale
        gradients = of_queries, of_scores.mT @ queries, weights.mT @ of_result
        return *(each.to(gradient.dtype) for each in gradients), None, None
