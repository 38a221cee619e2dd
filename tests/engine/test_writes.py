"""Writes and captures, which mean the same on both back ends."""

import numpy as np
import pytest
import torch

from replaycert.engine import stock
from replaycert.engine.rows import Site, Write, to_bf16
from tests import plain
from tests.bits import same_bits
from tests.engine.asking import run
from tests.tiny import FAMILIES, HIDDEN

IDS = [10, 11, 12]
KINDS = "input", "attention", "mlp", "output"
VALUES = np.linspace(-1, 1, HIDDEN, dtype=np.float32)


@pytest.fixture(params=["portable", "stock"])
def kernels(request):
    return request.param


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_write_changes_its_rows_by_its_values_and_nothing_else(family, kind, kernels, engine_of):
    engine, site = engine_of(family, kernels), Site(1, kind)
    clean = run(engine, IDS, captures=[site]).captured[site]
    written = run(engine, IDS, writes=[Write(site, [1], VALUES, relative=False)], captures=[site])
    change = written.captured[site] - clean
    torch.testing.assert_close(change[1], VALUES)
    assert not change[[0, 2]].any()
    assert written.fired == [1]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_block_adds_exactly_its_two_updates(family, kernels, engine_of):
    sites = [Site(2, kind) for kind in KINDS]
    captured = run(engine_of(family, kernels), IDS, captures=sites).captured
    torch.testing.assert_close(sum(captured[site] for site in sites[:3]), captured[sites[3]])


def test_a_relative_write_is_in_units_of_the_norm_taken_in_fp32(kernels, engine_of):
    engine, site = engine_of("llama", kernels), Site(1)
    old = run(engine, IDS, "bf16", captures=[site]).captured[site][2]
    new = run(engine, IDS, "bf16", writes=[Write(site, [2], VALUES / 99)], captures=[site])
    change = to_bf16(np.linalg.norm(old) * (VALUES / 99))
    assert same_bits(new.captured[site][2], to_bf16(old + change))


@pytest.mark.parametrize("family", FAMILIES)
def test_self_patching_the_last_block_changes_nothing(family, kernels, engine_of):
    engine, site = engine_of(family, kernels), Site(3, "output")
    clean = run(engine, IDS, captures=[site])
    patch = Write(site, [0, 1, 2], clean.captured[site], relative=False, replaces=True)
    assert same_bits(run(engine, IDS, writes=[patch]).logits, clean.logits)


def test_rows_with_no_logits_are_still_written_and_captured(kernels, engine_of):
    engine, site = engine_of("llama", kernels), Site(3, "output")
    asked = {"writes": [Write(site, [0, 2], VALUES / 99)], "captures": [site]}
    whole = run(engine, IDS, **asked)
    for first in (2, 3):
        found = run(engine, IDS, logits_from=first, **asked)
        assert (len(found.logits), found.fired) == (3 - first, [1])
        assert same_bits(found.captured[site], whole.captured[site])


def test_stock_bf16_is_loaded_and_not_cast(engine_of, model):
    ids = [token % 300 for token in range(512)]
    with torch.no_grad():
        expected = plain.load(model, torch.bfloat16, "sdpa")(torch.tensor([ids])).logits[0]
    assert same_bits(run(engine_of("llama", "stock"), ids, "bf16").logits, expected.float().numpy())


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_error_mid_pass_removes_our_hooks_and_only_ours(error, engine_of, monkeypatch):
    engine = engine_of("llama", "stock")
    clean = run(engine, IDS).logits

    def fail(*_):
        raise error

    with engine.backend.models["fp32"].model.layers[1].register_forward_pre_hook(lambda *_: None):
        with monkeypatch.context() as patch:
            patch.setattr(stock._Branch, "_write", fail)
            with pytest.raises(error):
                run(engine, IDS, writes=[Write(Site(1), [0], VALUES)], captures=[Site(2)])
        assert engine.backend.count_hooks() == 1
    assert same_bits(run(engine, IDS).logits, clean)
    assert engine.backend.count_hooks() == 0
