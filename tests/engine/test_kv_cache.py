"""Blocks of keys and values: shared by reference, cut, sealed and given back."""

import numpy as np
import pytest

from replaycert.certs.protocol import PRECISIONS
from replaycert.engine import kv_cache
from replaycert.engine.known_answers import sample
from replaycert.engine.kv_cache import Pool, Slots
from replaycert.engine.platform import CpuPlatform
from replaycert.engine.rows import Rows, Site, Write
from replaycert.kernels.cpu.library import library
from replaycert.kernels.records import SLOTS
from tests.bits import same_bits
from tests.engine.asking import run, same_caches
from tests.tiny import HIDDEN

IDS = list(range(100, 140))
OWNER = object()


def small_pool():
    return Pool(64, CpuPlatform(library()))


def go_on(engine, context, ids, **asked):
    [result] = engine.client().run(Rows(context, ids, keeps=True, **asked))
    return result


def test_blocks_are_taken_as_tokens_come():
    pool, slots = small_pool(), Slots()
    for count in range(1, 3 * SLOTS):
        slots = slots.extended(1, OWNER, pool)
        assert pool.used_bytes == 64 * -(-count // SLOTS)
        assert slots.slots.tolist() == list(range(count))


def test_only_a_blocks_owner_goes_on_in_it_and_only_until_it_is_sealed():
    pool = small_pool()
    first = Slots().extended(3, OWNER, pool)
    assert first.extended(1, object(), pool).slots[-1] == SLOTS
    assert [first.extended(1, OWNER, pool).slots[-1] for _ in range(2)] == [3, 4]
    first.blocks[0].seal()
    assert first.extended(1, OWNER, pool).slots[-1] == SLOTS


def test_a_block_goes_back_with_its_last_holder_and_is_used_again():
    pool = small_pool()
    whole = Slots().extended(3 * SLOTS, OWNER, pool)
    part, addresses = whole.cut(SLOTS + 1), set(whole.addresses.tolist())
    del whole
    assert pool.used_bytes == 2 * 64
    del part
    assert pool.used_bytes == 0
    assert set(Slots().extended(3 * SLOTS, OWNER, pool).addresses.tolist()) == addresses


def test_a_pool_keeps_only_so_much_that_is_spare(monkeypatch):
    monkeypatch.setattr(kv_cache, "SPARE_BYTES", 3 * 64)
    pool = small_pool()
    Slots().extended(10 * SLOTS, OWNER, pool)
    kept = pool.take(OWNER)
    assert (len(pool.spare), pool.used_bytes) == (2, kept.memory.nbytes)


def test_a_sealed_block_shows_any_write():
    block = Slots().extended(3, None, small_pool()).blocks[0]
    digest = block.seal()
    assert block.inspect(rehashes=True) == block.inspect(rehashes=False) == digest
    with pytest.raises(ValueError, match="read-only"):
        block.memory[0] = 1
    block.memory.flags.writeable = True
    assert block.inspect(rehashes=False) != digest
    block.memory[0] = 1
    block.memory.flags.writeable = False
    assert block.inspect(rehashes=True) != digest


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("owner", [OWNER, None], ids=["its owner's", "another's"])
def test_branches_share_a_context_and_leave_it_as_it_was(owner, precision, engine_of):
    engine = engine_of("qwen3")
    trunk = run(engine, IDS[:20], precision, keeps=True, owner=OWNER).kept
    branches = {t: go_on(engine, trunk, [t] * 3, owner=owner).kept for t in (7, 8, 9)}
    for token, branch in branches.items():
        assert branch.cache.blocks[:2] == trunk.cache.blocks
        whole = run(engine, [*IDS[:20], token, token, token, 5], precision)
        assert same_bits(go_on(engine, branch, [5], owner=owner).logits, whole.logits[-1:])
    assert same_caches(engine, trunk, run(engine, IDS[:20], precision, keeps=True).kept)


@pytest.mark.parametrize("size", [0, 1, SLOTS, SLOTS + 1, 37])
def test_a_cut_context_is_its_first_tokens_and_their_writes(size, engine_of):
    engine = engine_of("qwen3")
    write = Write(Site(1), [0, SLOTS, 38], sample(3, HIDDEN) / 100)
    nowhere = write.within(0, 0)
    whole = run(engine, IDS, writes=[write, nowhere], keeps=True, owner=OWNER).kept
    expected = run(engine, [*IDS[:size], 7, 8], writes=[write.within(0, size)]).logits[size:]
    cut = whole.cut(size)
    assert same_bits(go_on(engine, cut, [7, 8], owner=OWNER).logits, expected)
    cut.cache = None
    assert same_bits(go_on(engine, cut, [7, 8], owner=OWNER).logits, expected)
    assert same_caches(engine, whole, run(engine, IDS, writes=[write], keeps=True).kept)


def test_what_a_block_held_before_changes_no_bit_and_no_digest(engine):
    def measure():
        prompt = run(engine, IDS[:21], keeps=True).kept
        digest = engine.backend.seal(prompt)
        return digest, go_on(engine, prompt, IDS[21:], owner=OWNER).logits.tobytes()

    expected, spare = measure(), engine.backend._pools["fp32"].spare
    engine.close()
    assert len(spare) >= 4
    for memory in spare:
        memory.view(np.float32)[:] = np.nan
    assert measure() == expected


def test_only_contexts_and_the_prefix_cache_hold_blocks(engine):
    def held():
        engine.close()  # so that its thread has let go of the last request
        return engine.backend.cache_bytes()

    run(engine, IDS)
    run(engine, IDS, differentiable=True)
    assert held() == 0
    context = run(engine, IDS, keeps=True).kept
    assert held() == sum(engine.backend.parts_of(context).values()) > 0
    del context
    engine.prefixes.snapshots(engine.client(), tuple(IDS))
    assert held() == engine.prefixes.size > 0
    engine.forget()
    assert held() == 0
