import pytest
import torch
from replaycert.engine.forward import forward
from replaycert.engine.passes import Site, Write

from replaycert.engine import forward as forward_module
from tests import plain
from tests.tiny import FAMILIES, HIDDEN

IDS = [[10, 11, 12], [20, 21, 22]]
KINDS = "input", "attention", "mlp", "output"
VALUES = torch.linspace(-1, 1, HIDDEN)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_write_changes_its_rows_by_its_values_and_nothing_else(family, kind, pair_of):
    network, site = pair_of(family).networks["fp32"], Site(1, kind)
    clean = forward(network, IDS, captures=[site]).captured[site]
    written = forward(network, IDS, writes=[Write(site, [1], VALUES, False)], captures=[site])
    change = written.captured[site] - clean
    torch.testing.assert_close(change[:, 1], VALUES.expand(2, -1))
    assert not change[:, [0, 2]].any()
    assert written.fired == [1]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_block_adds_exactly_its_two_updates(family, pair_of):
    sites = [Site(2, kind) for kind in KINDS]
    captured = forward(pair_of(family).networks["fp32"], IDS, captures=sites).captured
    torch.testing.assert_close(sum(captured[site] for site in sites[:3]), captured[sites[3]])


def test_a_relative_write_is_in_units_of_the_norm_taken_in_fp32(pair_of):
    network, site = pair_of().networks["bf16"], Site(1)
    old = forward(network, IDS, captures=[site]).captured[site][:, 2]
    new = forward(network, IDS, writes=[Write(site, [2], VALUES / 99)], captures=[site]).captured
    change = (old.float().norm(dim=-1, keepdim=True) * (VALUES / 99)).bfloat16()
    assert torch.equal(new[site][:, 2].bfloat16(), old + change)


@pytest.mark.parametrize("family", FAMILIES)
def test_self_patching_the_last_block_changes_nothing(family, pair_of):
    network, site = pair_of(family).networks["fp32"], Site(3, "output")
    clean = forward(network, IDS, captures=[site])
    patch = Write(site, [0, 1, 2], clean.captured[site], relative=False, replaces=True)
    assert torch.equal(forward(network, IDS, writes=[patch]).logits, clean.logits)


@pytest.mark.parametrize("kernels", ["packed", "stock"])
def test_bf16_is_loaded_and_not_cast(kernels, pair_of, model):
    ids = [[token % 300 for token in range(512)]]
    fresh = plain.load(model, torch.bfloat16, "sdpa")
    with torch.no_grad():
        expected = fresh(torch.tensor(ids)).logits
    assert torch.equal(forward(pair_of("llama", kernels).networks["bf16"], ids).logits, expected)


def test_portable_bf16_keeps_its_rotary_buffer_in_fp32(pair_of, model):
    ours = pair_of().networks["bf16"].model.model.rotary_emb.inv_freq
    fresh = plain.load(model, torch.bfloat16, "sdpa").model.rotary_emb.inv_freq
    torch.testing.assert_close(ours, fresh, rtol=3e-7, atol=0)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_error_mid_pass_removes_our_hooks_and_only_ours(error, pair_of, monkeypatch):
    pair = pair_of()
    network = pair.networks["fp32"]
    clean = forward(network, IDS).logits

    def fail(*_):
        raise error

    with network.model.model.layers[1].register_forward_pre_hook(lambda *_: None):
        with monkeypatch.context() as patch:
            patch.setattr(forward_module, "_apply", fail)
            with pytest.raises(error):
                forward(network, IDS, writes=[Write(Site(1), [0], VALUES)], captures=[Site(2)])
        assert pair.count_hooks() == 1
    assert torch.equal(forward(network, IDS).logits, clean)
    assert pair.count_hooks() == 0
