"""Runs share passes and the KV cache, and none changes a bit of another's."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import torch

from replaycert import BadInput
from replaycert.certs.protocol import PRECISIONS
from replaycert.engine import scheduler
from replaycert.engine.known_answers import sample
from replaycert.engine.loading import load
from replaycert.engine.row_tables import ForwardTables
from replaycert.engine.rows import Context, Rows, Site, Write
from replaycert.engine.scheduler import Stopped
from replaycert.model.source import ModelSource
from tests.bits import same_bits
from tests.engine.asking import run, watch_passes
from tests.tiny import FAMILIES, HIDDEN

IDS = list(range(100, 140))
LONG = [token % 300 for token in range(500)]
FAULTY = 13


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@contextmanager
def held_up(engine):
    """The scheduler is kept inside an earlier run's request, so that later ones gather."""
    entered, released = threading.Event(), threading.Event()

    def is_stopped():
        entered.set()
        return released.wait()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(engine.client(is_stopped).run, Rows(Context("fp32"), [0]))
        try:
            entered.wait()
            yield
        finally:
            released.set()


def at_once(engine, *runs):
    """Each is a function of a client. Their first requests come before one pass. -> futures"""
    with ThreadPoolExecutor(len(runs)) as pool, held_up(engine):
        futures = []
        for each in runs:
            futures.append(pool.submit(each, engine.client()))
            wait_until(lambda: len(engine.scheduler._requests) > len(futures))
    return futures


def reading(ids, precision="fp32"):
    return lambda client: client.run(Rows(Context(precision), ids))[0].logits


def decoding(engine, prompt, precision, steps=20):
    """From a snapshot, with a write at every third step."""

    def decode(client):
        context = engine.prefixes.snapshots(client, tuple(prompt), [precision])[precision]
        owner, logits, token = object(), [], 5
        for step in range(steps):
            writes = [] if step % 3 else [Write(Site(1), [0], sample(HIDDEN, seed=step) / 100)]
            [result] = client.run(Rows(context, [token], writes=writes, keeps=True, owner=owner))
            context, token = result.kept, int(result.logits.argmax())
            logits.append(result.logits)
        return np.concatenate(logits)

    return decode


def several_runs(engine):
    return [decoding(engine, range(n, 30 + 3 * n), PRECISIONS[n % 2]) for n in range(6)]


def each_alone(engine, runs):
    found = [each(engine.client()) for each in runs]
    engine.forget()
    return found


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_rows_bits_do_not_depend_on_its_chunk_or_the_threads(
    family, precision, engine_of, monkeypatch
):
    engine, sites = engine_of(family), [Site(2), Site(3, "mlp")]
    writes = [Write(Site(1), [0, 6, 7, 39], sample(4, HIDDEN) / 100)]
    line = Rows(Context(precision), IDS, writes=writes, captures=sites, logits_from=9)
    tree = line.but(parents=[max(row - 1 - row % 3, -1) for row in range(len(IDS))])
    expected, passes = engine.client().run(line, tree), watch_passes(engine, monkeypatch)
    for size, threads in ((1, 1), (7, 1), (13, 1), (40, 2)):
        monkeypatch.setattr(scheduler, "ROWS_ALONE", size)
        monkeypatch.setattr(scheduler, "LEAST_SHARE", size)
        passes.clear()
        found = engine.client(threads=threads).run(line, tree)
        assert passes[0] == [size, size]
        for ours, whole in zip(found, expected, strict=True):
            assert same_bits(ours.logits, whole.logits)
            assert all(same_bits(ours.captured[site], whole.captured[site]) for site in sites)
            assert ours.fired == [1]


@pytest.mark.parametrize("saved_as", [torch.bfloat16, torch.float32], ids=str)
def test_runs_share_passes_and_give_the_bits_of_each_alone(saved_as, model_of, monkeypatch):
    engine = load(ModelSource(model_of("gemma2", saved_as=saved_as)))
    runs = several_runs(engine)
    expected, passes = each_alone(engine, runs), watch_passes(engine, monkeypatch)
    assert all(map(same_bits, (each.result() for each in at_once(engine, *runs)), expected))
    assert len(passes[0]) == len(runs)


def test_on_stock_kernels_each_run_has_passes_of_its_own(engine_of, monkeypatch):
    engine = engine_of("llama", "stock")
    runs = several_runs(engine)[:3]
    expected, passes = each_alone(engine, runs), watch_passes(engine, monkeypatch)
    assert all(map(same_bits, (each.result() for each in at_once(engine, *runs)), expected))
    assert set(map(len, passes)) == {1}


def test_another_runs_tokens_come_between_the_chunks_of_a_prompt(engine, monkeypatch):
    expected, passes = run(engine, LONG).logits, watch_passes(engine, monkeypatch)
    step, steps = engine.scheduler._step, 8

    def once_both_have_asked():
        """However slowly a thread asks again."""
        wait_until(lambda: len(engine.scheduler._requests) == 2)
        step()

    monkeypatch.setattr(engine.scheduler, "_step", once_both_have_asked)
    with ThreadPoolExecutor(1) as pool:
        prompt = pool.submit(run, engine, LONG)
        for _ in range(steps):
            run(engine, [7])
    assert same_bits(prompt.result().logits, expected)
    assert passes == [[1, 63]] * (steps - 1) + [[1, 59]]


@pytest.mark.parametrize("blocks", [0, 7])
def test_runs_that_do_not_fit_together_give_the_same_bits(blocks, engine):
    runs = several_runs(engine)
    expected = each_alone(engine, runs)
    engine.scheduler.capacity = blocks * engine.backend._pools["fp32"].block_bytes
    found = at_once(engine, *runs)
    assert all(map(same_bits, (each.result() for each in found), expected))


