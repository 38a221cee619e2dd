"""The portable backward pass, against autograd on the stock model."""

import numpy as np
import pytest
import torch

from replaycert.engine import scheduler
from replaycert.engine.known_answers import sample
from replaycert.engine.loading import load
from replaycert.engine.rows import Context, Gradient, ResumePoint, Rows, Site, Write
from replaycert.model.source import ModelSource
from tests import plain, raw_bits, tiny
from tests.bits import same_bits
from tests.engine.asking import run

PROMPT, IDS = range(50, 71), range(100, 112)
TREE = [-1, 0, 1, 1, 0, 4, 5, -1, 7, 8, 6, 10]
GPTJ = {"rotary_dim": 16}


def both_engines(folder):
    return [load(ModelSource(str(folder)), kernels) for kernels in ("portable", "stock")]


def writes_to(engine):
    """Of every kind, at every kind of site that the family has."""
    values = sample(2, engine.identity.hidden) / 100
    writes = [
        Write(Site(0), [0, 9], values),
        Write(Site(1), [0, 5], values),
        Write(Site(1), [5, 8], -values),
        Write(Site(2, "output"), [4, 11], values * 50, relative=False, replaces=True),
    ]
    updates = [site for site in engine.architecture.sites if site.kind in ("attention", "mlp")]
    return writes + [Write(site, [1, 7], values, relative=False) for site in updates[2:4]]


def differentiable(engine, precision="fp32", **asked):
    after = run(engine, PROMPT, precision, keeps=True).kept
    return Rows(after, IDS, differentiable=True, **{"writes": writes_to(engine)} | asked)


def gradients(engine, *rows, threads=1):
    client = engine.client(threads=threads)
    asked = (Gradient(each, sample(*each.logits.shape)) for each in client.run(*rows))
    return client.pull_back(*asked)


def assert_close(engines, within, **asked):
    [ours], [stock] = (gradients(each, differentiable(each, **asked)) for each in engines)
    for found, expected in zip(ours, stock, strict=True):
        assert np.linalg.norm(found - expected) < within * np.linalg.norm(expected)


@pytest.mark.parametrize("family", raw_bits.FAMILIES)
def test_they_are_those_of_the_stock_model(family, tmp_path):
    kind, settings = raw_bits.FAMILIES[family]
    engines = both_engines(tiny.save_model(tmp_path, kind, saved_as=torch.bfloat16, **settings))
    assert_close(engines, 1e-4)
    assert_close(engines, 1e-4, parents=TREE)
    assert_close(engines, 1e-4, logits_from=10)


@pytest.mark.parametrize(("precision", "within"), [("fp32", 0.02), ("bf16", 0.15)])
def test_they_are_close_for_a_wider_checkpoint(precision, within, engine_of):
    """The backward pass reads the weights as BF16."""
    assert_close([engine_of(), engine_of("llama", "stock")], within, precision=precision)


def test_differentiable_rows_have_the_bits_of_plain_ones(engine_of):
    rows = differentiable(engine_of(), parents=TREE)
    saved, unsaved = engine_of().client().run(rows, rows.but(differentiable=False))
    assert same_bits(saved.logits, unsaved.logits)


def test_company_chunks_and_threads_change_no_bit(engine_of, monkeypatch):
    engine = engine_of("gemma2")
    rows = differentiable(engine), differentiable(engine, "bf16", parents=TREE, logits_from=3)
    alone = [gradients(engine, each)[0] for each in rows]
    monkeypatch.setattr(scheduler, "LEAST_SHARE", 5)
    monkeypatch.setattr(scheduler, "ROWS_ALONE", 5)
    for found, expected in zip(gradients(engine, *rows, threads=2), alone, strict=True):
        assert all(map(same_bits, found, expected))


def test_taking_up_midway_changes_no_bit(engine_of):
    engine, site = engine_of(), Site(1)
    rows = differentiable(engine, writes=writes_to(engine)[1:])
    [below] = engine.client().run(rows.but(writes=[], captures=[site]))
    whole, midway = gradients(engine, rows, rows.but(midway=ResumePoint(1, below.captured[site])))
    assert all(map(same_bits, whole, midway))


@pytest.mark.parametrize("kernels", ["portable", "stock"])
def test_one_result_can_be_pulled_back_twice(kernels, engine_of):
    engine = engine_of("llama", kernels)
    client = engine.client()
    [result] = client.run(Rows(Context("fp32"), IDS, writes=writes_to(engine), differentiable=True))
    given = sample(*result.logits.shape)
    once, doubled = client.pull_back(Gradient(result, given), Gradient(result, given * 2))
    assert once[0].any()
    assert all(map(same_bits, (each * 2 for each in once), doubled))


@pytest.mark.parametrize(
    ("family", "settings", "is_split"),
    [("llama", {}, True), ("granite", {}, True), ("gemma2", {}, True), ("gptj", GPTJ, False)],
)
def test_a_few_logits_are_those_of_the_whole_head(family, settings, is_split, tmp_path):
    """A scale or a cap may follow a part of the head, but not a bias."""
    folder = tiny.save_model(tmp_path, family, saved_as=torch.bfloat16, **settings)
    if not is_split:
        model = plain.load(folder)
        model.lm_head.bias.data = torch.linspace(-1, 1, len(model.lm_head.bias))
        model.bfloat16().save_pretrained(folder)
    engine = load(ModelSource(str(folder)), "portable")
    client, tokens = engine.client(), np.array([3, 130, 131, engine.tokens.vocabulary - 1])
    rows = differentiable(engine, "bf16")
    whole, few = client.run(rows, rows.but(logits_of=tokens))
    assert (few.saved.head_part is not None) == is_split
    assert same_bits(few.logits, whole.logits[:, tokens])
    given = np.zeros_like(whole.logits)
    given[:, tokens] = sample(*few.logits.shape)
    pulled = client.pull_back(Gradient(whole, given), Gradient(few, given[:, tokens]))
    assert pulled[0][0].any()
    assert all(map(np.array_equal, *pulled))
