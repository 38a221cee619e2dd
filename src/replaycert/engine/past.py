"""The keys and values of earlier tokens, and the cache that hands them to a model."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from replaycert.engine.stock_cache import StockPast

Past = tuple[tuple[Tensor, Tensor], ...]
"""Each layer's keys and values, [batch, heads, tokens, width]. A pass never changes them."""
AnyPast = Past | StockPast


class _Layer(DynamicLayer):
    """Holds every token, so windows are left to the mask."""

    def __init__(self, keeps: bool, past: tuple[Tensor, Tensor] | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._keeps = keeps
        if past is not None:
            self.keys, self.values = past
            self.is_initialized = True

    def update(self, *arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
        before = self.keys, self.values, self.is_initialized
        whole = super().update(*arguments, **keywords)
        if not self._keeps:  # so that a pass holds one layer's copy of a long past, and not all
            self.keys, self.values, self.is_initialized = before
        return whole


def cache_after(past: Past, batch: int, keeps: bool) -> Cache:
    """With `keeps`, it holds the pass's own rows afterwards too."""
    if not past:
        return Cache(layer_class_to_replicate=partial(_Layer, keeps))  # type: ignore[arg-type]
    if batch > 1:
        past = tuple((k.expand(batch, -1, -1, -1), v.expand(batch, -1, -1, -1)) for k, v in past)
    return Cache([_Layer(keeps, layer) for layer in past])


def past_of(cache: Any) -> Past:
    return tuple((layer.keys, layer.values) for layer in cache.layers)


def tokens_in(past: AnyPast) -> int:
    if isinstance(past, StockPast):
        return past.tokens
    return past[0][0].shape[2] if past else 0


def tensors_in(past: AnyPast) -> Iterator[Tensor]:
    if isinstance(past, StockPast):
        return past.tensors()
    return (part for layer in past for part in layer)


def cut(past: AnyPast, tokens: int) -> Past:
    """A view of its first tokens."""
    return tuple((k[:, :, :tokens], v[:, :, :tokens]) for k, v in _by_token(past))


def copied(past: AnyPast) -> Past:
    return tuple((keys.clone(), values.clone()) for keys, values in _by_token(past))


def joined(pasts: Sequence[AnyPast]) -> AnyPast:
    """One after another."""
    if len(pasts) == 1:
        return pasts[0]
    return tuple(
        (torch.cat([keys for keys, _ in layer], 2), torch.cat([values for _, values in layer], 2))
        for layer in zip(*map(_by_token, pasts), strict=True)
    )


def _by_token(past: AnyPast) -> Past:
    if isinstance(past, StockPast):
        raise ValueError("a model's own cache cannot be taken apart by token")
    return past
