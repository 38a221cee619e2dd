"""A drawn reply has the stock model's distribution, keeps its rule, and replays to the bit."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from scipy.stats import chisquare
from transformers import (
    AutoModelForCausalLM,
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from replaycert import BadInput, Cell, Runtime, Sampling, verify_log
from replaycert.engine.sampler import Sampler
from replaycert.engine.state import State
from replaycert.engine.token_sequence import TokenSequence
from replaycert.model.masks.matcher import ReplyMatcher
from replaycert.runtime.requests import make_subject
from tests.rules.asking import FLAG, ask, last_trial

DRAWS = 20_000
FREE = ask(any_text=True, max_tokens=20)


def drawn(cell, **settings):
    return replace(cell, sampling=Sampling(**{"temperature": 1.0} | settings))


@pytest.fixture(scope="module")
def stock(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({}, []),
        ({"top_p": 0.8}, [TopPLogitsWarper(0.8)]),
        ({"top_k": 5}, [TopKLogitsWarper(5)]),
        (
            {"top_k": 20, "top_p": 0.95, "min_p": 0.1, "repetition_penalty": 1.3},
            [TopKLogitsWarper(20), TopPLogitsWarper(0.95), MinPLogitsWarper(0.1)],
        ),
    ],
)
def test_first_tokens_fit_the_stock_models_distribution(runtime, stock, settings, warpers):
    engine, subject = runtime._engine, make_subject(runtime._source, FREE)
    state = State(
        engine, engine.client(), subject.prompt_ids, runtime._source.abi(runtime.protocol, True)
    )
    matcher, logits = (
        ReplyMatcher(engine.tokens.grammars.of(subject)),
        next(TokenSequence(state, "fp32").follow([], {})).logits,
    )

    def first_token(seed):
        sampling = Sampling(temperature=1.5, seed=seed, **settings)
        return (
            Sampler(sampling, state.prompt_ids, engine.backend)
            .scores(matcher, 0, logits, False)
            .argmax()
        )

    counts = np.bincount(list(map(first_token, range(DRAWS))), minlength=len(logits))
    ids, penalty = torch.tensor([subject.prompt_ids]), settings.get("repetition_penalty", 1.0)
    steps = [RepetitionPenaltyLogitsProcessor(penalty), TemperatureLogitsWarper(1.5), *warpers]
    with torch.no_grad():
        scores = LogitsProcessorList(steps)(ids, stock(ids).logits[:, -1])
    expected = DRAWS * scores[0].double().softmax(-1).numpy()
    assert not counts[expected == 0].any()
    common, rare = expected >= 5, (expected > 0) & (expected < 5)
    pooled = [[*each[common], *[each[rare].sum()] * int(rare.any())] for each in (counts, expected)]
    assert len(pooled[0]) > 2
    assert chisquare(*pooled).pvalue > 0.001


def test_a_seed_gives_one_reply_alone_and_in_a_batch(runtime, store):
    cells = [drawn(FREE, seed=seed, choice=choice) for seed in (1, -1) for choice in (0, 1)]
    alone = [runtime.run(cell).text for cell in cells]
    with ThreadPoolExecutor(4) as threads:
        assert [each.text for each in threads.map(runtime.run, cells)] == alone
    assert len(set(alone)) == 4
    assert verify_log(store, replay=True).replayed == {"exact": 8}


def test_a_missing_seed_is_drawn_and_logged(runtime):
    first, second = runtime.run(drawn(FREE)), runtime.run(drawn(FREE))
    assert first.sampling.seed != second.sampling.seed
    assert runtime.run(replace(FREE, sampling=first.sampling)).text == first.text


@pytest.mark.parametrize("settings", [{}, {"top_k": 3, "frequency_penalty": 0.2}])
@pytest.mark.parametrize(
    ("rule", "keeps"),
    [
        ({"never_words": ["grey", "red", "one"], "max_push": 99}, r"(?!.*\b(grey|red|one)\b).*"),
        ({"regex": "(red|blue) (cat|dog)"}, "(red|blue) (cat|dog)"),
        ({"one_of": ["red fox", "blue"]}, "red fox|blue"),
        ({"json_schema": FLAG, "max_tokens": 24}, r'\{\s*"a"\s*:\s*(true|false)\s*\}'),
    ],
)
def test_any_rule_is_kept_and_replays(runtime, store, rule, keeps, settings):
    certified = runtime.certify(drawn(ask(**rule), seed=3, temperature=0.2, **settings))
    outcome = runtime.commit(certified.run_id)
    assert outcome.text, outcome.detail
    assert re.fullmatch(keeps, outcome.text, re.DOTALL)
    assert outcome.steered
    again = runtime.run(
        drawn(ask(**rule), seed=3, temperature=0.2, **settings), action=outcome.action
    )
    assert again.text == outcome.text
    assert verify_log(store, replay=True).replayed == {"exact": 2}


def test_a_cut_is_no_mask(runtime):
    greedy = runtime.run(cell := ask(never=["grey"], max_tokens=1, max_push=99))
    outcome = runtime.run(drawn(cell, temperature=0.01, top_k=1, seed=0))
    assert (outcome.text, outcome.steered[0].instead) == (greedy.text, " grey")
    assert runtime.run(drawn(FREE, top_k=1, temperature=5)).text == runtime.run(FREE).text


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_a_penalty_needs_no_temperature(runtime, penalty):
    cell = ask(any_text=True, max_tokens=30)
    plain, penalised = runtime.run(cell), runtime.run(drawn(cell, temperature=0, **{penalty: 2.0}))
    assert len(set(penalised.reply_ids)) > len(set(plain.reply_ids))


def test_logprobs_are_the_models_own(runtime, stock, store):
    outcome = runtime.run(drawn(FREE, seed=5, top_logprobs=3))
    with torch.no_grad():
        ids = torch.tensor([[*outcome.prompt_ids, *outcome.reply_ids[:-1]]])
        expected = stock(ids).logits[0, -len(outcome.reply_ids) :].log_softmax(-1)
    said = expected[range(len(expected)), outcome.reply_ids]
    assert outcome.logprobs == pytest.approx(said.tolist(), abs=0.3)
    _, reply = last_trial(store, outcome.run_id)
    best = [[each.logprob for each in step] for step in reply.alternatives]
    assert np.array(best) == pytest.approx(expected.topk(3).values.numpy(), abs=0.3)


def test_stock_kernels_sample_too(model, store, on_stock):
    with Runtime(model, store=store) as runtime:
        cell = drawn(ask(any_text=True, max_tokens=6), seed=1, top_p=0.9)
        assert runtime.run(cell).text == runtime.run(cell).text != runtime.run(FREE).text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"target": "a", "sampling": {"temperature": 1}}, "needs a rule"),
        ({"rule": {"any_text": True}, "sampling": {"temperature": -1}}, "temperature"),
        ({"rule": {"any_text": True}, "sampling": {"top_p": 0}}, "top_p"),
        ({"rule": {"any_text": True}, "sampling": {"typical_p": 1}}, "typical_p"),
    ],
)
def test_bad_settings_are_named(fields, message):
    with pytest.raises(BadInput, match=message):
        Cell.parse({"prompt": "p"} | fields)
