"""Replay against the plain scorer. Three families here have a sliding window of 8."""

import json
import shutil

import pytest
import torch

from replaycert import Cell
from replaycert.certs.protocol import DEFAULT
from replaycert.certs.terms import Subject
from replaycert.engine.loading import load
from replaycert.engine.replay import generate, replay_target
from replaycert.model.source import ModelSource
from tests import plain
from tests.engine.asking import state_of
from tests.tiny import FAMILIES

CANDIDATES = ((40, 41, 42, 43, 44), (40, 41, 50), (40,), (60, 41), (61,))


def prepared(engine, prompt_ids, candidates=CANDIDATES):
    names = [f"c{index}." for index in range(len(candidates))]
    cell = Cell(prompt="p", target=names[0], candidates=names)
    subject = Subject(bytes(32), cell, "2026-01-01", prompt_ids, candidates)
    return state_of(engine, prompt_ids), subject


def replay(state, subject, action, precision):
    return getattr(replay_target(state, subject, DEFAULT, action), precision)


@pytest.mark.parametrize("kernels", ["portable", "stock"])
@pytest.mark.parametrize("family", FAMILIES)
def test_tree_scores_equal_plain_scores_as_the_window_fills(
    family, kernels, engine_of, model_of, action
):
    stock = plain.load(model_of(family))
    for length in range(1, 13):
        prompt = tuple(range(100, 100 + length))
        got = replay(*prepared(engine_of(family, kernels), prompt), action, "fp32")
        assert got.scores == pytest.approx(
            plain.scores(stock, prompt, CANDIDATES, action), abs=1e-4
        )
        assert got.unsteered == pytest.approx(plain.scores(stock, prompt, CANDIDATES), abs=1e-4)
        assert got.scores != pytest.approx(got.unsteered, abs=1e-3)
        assert (got.reordered, got.zero_differences) == (got.scores, 0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("length", [1, 6, 11])
@pytest.mark.parametrize(("kernels", "passes"), [("portable", 1), ("stock", 2)])
def test_cached_decoding_equals_a_full_recompute(
    kernels, passes, family, length, engine_of, model_of, action
):
    stock, prompt = plain.load(model_of(family)), tuple(range(100, 100 + length))
    said = tuple(plain.greedy(stock, prompt, 5, action))
    got = replay(*prepared(engine_of(family, kernels), prompt, (said,)), action, "fp32")
    best = plain.logits(stock, prompt, said, action)[:-1].topk(2).values
    assert got.leads == pytest.approx((best[:, 0] - best[:, 1]).tolist(), abs=2e-4)
    assert got.fired == (passes,) * 9  # in scoring, and in decoding if that is a pass of its own


def test_no_write_fires_after_a_short_answer(engine_of, model, action):
    loud = type(action)(action.values * [[[1]], [[40]], [[40]]], action.layers)
    stock, prompt = plain.load(model), (100, 101)
    expected = plain.greedy(stock, prompt, 5, loud, phases=1)
    assert expected != plain.greedy(stock, prompt, 5, loud), "the later phases would show"
    state, _ = prepared(engine_of(), prompt)
    assert list(generate(state, "fp32", (expected[0],), loud, 4)) == expected[1:]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_replays_leave_nothing_behind(precision, engine_of, action):
    state, subject = prepared(engine_of(), (100, 101, 102))
    other = type(action)(-action.values)
    before = state.measure(b"")
    first, between, again = (
        replay(state, subject, each, precision) for each in (action, other, action)
    )
    assert first == again != between
    assert state.measure(b"") == before


@pytest.mark.parametrize("kernels", ["portable", "stock"])
def test_decoding_takes_only_end_tokens_from_the_generation_config(kernels, model, tmp_path):
    expected = plain.greedy(plain.load(model), (100, 101), 12)
    folder = shutil.copytree(model, tmp_path / "model")

    def generated(**settings):
        (folder / "generation_config.json").write_text(json.dumps(settings))
        state = state_of(load(ModelSource(str(folder)), kernels), (100, 101))
        return list(generate(state, "fp32", (), None, 12))

    assert generated(do_sample=True, temperature=50.0, repetition_penalty=9.0) == expected
    assert generated(eos_token_id=[expected[3]]) == expected[: expected.index(expected[3])]


def test_an_output_that_overflows_leaves_no_scores(engine_of, action):
    huge = type(action)(torch.full((3, 3, action.hidden), 3e38))
    assert replay(*prepared(engine_of(), (100, 101)), huge, "fp32").scores == ()
