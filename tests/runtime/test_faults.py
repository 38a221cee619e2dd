"""Planted faults. Each must end `failed_closed` by name, try no later tier and release nothing."""

import random
import sqlite3
from contextlib import closing, nullcontext

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from replaycert import Action, EvidenceError, verify_log
from replaycert.certs.entries import write_entry
from replaycert.certs.events import TierOpened, Trial
from replaycert.engine import stock
from replaycert.engine.row_tables import ForwardTables
from replaycert.engine.rows import Site
from replaycert.engine.state import State
from replaycert.engine.tree import Tree
from replaycert.runtime import final_replay
from replaycert.tiers.registry import FINDERS
from replaycert.tiers.short_solve import short_solve
from tests.cells import EASY, log_size, logged


@pytest.fixture
def fails_closed(runtime, store):
    def check(outcome, reason, tiers=1):
        assert (outcome.status, outcome.reason) == ("failed_closed", reason)
        assert outcome.detail != reason
        assert (outcome.text, outcome.continuation, outcome.action) == (None, None, None)
        _, events = logged(store, outcome.run_id)
        assert sum(isinstance(event, TierOpened) for event in events) == tiers
        assert runtime.commit(outcome.run_id, more=3) == outcome
        if reason not in ("action", "blob"):  # an honest record of a failure verifies
            assert verify_log(store).runs["failed_closed"]

    return check


@pytest.fixture(params=["portable", "stock"])
def kernels(request, monkeypatch):
    monkeypatch.setenv("REPLAYCERT_MATMUL", request.param)


def block(job, precision="bf16"):
    """Of stock code."""
    return job._run._engine.backend.models[precision].model.layers[2]


