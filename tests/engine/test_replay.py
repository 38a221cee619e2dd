"""Replay against the plain scorer. Three families here have a sliding window of 8."""

import json
import shutil

import pytest
import torch

from replaycert import Cell
from replaycert.abi.abi import Abi
from replaycert.certs.protocol import DEFAULT
from replaycert.certs.terms import Subject
from replaycert.engine.replay import generate, replay
from replaycert.engine.state import State
from replaycert.model.source import ModelSource
from tests import plain
from tests.tiny import FAMILIES, HIDDEN

CANDIDATES = ((40, 41, 42, 43, 44), (40, 41, 50), (40,), (60, 41), (61,))


def prepared(pair, prompt_ids, candidates=CANDIDATES):
    names = [f"c{index}." for index in range(len(candidates))]
    cell = Cell(prompt="p", target=names[0], candidates=names)
    state = State(pair, prompt_ids, Abi((1, 2, 3), HIDDEN))
    state.prepare()
    return state, Subject(bytes(32), cell, "2026-01-01", prompt_ids, candidates)


@pytest.mark.parametrize("kernels", ["portable", "packed"])
@pytest.mark.parametrize("family", FAMILIES)
def test_tree_scores_equal_plain_scores_as_the_window_fills(
    family, kernels, pair_of, model_of, action
):
    stock = plain.load(model_of(family))
    for length in range(1, 13):
        prompt = tuple(range(100, 100 + length))
        got = replay(*prepared(pair_of(family, kernels), prompt), DEFAULT, action, "fp32")
        assert got.scores == pytest.approx(
            plain.scores(stock, prompt, CANDIDATES, action), abs=1e-4
        )
        assert got.unsteered == pytest.approx(plain.scores(stock, prompt, CANDIDATES), abs=1e-4)
        assert got.scores != pytest.approx(got.unsteered, abs=1e-3)
        assert (got.reordered, got.zero_differences) == (got.scores, 0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("length", [1, 6, 11])
@pytest.mark.parametrize(("kernels", "passes"), [("portable", 1), ("packed", 2)])
def test_cached_decoding_equals_a_full_recompute(
    kernels, passes, family, length, pair_of, model_of, action
):
    stock, prompt = plain.load(model_of(family)), tuple(range(100, 100 + length))
    said = tuple(plain.greedy(stock, prompt, 5, action))
    got = replay(*prepared(pair_of(family, kernels), prompt, (said,)), DEFAULT, action, "fp32")
    best = plain.logits(stock, prompt, said, action)[:-1].topk(2).values
    assert got.leads == pytest.approx((best[:, 0] - best[:, 1]).tolist(), abs=2e-4)
    assert got.fired == (passes,) * 9  # in scoring, and in decoding if that is a pass of its own


def test_no_write_fires_after_a_short_answer(pair_of, model, action):
    loud = type(action)(action.values * [[[1]], [[40]], [[40]]], action.layers)
    stock, prompt = plain.load(model), (100, 101)
    expected = plain.greedy(stock, prompt, 5, loud, phases=1)
    assert expected != plain.greedy(stock, prompt, 5, loud), "the later phases would show"
    state, _ = prepared(pair_of(), prompt)
    assert list(generate(state, "fp32", (expected[0],), loud, 4)) == expected[1:]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_replays_leave_nothing_behind(precision, pair_of, action):
    state, subject = prepared(pair_of(), (100, 101, 102))
    other = type(action)(-action.values)
    before = state.measure(b"")
    first, between, again = (
        replay(state, subject, DEFAULT, each, precision) for each in (action, other, action)
    )
    assert first == again != between
    assert state.measure(b"") == before


def test_decoding_takes_only_end_tokens_from_the_generation_config(
    pair_of, model, monkeypatch, tmp_path
):
    state, _ = prepared(pair_of(), (100, 101))
    expected = plain.greedy(plain.load(model), (100, 101), 12)
    config = state.pair.networks["fp32"].model.generation_config
    for name, value in {"do_sample": True, "temperature": 50.0, "repetition_penalty": 9.0}.items():
        monkeypatch.setattr(config, name, value)
    assert list(generate(state, "fp32", (), None, 12)) == expected
    ending = shutil.copytree(model, tmp_path / "ending")
    (ending / "generation_config.json").write_text(json.dumps({"eos_token_id": [expected[3]]}))
    state, _ = prepared(ModelSource(str(ending)).load(), (100, 101))
    assert list(generate(state, "fp32", (), None, 12)) == expected[: expected.index(expected[3])]


def test_an_output_that_overflows_leaves_no_scores(pair_of, action):
    huge = type(action)(torch.full((3, 3, action.hidden), 3e38))
    assert replay(*prepared(pair_of(), (100, 101)), DEFAULT, huge, "fp32").scores == ()
