"""A model's own cache as a snapshot, for a model that holds more than keys and values."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig


class _Cache(DynamicCache):
    """Stock code overwrites a recurrent state, which the probe's backward pass still needs."""

    def update_recurrent_state(
        self, recurrent_states: Tensor, layer_idx: int, state_idx: int = 0, **keywords: Any
    ) -> Tensor:
        held = getattr(self.layers[layer_idx], "recurrent_states", {})
        if held.get(state_idx) is not None:
            held[state_idx] = held[state_idx].clone()
        return super().update_recurrent_state(recurrent_states, layer_idx, state_idx, **keywords)


class StockPast(NamedTuple):
    """A pass works on a copy, so it never changes this."""

    cache: DynamicCache
    tokens: int

    def tensors(self) -> Iterator[Tensor]:
        for layer in self.cache.layers:
            for held in vars(layer).values():
                parts = held.values() if isinstance(held, dict) else [held]
                yield from (part for part in parts if isinstance(part, Tensor))


def stock_cache_after(past: StockPast | None, config: PreTrainedConfig) -> DynamicCache:
    return _Cache(config=config) if past is None else copy.deepcopy(past.cache)
