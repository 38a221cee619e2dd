"""Attention and its gradient give the CPU's bits on the emulator, whatever the masks and shapes."""

from typing import NamedTuple

import numpy as np
import pytest
import torch

from replaycert.errors import BadInput
from replaycert.kernels.gpu import attention
from replaycert.kernels.gpu.attention import KEPT_TILES, THREADS, WIDEST_HEAD
from replaycert.kernels.program import Attention, Builder, CacheSpec, Op
from replaycert.kernels.records import SLOTS
from replaycert.kernels.tape import numbers_in_block
from tests.kernels.machines import Gpu, assert_same_on_both, run


class Case(NamedTuple):
    cache: CacheSpec
    group: int
    earlier: int
    """Blocks, before those that the rows fill."""
    spans: tuple[int, ...]
    window: int = 0
    cap: float = 0

    @property
    def rows(self):
        return sum(self.spans)


CASES = {
    "one token": Case(CacheSpec(1, 1, 1), 1, 0, (1,)),
    "grouped heads": Case(CacheSpec(2, 64, 64), 3, 11, (1, 2, 4)),
    "ragged widths and a cap": Case(CacheSpec(3, 37, 21), 2, 3, (5, 12, 3), cap=1.5),
    "a window": Case(CacheSpec(1, 16, 8), 2, 30, (12, 1, 4), window=150),
    "a window of one": Case(CacheSpec(1, 8, 8), 1, 2, (3, 1), window=1),
    "heads wider than a block": Case(CacheSpec(1, 150, 135), 2, 9, (6, 1)),
    "too wide to take together": Case(CacheSpec(1, 520, 4), 1, 1, (5,)),
    "a long span": Case(CacheSpec(1, 5, 7), 5, 1, (29,)),
    "more scores than are kept": Case(
        CacheSpec(1, 6, 3), 1, KEPT_TILES * THREADS // SLOTS + 9, (1, 3, 7)
    ),
}


def cache_and_masks(case, is_bf16):
    """Some earlier slots are dead and hold NaN. Rows see some of each other, as in a tree."""
    random, cache, own = np.random.default_rng(0), case.cache, case.earlier * SLOTS
    count = case.earlier + -(-case.rows // SLOTS) + 1
    is_live = np.arange(count * SLOTS) < own + case.rows
    is_live[:own] = (random.random(own) < 0.7) | (np.arange(own) // SLOTS % 3 == 0)
    is_live[SLOTS * 4 : min(SLOTS * 5, own)] = False
    kept = random.normal(size=(count, numbers_in_block(cache))).astype(np.float32)
    keys, values = np.split(kept, [cache.heads * cache.key_width * SLOTS], axis=1)
    values = values.reshape(count, cache.heads, SLOTS, -1)
    values[..., cache.value_width :] = 0
    blocks, slots = np.divmod(np.flatnonzero(~is_live), SLOTS)
    keys.reshape(count, -1, SLOTS)[blocks, :, slots] = values[blocks, :, slots] = np.nan
    if is_bf16:
        kept = torch.from_numpy(kept).bfloat16().view(torch.int16).numpy()
    distance = own + np.arange(case.rows)[:, None] - np.arange(count * SLOTS)
    sees = is_live & (distance >= 0)
    sees[:, own:] &= (random.random(sees[:, own:].shape) < 0.8) | (distance[:, own:] == 0)
    windows = np.stack([sees, sees & (distance < case.window)], axis=1)
    return kept, np.packbits(windows, axis=2, bitorder="little").view(np.uint16)


def trial_of(case, is_bf16, is_gradient):
    """Two requests, with queries of their own, share the cache and the pass."""
    cache, builder, random = case.cache, Builder(), np.random.default_rng(1)
    program, heads = builder.program, cache.heads * case.group
    program.caches.append(cache)
    for window in (case.window, 0):
        program.attentions.append(Attention(0, case.group, cache.key_width**-0.5, case.cap, window))
    queries, results = heads * cache.key_width, heads * cache.value_width
    first, spans = builder.value(queries + results), np.zeros(case.rows, np.int64)
    if is_gradient:
        pulled = builder.part(first, queries + np.arange(results))
        size = queries + cache.heads * (cache.key_width + cache.value_width)
        program.result = builder.add("zero", size)
        program.ops.append(Op("attention_gradient", program.result, (first, pulled)))
        spans[0] = case.rows
    else:
        program.result = builder.add("attention", results, first, rounds=is_bf16)
        spans[np.cumsum([0, *case.spans[:-1]])] = case.spans
    given = 2 * random.normal(size=(2 * case.rows, queries + results)).astype(np.float32)
    kept, masks = cache_and_masks(case, is_bf16)

    def trial(machine):
        fields = {
            "blocks": machine.put(np.array([machine.put(block) for block in kept])),
            "block_count": len(kept),
            "masks": [machine.put(each) for each in masks] * 2,
            "slot": np.tile(case.earlier * SLOTS + np.arange(case.rows), 2),
            "span": np.tile(spans, 2),
        }
        return [run(machine, program, given, is_bf16=is_bf16, **fields)]

    return trial


@pytest.mark.parametrize("form", ["alone", "together", "gradient"])
@pytest.mark.parametrize("is_bf16", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", CASES)
def test_attention(name, is_bf16, form, monkeypatch):
    monkeypatch.setattr(attention, "FEW_ROWS", 0 if form == "together" else 1000)
    [found] = assert_same_on_both(trial_of(CASES[name], is_bf16, form == "gradient"))
    assert np.isfinite(found).all()
    assert found.any(axis=1).all()


def test_a_head_too_wide_for_shared_memory_is_refused():
    trial = trial_of(Case(CacheSpec(1, WIDEST_HEAD + 1, 1), 1, 0, (1,)), False, False)
    with pytest.raises(BadInput, match="keys at most 6144 wide, not 6145"):
        trial(Gpu())
