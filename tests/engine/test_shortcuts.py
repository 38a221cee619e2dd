"""Each way of saving work gives the very bits of one fresh, whole pass."""

import numpy as np
import pytest

from replaycert import Cell, Runtime
from replaycert.certs.protocol import DEFAULT, PRECISIONS
from replaycert.certs.terms import Subject
from replaycert.engine.loading import load
from replaycert.engine.replay import replay_target
from replaycert.engine.rows import Context, ResumePoint, Rows
from replaycert.model.source import ModelSource
from tests import families
from tests.bits import same_bits
from tests.cells import EASY
from tests.engine.asking import run, same_caches, state_of, watch_passes
from tests.tiny import FAMILIES

PROMPT = tuple(range(100, 140))  # longer than the sliding windows, and than two blocks
CANDIDATES = ((40, 41, 42, 43), (40, 50), (61,))


def is_as_if_fresh(state):
    engine = state.engine
    return all(
        same_caches(engine, snapshot, run(engine, state.prompt_ids[:-1], p, keeps=True).kept)
        for p, snapshot in state.snapshots.items()
    )


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_one_pass_gives_the_logits_of_decoding(family, precision, engine_of):
    engine, context = engine_of(family), Context(precision)
    for token, expected in zip(PROMPT, run(engine, PROMPT, precision).logits, strict=True):
        [step] = engine.client().run(Rows(context, [token], keeps=True))
        assert same_bits(step.logits[0], expected)
        context = step.kept


@pytest.mark.parametrize("length", [1, 2, 5])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_replay_in_one_pass_gives_the_numbers_of_decoding(
    family, precision, length, engine_of, action, monkeypatch
):
    state, said = state_of(engine_of(family), PROMPT), ()
    for _ in range(length):  # only steps that predict an answer are written
        [scored] = state.run(state.rows(precision, state.tree(((*said, 0),)), action.values))
        said += (int(scored.logits[-1].argmax()),)
    cell = Cell(prompt="p", target="a", candidates=["b", "c", "d"])
    subject = Subject(bytes(32), cell, "2026-01-01", PROMPT, (said, *CANDIDATES))
    at_once = getattr(replay_target(state, subject, DEFAULT, action), precision)
    monkeypatch.setattr(state.engine, "is_portable", False)
    stepwise = getattr(replay_target(state, subject, DEFAULT, action), precision)
    assert (at_once.fired[0], stepwise.fired[0]) == (1, 2)
    assert (at_once.leads, at_once.ending) == (stepwise.leads, stepwise.ending)
    assert (at_once.scores, at_once.unsteered) == (stepwise.scores, stepwise.unsteered)
    assert at_once.ending is not None or at_once.leads[-1] == 0  # BF16 can tie


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_taking_up_at_the_first_port(family, precision, engine_of, action):
    state = state_of(engine_of(family), PROMPT)
    tree = state.tree(CANDIDATES)
    below = state.baselines(tree)[precision].below
    whole, taken_up = (state.rows(precision, tree, action.values, each) for each in (None, below))
    of_other_tokens = taken_up.but(ids=[7] * len(tree.ids))  # which no block above reads
    expected, *found = state.run(whole, taken_up, of_other_tokens)
    assert all(same_bits(each.logits, expected.logits) for each in found)


def test_blocks_that_share_keys_are_never_taken_up_midway(tmp_path):
    state = state_of(load(ModelSource(families.save(tmp_path, "gemma4"))), PROMPT)
    baseline = state.baselines(state.tree(CANDIDATES))["fp32"]
    assert (baseline.below, baseline.zero_differences) == (None, 0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("prompt", "read"),
    [
        (PROMPT, []),
        ((*PROMPT[:19], 7, 8, 9), [[5, 5]]),
        ((*PROMPT, 7, 8), [[9, 9]]),
        (PROMPT[:33], []),
    ],
    ids=["equal", "branching", "longer", "shorter"],
)
def test_sharing_a_prefixs_whole_blocks(prompt, read, family, engine_of, monkeypatch):
    engine = engine_of(family)
    engine.forget()
    first, passes = state_of(engine, PROMPT).snapshots, watch_passes(engine, monkeypatch)
    state = state_of(engine, prompt)
    digest = state.original(b"")
    assert passes == read
    assert all(state.snapshots[p].cache.blocks[0] is first[p].cache.blocks[0] for p in PRECISIONS)
    assert is_as_if_fresh(state)
    engine.forget()
    assert state_of(engine, prompt).original(b"") == digest


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_shared_block_that_was_written_to_shows_in_a_later_prompts_audit(precision, engine):
    state_of(engine, PROMPT).snapshots[precision].cache.blocks[0]._memory[0] ^= 1
    later = state_of(engine, (*PROMPT, 7))
    assert later.measure(b"", rehashes=True).snapshot != later.original(b"")


def test_a_snapshot_made_under_a_foreign_hook_fails_its_audit_and_is_not_shared(model):
    engine = load(ModelSource(model), "stock")
    clean, hooked = state_of(engine, PROMPT).original(b""), state_of(engine, PROMPT)
    engine.forget()
    with engine.backend.models["bf16"].model.layers[0].register_forward_hook(lambda *a: -a[-1]):
        assert hooked.original(b"") != clean
    assert hooked.measure(b"").snapshot != hooked.original(b"")
    later = state_of(engine, PROMPT)
    assert later.measure(b"").snapshot == later.original(b"") == clean


def test_stock_kernels_take_no_shortcut(model):
    engine, read = load(ModelSource(model), "stock"), []
    state = state_of(engine, PROMPT)
    assert state.baselines(state.tree(CANDIDATES))["fp32"].below is None
    embedding = engine.backend.models["fp32"].get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, given: read.append(given[0].numel())):
        state_of(engine, (*PROMPT, 7)).original(b"")
    assert read == [len(PROMPT)]


def test_a_runtime_shares_between_prompts_and_certifies_the_same(runtime, action, monkeypatch):
    first, second = (Cell(prompt=f"the{' old' * 15} {w} a", target="sea") for w in ("no", "yes"))
    runtime.certify(first, action=action)
    passes = watch_passes(runtime._engine, monkeypatch)
    sharing = runtime.certify(second, action=action)
    assert passes[0] == [len(sharing.prompt_ids) - 1 - 16] * 2
    runtime._engine.forget()
    assert runtime.certify(second, action=action).certificate == sharing.certificate


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_probe_reads_replays_own_scores(family, precision, model_of, action):
    readings = []

    def finder(probe, budget):
        yield probe.read(np.zeros(probe.shape), precision)
        readings.append((yield probe.read(action.values, precision)))
        yield probe.propose(action.values)

    tiers = [{"finder": "stride", "budget": 4, "sees": "both"}]
    protocol = DEFAULT.extend(tiers=tiers, accept_unsteered=False)
    with Runtime(model_of(family), protocol=protocol) as runtime:
        certificate = runtime.certify(EASY, finders=[finder]).certificate
    assert tuple(readings[0].scores) == getattr(certificate, precision).scores


def test_every_list_has_a_whole_pass_for_exact_zero_to_compare(engine, monkeypatch):
    state = state_of(engine, PROMPT)
    assert state.baselines(state.tree(CANDIDATES))["fp32"].zero_differences == 0
    monkeypatch.setattr(
        "replaycert.engine.state.ResumePoint", lambda n, rows: ResumePoint(n, rows * 1.5)
    )
    for tree in (state.tree(CANDIDATES[::-1]), state.tree(CANDIDATES, CANDIDATES[0])):
        assert state.baselines(tree)["fp32"].zero_differences > 0
