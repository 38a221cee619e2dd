"""Each way of saving work gives the very bits of one fresh, whole pass."""

import numpy as np
import pytest
import torch
from replaycert.engine.forward import forward

from replaycert import Cell, Runtime
from replaycert.abi.abi import Abi
from replaycert.certs.protocol import DEFAULT, PRECISIONS
from replaycert.certs.terms import Subject
from replaycert.engine.replay import replay
from replaycert.engine.state import State
from replaycert.model.source import ModelSource
from tests.bits import same_bits, same_pasts
from tests.cells import EASY
from tests.tiny import FAMILIES, HIDDEN

ABI = Abi((1, 2, 3), HIDDEN)
PROMPT = tuple(range(100, 119))  # longer than the sliding windows
CANDIDATES = ((40, 41, 42, 43), (40, 50), (61,))


def prepared(pair, prompt_ids=PROMPT, lender=None):
    state = State(pair, prompt_ids, ABI, lender)
    state.prepare()
    return state


def is_as_if_fresh(state):
    def whole(precision):
        network = state.pair.networks[precision]
        return forward(network, [state.prompt_ids[:-1]], keeps_past=True).past

    return all(same_pasts(state.snapshots[p], whole(p)) for p in PRECISIONS)


@pytest.fixture
def passes(monkeypatch):
    """The number of rows in each pass of a state."""
    rows, run = [], State.run

    def counted(state, precision, ids, *arguments, **keywords):
        rows.append(len(ids))
        return run(state, precision, ids, *arguments, **keywords)

    monkeypatch.setattr(State, "run", counted)
    return rows


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_one_pass_gives_the_logits_of_decoding(family, precision, pair_of):
    network, past = pair_of(family).networks[precision], ()
    for token, expected in zip(PROMPT, forward(network, [PROMPT]).logits[0], strict=True):
        step = forward(network, [[token]], past=past, keeps_past=True)
        assert same_bits(step.logits[0, 0], expected)
        past = step.past


@pytest.mark.parametrize("length", [1, 2, 5])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_replay_in_one_pass_gives_the_numbers_of_decoding(
    family, precision, length, pair_of, action, monkeypatch
):
    pair, said = pair_of(family), ()
    state = prepared(pair)
    for _ in range(length):  # only steps that predict an answer are written
        tree = state.tree(((*said, 0),))
        said += (
            int(
                state.score(precision, tree, torch.tensor(action.values), None)
                .logits[0, -1]
                .argmax()
            ),
        )
    cell = Cell(prompt="p", target="a", candidates=["b", "c", "d"])
    subject = Subject(bytes(32), cell, "2026-01-01", PROMPT, (said, *CANDIDATES))
    at_once = replay(state, subject, DEFAULT, action, precision)
    monkeypatch.setattr(pair, "one_pass", False)
    stepwise = replay(prepared(pair), subject, DEFAULT, action, precision)
    assert (at_once.fired[0], stepwise.fired[0]) == (1, 2)
    assert (at_once.leads, at_once.ending) == (stepwise.leads, stepwise.ending)
    assert (at_once.scores, at_once.unsteered) == (stepwise.scores, stepwise.unsteered)
    assert at_once.ending is not None or at_once.leads[-1] == 0  # BF16 can tie


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_taking_up_at_the_first_port(family, precision, pair_of, action):
    pair, values = pair_of(family), torch.tensor(action.values)
    network, state = pair.networks[precision], prepared(pair)
    tree, calls = state.tree(CANDIDATES), []
    whole = prepared(pair).score(precision, tree, values, None).logits
    below = state.baseline(precision, tree).below
    first_block = network.model.get_submodule(f"{network.anatomy.blocks}.0")
    with first_block.register_forward_pre_hook(lambda *_: calls.append(1)):
        taken_up = state.score(precision, tree, values, below).logits
    assert not calls
    assert same_bits(taken_up, whole)
    assert pair.count_changes() == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_reading_a_prompt_in_chunks(family, pair_of, passes, monkeypatch):
    monkeypatch.setattr("replaycert.engine.state.PREFILL_ROWS", 7)
    assert is_as_if_fresh(prepared(pair_of(family)))
    assert passes == [7, 7, 4] * 2


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("prompt", "read"),
    [((*PROMPT[:11], 7, 8, 9), [2, 2]), ((*PROMPT, 7, 8), [2, 2]), (PROMPT[:12], [])],
    ids=["branching", "longer", "shorter"],
)
def test_borrowing_a_prefix(prompt, read, family, pair_of, passes):
    lender = prepared(pair_of(family))
    passes.clear()
    state = prepared(lender.pair, prompt, lender)
    assert passes == read
    lender.snapshots["fp32"][0][0].data.zero_()  # nothing is still shared
    assert is_as_if_fresh(state)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_lender_that_was_written_to_lends_nothing(precision, pair_of, passes):
    lender = prepared(pair_of())
    lender.snapshots[precision][3][1].data[0, 0, 0, 0] += 1
    assert is_as_if_fresh(prepared(lender.pair, (*PROMPT, 7), lender))
    assert passes[2:] == [len(PROMPT)] * 2


def test_a_lender_made_under_a_foreign_hook_lends_nothing(pair_of):
    pair = pair_of()
    with pair.networks["bf16"].model.model.layers[0].register_forward_hook(lambda *a: -a[-1]):
        lender = prepared(pair)
    assert is_as_if_fresh(prepared(pair, (*PROMPT, 7), lender))


def test_other_kernels_take_no_shortcut(model, passes, monkeypatch):
    monkeypatch.setattr("replaycert.engine.state.PREFILL_ROWS", 7)
    lender = prepared(ModelSource(model).load("packed"))
    state = prepared(lender.pair, (*PROMPT, 7), lender)
    assert passes[2:] == [len(PROMPT)] * 2
    state.baseline("fp32", state.tree(CANDIDATES))
    assert state.baseline("fp32", state.tree(CANDIDATES)).below is None


def test_a_runtime_lends_between_prompts_and_certifies_the_same(runtime, action, passes):
    first, second = (Cell(prompt=f"the old red sky is {w} a", target="sea") for w in ("no", "yes"))
    runtime.certify(first, action=action)
    passes.clear()
    borrowing = runtime.certify(second, action=action)
    assert passes[:2] == [1, 1]
    runtime._runner.states.clear()
    assert runtime.certify(second, action=action).certificate == borrowing.certificate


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


def test_every_list_has_a_whole_pass_for_exact_zero_to_compare(pair_of, monkeypatch):
    state = prepared(pair_of())
    state.baseline("fp32", state.tree(CANDIDATES))
    rows_below = state.rows_below
    monkeypatch.setattr(state, "rows_below", lambda *known: rows_below(*known) * 1.5)
    for tree in (state.tree(CANDIDATES[::-1]), state.tree(CANDIDATES, CANDIDATES[0])):
        assert state.baseline("fp32", tree).zero_differences > 0