def weight(job, precision="bf16"):
    backend = job._run._engine.backend
    if backend.is_portable:
        return getattr(backend.panels[len(backend.panels) // 2], precision)
    return block(job, precision).mlp.up_proj.weight


def mutate_snapshot(job):
    keys = next(job._run._executor.state.snapshots["fp32"].cache.tensors())
    keys.data[0, 0, 0, 0] += 1e-6


def swap_utility(job):
    subject = job._run._executor.subject
    job._run._executor.subject = replace(subject, candidate_ids=subject.candidate_ids[::-1])


def swap_protocol(job):
    job._run._executor.protocol = job._run._executor.protocol.extend(gates={"margin": 0})


def move_ports(job):
    state = job._run._executor.state
    state.abi = state.abi._replace(layers=(0, 1, 2))


@pytest.mark.parametrize(
    ("matmul", "reason", "plant"),
    [
        ("stock", "snapshot", mutate_snapshot),
        ("stock", "hooks", lambda job: block(job).register_forward_hook(lambda *a: a[2] * 1.01)),
        ("stock", "hooks", lambda job: setattr(block(job), "forward", block(job).forward)),
        ("stock", "weights", lambda job: weight(job, "fp32").mul_(1.0001)),
        ("stock", "weights", lambda job: setattr(block(job).mlp, "act_fn", torch.nn.GELU())),
        ("portable", "weights", lambda job: weight(job, "fp32").mul_(1.0001)),
        ("portable", "rng", lambda job: torch.rand(1)),
        ("portable", "rng", lambda job: np.random.rand()),
        ("portable", "rng", lambda job: random.random()),
        ("portable", "binding", swap_utility),
        ("portable", "binding", swap_protocol),
        ("portable", "binding", move_ports),
    ],
)
def test_a_change_in_the_middle_of_a_tier(
    matmul, reason, plant, runtime, fails_closed, monkeypatch
):
    monkeypatch.setenv("REPLAYCERT_MATMUL", matmul)

    def saboteur(probe, budget):
        plant(job)
        yield from short_solve(probe, budget)

    job = runtime.start(EASY, finders=[saboteur, "trust-region"])
    fails_closed(job.result(), reason)


def over_budget(probe, budget):
    for _ in range(budget + 2):
        yield probe.read(np.zeros(probe.shape))


def reads_fp32(probe, budget):
    yield probe.read(np.zeros(probe.shape), "fp32")
    raise AssertionError("the forbidden reading was answered")


def proposes(value):
    def finder(probe, budget):
        yield probe.propose(np.full(probe.shape, value))

    return finder


@pytest.mark.parametrize(
    ("reason", "finder"),
    [
        ("probe_budget", over_budget),
        ("probe_precision", reads_fp32),
        ("limits", proposes(0.004)),
        ("finite", proposes(np.nan)),
    ],
)
def test_a_finder_that_breaks_the_rules(reason, finder, runtime, fails_closed):
    fails_closed(runtime.run(EASY, finders=[finder, "trust-region"]), reason)


def test_a_probe_kept_past_its_tier(runtime, fails_closed):
    kept = []

    def finder(probe, budget):
        kept.append(probe)
        yield kept[0].read(np.zeros(probe.shape))

    fails_closed(runtime.run(EASY, finders=[finder, finder, "adam"]), "probe_tier", tiers=2)


@pytest.mark.usefixtures("kernels")
def test_a_port_that_never_fires(runtime, fails_closed, monkeypatch):
    runtime.load()
    attach, edit = stock.attach, ForwardTables._edit

    def unhooked(model, architecture, site, hook):
        return nullcontext() if site == Site(2) else attach(model, architecture, site, hook)

    def on_no_row(forward, write):
        made = edit(forward, write)
        if write.site == Site(2):
            made.places[:] = -1
        return made

    monkeypatch.setattr(stock, "attach", unhooked)
    monkeypatch.setattr(ForwardTables, "_edit", on_no_row)
    fails_closed(runtime.run(EASY), "ports")


@pytest.mark.usefixtures("kernels")
def test_a_port_that_is_not_neutral_at_zero(runtime, fails_closed, monkeypatch):
    writes = Tree.writes
    monkeypatch.setattr(Tree, "writes", lambda own, action, abi: writes(own, action + 1e-5, abi))
    fails_closed(runtime.run(EASY), "exact_zero")


def test_a_scorer_that_depends_on_order(runtime, fails_closed, monkeypatch):
    scores = Tree.scores
    monkeypatch.setattr(Tree, "scores", lambda *given: scores(*given) + 1e-5 * np.arange(3))
    fails_closed(runtime.run(EASY), "permutation")


@pytest.mark.parametrize("what", ["action", "subject"])
def test_evidence_swapped_after_certification(what, runtime, store, fails_closed):
    outcome = runtime.certify(EASY)
    [start, *_], events = logged(store, outcome.run_id)
    *_, witness = (event for event in events if isinstance(event, Trial))
    name = witness.action if what == "action" else start.terms.subject
    with closing(sqlite3.connect(store / "log.sqlite3")) as db, db:
        other = Action(outcome.action.values * 1.001).blob
        db.execute("UPDATE blobs SET data = ? WHERE digest = ?", (other, name))
    fails_closed(runtime.commit(outcome.run_id), "blob")


@pytest.mark.usefixtures("kernels")
def test_a_final_replay_that_differs(runtime, fails_closed):
    job = runtime.start(EASY)
    outcome = job.result()
    weight(job).data.mul_(1.05)  # no version shows this write
    fails_closed(runtime.commit(outcome.run_id), "final_replay")


@pytest.mark.usefixtures("kernels")
def test_rehashing_finds_a_write_that_no_version_shows(runtime, fails_closed):
    assert runtime.recheck()
    weight(runtime.start(EASY)).data.mul_(2)
    assert not runtime.recheck()
    fails_closed(runtime.run(EASY), "weights", tiers=0)


@pytest.mark.usefixtures("on_stock")
def test_a_state_made_under_a_foreign_hook_is_never_used_again(runtime, fails_closed):
    job = runtime.start(EASY)
    with block(job).register_forward_hook(lambda _, __, out: out * 2):
        fails_closed(job.result(), "hooks", tiers=0)
    clean = runtime.run(EASY)
    runtime._engine.forget()
    assert runtime.certify(EASY, action=clean.action).certificate == clean.certificate


@pytest.mark.usefixtures("on_stock")
def test_a_snapshot_made_for_unsteered_text_under_a_hook_is_not_reused(runtime):
    clean = runtime.certify(EASY)
    runtime._engine.forget()
    with block(runtime.start(EASY)).register_forward_hook(lambda _, __, out: -out):
        runtime.unsteered(EASY)
    assert runtime.certify(EASY, action=clean.action).certificate == clean.certificate


@pytest.mark.usefixtures("on_stock")
def test_a_run_that_shares_a_spoilt_state_fails_too(runtime, fails_closed):
    first, second = runtime.start(EASY), runtime.start(EASY)
    with block(first).register_forward_hook(lambda _, __, out: -out):
        assert second._run._executor.state.snapshots
        first.result()
    fails_closed(second.result(), "snapshot", tiers=0)


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_another_threads_random_numbers_do_not_fail_a_shipped_finder(runtime, monkeypatch, draw):
    run = State.run

    def beside_another_thread(*arguments, **options):
        draw()
        return run(*arguments, **options)

    monkeypatch.setattr(State, "run", beside_another_thread)
    assert runtime.run(EASY).status == "committed"
    suspected = runtime.run(EASY, finders=[lambda *a: FINDERS["stride"](*a)])
    assert (suspected.reason, "another thread" in suspected.detail) == ("rng", True)


def test_an_error_in_a_finder_does_not_hide_what_it_did(runtime, fails_closed):
    def finder(probe, budget):
        random.random()
        raise KeyError

    job = runtime.start(EASY, finders=[finder])
    with pytest.raises(KeyError):
        job.result()
    fails_closed(job.result(), "rng")


def test_an_entry_edited_without_the_key_is_not_committed(runtime, store):
    run_id = runtime.certify(EASY).run_id
    [start, _], _ = logged(store, run_id)
    with closing(sqlite3.connect(store / "log.sqlite3")) as db, db:
        db.execute(
            "UPDATE entries SET data = ? WHERE step = 0", (write_entry(replace(start, time=1)),)
        )
    with pytest.raises(EvidenceError, match="entry 0 fails `inclusion`"):
        runtime.commit(run_id)


def test_a_state_on_other_layers_is_refused_before_anything_is_signed(runtime, store, monkeypatch):
    monkeypatch.setattr(
        final_replay,
        "State",
        lambda *given: State(*given[:3], given[3]._replace(layers=(0, 1, 2))),
    )
    with pytest.raises(EvidenceError, match="port layers are not the protocol's"):
        runtime.run(EASY)
    assert log_size(store) == 0
