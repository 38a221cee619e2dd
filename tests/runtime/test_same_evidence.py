"""A run's evidence owes nothing to how its rows were scheduled, nor to any other run's."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
from msgspec.structs import asdict, replace

from replaycert import Cell, Runtime
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.entries import Segment
from replaycert.certs.events import Admitted
from replaycert.engine import rule_executor, scheduler, token_sequence
from replaycert.engine.drafts import Drafts
from replaycert.engine.prefix_cache import PrefixCache
from replaycert.engine.scheduler import SchedulerHandle
from replaycert.runtime.job import Job
from replaycert.runtime.requests import make_request, make_subject
from tests.cells import EASY, GIVEN, PROMPT, UNREACHABLE
from tests.rules.asking import FLAG, PET, ROOMY, ask
from tests.tiny import WORDS

SALT = bytes(range(32))
LONG = " ".join(random.Random(0).choices(WORDS, k=70))
CELLS = {
    "steered target": EASY,
    "unsteered target": GIVEN,
    "unreached target": Cell(prompt=LONG, target="red fox", candidates=["red", "owl"]),
    "free text": ask(prompt=f"{LONG} {PROMPT}", any_text=True, max_tokens=36),
    "steered text": ask(prompt=LONG, never=["r", "ca"], max_tokens=22),
    "stopped text": ask(any_text=True, stop=["red owl"]),
    "regex": PET,
    "one of": ask(one_of=["no", "old cat"]),
    "schema": ask(json_schema=FLAG, max_tokens=16),
    "too long a form": ask(regex="[a-z ]+", max_tokens=4),
}
SEEDS = range(3)


class Evidence(NamedTuple):
    events: list
    """With their leads, and the digests of their snapshots, actions and replies."""
    entries: list
    """With the verdicts, and the digest of each text that is released."""


@pytest.fixture(scope="module")
def runtime(model, tmp_path_factory):
    """Each reply would have a fresh salt, and so a digest of its own."""
    with (
        Runtime(model, store=tmp_path_factory.mktemp("store")) as opened,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(rule_executor, "_salt", lambda: SALT)
        yield opened


@pytest.fixture(scope="module")
def alone(runtime):
    """Each with nothing in the caches."""
    found = {}
    for name in CELLS:
        runtime._engine.forget()
        found[name] = finish(runtime, start(runtime, name))
    return found


@pytest.fixture
def same(runtime, alone):
    runtime._engine.forget()

    def check(names, jobs=None, threads=1):
        jobs = jobs or [start(runtime, name) for name in names]
        with ThreadPoolExecutor(threads) as pool:
            found = list(pool.map(lambda job: finish(runtime, job), jobs))
        for name, evidence in zip(names, found, strict=True):
            for event, expected in zip(evidence.events, alone[name].events, strict=True):
                assert asdict(event) == asdict(expected), name
            assert evidence.entries == alone[name].entries, name

    return check


def start(runtime, name):
    subject = make_subject(runtime._source, CELLS[name], SALT)
    request = make_request(runtime._source, subject, ROOMY, commits=True)
    return Job(runtime._engine, request, runtime._ledger, None)


def finish(runtime, job):
    run = StoredRun.of(runtime._ledger.store, job.result().run_id)
    entries = [replace(entry, run_id="", time=0) for entry in run.entries]
    entries[1:] = [replace(entry, trajectory=None) for entry in entries[1:]]  # which is salted
    final = run.blobs.events(run.commit) if run.commit else ()
    return Evidence([*run.events(), *final], entries)


def cut_chunks(patch, rng):
    for name in ("ROWS_ALONE", "ROWS_BESIDE_OTHERS", "LEAST_SHARE", "MOST_ROWS"):
        patch.setattr(scheduler, name, rng.choice([1, 2, 3, 7, 17]))
    patch.setattr(token_sequence, "ROWS_AT_ONCE", rng.choice([1, 2, 5]))


def test_the_cells_reach_what_the_others_are_to_compare(alone):
    verdicts = {name: each.entries[-1].verdict for name, each in alone.items()}
    assert verdicts.pop("too long a form").reason == "length"
    assert verdicts.pop("unreached target").reason == "exhausted"
    assert {name: each for name, each in verdicts.items() if each.status != "committed"} == {}
    unsteered = [name for name, verdict in verdicts.items() if verdict.reason == "unsteered"]
    assert unsteered == ["unsteered target", "free text", "stopped text"]
    events, entries = alone["steered text"]
    assert sum(isinstance(event, Admitted) for event in events) > 1
    assert sum(isinstance(entry, Segment) for entry in entries) > 1


@pytest.mark.parametrize("seed", SEEDS)
def test_among_other_runs(seed, same):
    rng = random.Random(seed)
    names = [*CELLS, *rng.sample(list(CELLS), 3)]
    rng.shuffle(names)
    same(names, threads=(2, 5, len(names))[seed])


def test_beside_runs_that_are_cancelled_or_fail(runtime, same):
    is_done = threading.Event()

    def broken(probe, budget):
        yield probe.propose(np.full(probe.shape, np.nan))

    def disturb():
        while True:
            job = runtime.start(UNREACHABLE)
            job.step()
            job.cancel()
            assert job.result().reason == "cancelled"
            assert runtime.run(EASY, finders=[broken]).status == "failed_closed"
            if is_done.is_set():
                return

    with ThreadPoolExecutor(1) as pool:
        disturbing = pool.submit(disturb)
        try:
            same(list(CELLS), threads=4)
        finally:
            is_done.set()
        disturbing.result()


def test_two_prompts_are_read_at_once(same, monkeypatch):
    both, snapshots = threading.Barrier(2, timeout=60), PrefixCache.snapshots

    def together(*given):
        both.wait()
        return snapshots(*given)

    monkeypatch.setattr(PrefixCache, "snapshots", together)
    same(["steered target", "free text"], threads=2)


@pytest.mark.parametrize("seed", SEEDS)
def test_at_any_chunk_size(seed, same, monkeypatch):
    cut_chunks(monkeypatch, random.Random(seed))
    same(list(CELLS), threads=1 + 2 * seed)


def test_with_drafts_off(same, monkeypatch):
    monkeypatch.setattr(token_sequence.TokenSequence, "guessing", lambda *_: ())
    same(list(CELLS))


def test_with_drafts_that_are_right_in_part(runtime, same, monkeypatch):
    rng = random.Random(0)

    def guess(_, matcher, limit):
        draft = list(reply[len(matcher.ids) : limit - 1])
        if draft:
            draft[rng.randrange(len(draft))] = rng.choice(reply)
        return tuple(draft)

    for name in (name for name, cell in CELLS.items() if cell.rule):
        reply = start(runtime, name).result().reply_ids or (5, 6, 7)
        with monkeypatch.context() as patch:
            patch.setattr(Drafts, "guess", guess)
            same([name])


@pytest.mark.parametrize("seed", SEEDS[:2])
def test_when_preempted_before_any_pass(seed, runtime, same, monkeypatch):
    rng, run, lost = random.Random(seed), SchedulerHandle.run, []

    def preempted(client, *rows):
        if rng.random() < 0.2:
            runtime._engine.forget()
            lost.append(client.preempt())
        return run(client, *rows)

    monkeypatch.setattr(SchedulerHandle, "run", preempted)
    same(list(CELLS))
    assert sum(lost) > len(CELLS)


def test_in_a_kv_cache_that_is_too_small_for_them_all(runtime, same, monkeypatch):
    engine, names = runtime._engine, list(CELLS)
    cut_chunks(monkeypatch, random.Random(5))
    jobs, before = [start(runtime, name) for name in names], engine.scheduler.preemptions
    for job in jobs:
        job.step()
    monkeypatch.setattr(engine.scheduler, "capacity", engine.backend.cache_bytes() // 2)
    same(names, jobs, threads=len(names))
    assert engine.scheduler.preemptions > before