def test_the_newest_run_gives_way_and_is_computed_again(engine):
    older, middle, newest = (engine.client() for _ in range(3))
    write = Write(Site(1), [1], sample(HIDDEN) / 100)
    snapshots, held = [], []
    for client in (middle, newest):
        snapshots.append(engine.prefixes.snapshots(client, tuple(IDS[client.age :]))["fp32"])
        rows = Rows(snapshots[-1], [7, 8], positions=[90, 95], writes=[write], keeps=True)
        held.append(client.run(rows.but(owner=client))[0].kept)
    digest, [expected] = engine.backend.seal(snapshots[1]), newest.run(Rows(held[1], [9]))
    engine.forget()
    engine.close()
    engine.scheduler.capacity = engine.backend.cache_bytes()
    older.run(Rows(Context("fp32"), IDS))
    assert [each.cache is None for each in (*snapshots, *held)] == [False, True, False, True]
    assert engine.scheduler.preemptions == 1
    [again] = newest.run(Rows(held[1], [9]))
    assert same_bits(again.logits, expected.logits)
    assert again.owners == expected.owners
    assert engine.backend.seal(snapshots[1]) == digest


def test_a_newer_run_does_not_lose_a_context_that_the_older_is_using(engine):
    older, newer = engine.client(), engine.client()
    shared = newer.run(Rows(Context("fp32"), IDS[:3], keeps=True))[0].kept
    expected = run(engine, IDS).logits[3:]
    engine.scheduler.capacity = 0
    assert same_bits(older.run(Rows(shared, IDS[3:]))[0].logits, expected)


def test_prompts_that_no_run_needs_go_before_any_run_is_preempted(engine):
    older, newer = engine.client(), engine.client()
    engine.prefixes.snapshots(older, tuple(IDS))
    spare = engine.prefixes.size
    [held] = newer.run(Rows(Context("fp32"), IDS, keeps=True))
    engine.close()
    engine.scheduler.capacity = engine.backend.cache_bytes()
    older.run(Rows(Context("fp32"), IDS))
    assert engine.scheduler.preemptions == 0
    assert engine.prefixes.size < spare
    assert held.kept.cache is not None


@pytest.mark.parametrize("saved_as", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("error", [MemoryError, SystemExit])
@pytest.mark.parametrize("stage", ["_make_table", "table_of", "result"])
def test_one_requests_failure_harms_no_other(stage, error, saved_as, model_of, monkeypatch):
    engine, own = load(ModelSource(model_of(saved_as=saved_as))), getattr(ForwardTables, stage)
    others = [reading(IDS[:3]), reading(IDS[:5], "bf16"), reading(LONG[:90]), reading(IDS[:4])]
    expected = each_alone(engine, others)

    def failing(work, *given):
        if work.rows.ids == [FAULTY]:
            raise error
        return own(work, *given)

    monkeypatch.setattr(ForwardTables, stage, failing)
    first, failed, *rest = at_once(engine, others[0], reading([FAULTY], "bf16"), *others[1:])
    assert isinstance(failed.exception(), error)
    assert all(map(same_bits, (each.result() for each in (first, *rest)), expected))


def test_a_run_that_is_stopped_gives_up_between_chunks(engine, monkeypatch):
    expected, passes = run(engine, LONG).logits, watch_passes(engine, monkeypatch)
    stopped = engine.client(lambda: len(passes) >= 2)
    first, other = at_once(engine, lambda _: reading(LONG)(stopped), reading(LONG))
    assert isinstance(first.exception(), Stopped)
    assert list(map(len, passes[:3])) == [2, 2, 1]
    assert same_bits(other.result(), expected)


def test_its_blocks_go_back_without_the_garbage_collector(engine):
    gc.disable()
    try:
        with suppress(Stopped):
            engine.client(lambda: True).run(Rows(run(engine, IDS, keeps=True).kept, [7]))
        engine.close()
        assert engine.backend.cache_bytes() == 0
    finally:
        gc.enable()


@pytest.mark.parametrize("kernels", ["portable", "stock"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_what_is_past_a_table_is_refused_and_not_clamped(family, kernels, engine_of):
    engine = engine_of(family, kernels)
    window, vocabulary = engine.tokens.window, engine.tokens.vocabulary
    last = run(engine, [vocabulary - 1], positions=[window - 1], keeps=True).kept
    for rows in (
        Rows(last, [7]),
        Rows(Context("fp32"), [7] * (window + 1)),
        Rows(Context("bf16"), [7, 8], positions=[0, window]),
        Rows(Context("fp32"), [7], positions=[-1]),
    ):
        with pytest.raises(BadInput, match=f"{window} positions"):
            engine.client().run(rows)
    for token in (-1, vocabulary):
        with pytest.raises(BadInput, match="vocabulary"):
            run(engine, [7, token])


def test_closing_ends_its_thread_and_frees_the_model(model):
    engine = load(ModelSource(model))
    run(engine, IDS)
    thread, backend = engine.scheduler._thread, weakref.ref(engine.backend)
    engine.close()
    assert not thread.is_alive()
    del engine
    gc.collect()
    assert backend() is None


def test_closing_drops_no_request_and_a_later_one_is_still_served(engine):
    expected = run(engine, LONG).logits
    with ThreadPoolExecutor(1) as pool, held_up(engine):
        waiting = pool.submit(run, engine, LONG)
        wait_until(lambda: len(engine.scheduler._requests) == 2)
        engine.close()
    assert same_bits(waiting.result().logits, expected)
    engine.close()
    assert same_bits(run(engine, LONG).logits, expected)
