"""Whole models on the portable kernels: what they hold, and when they are called portable."""

import json

import pytest
import torch
from replaycert.engine.forward import forward
from replaycert.engine.passes import Site, Write
from replaycert.kernels.known_answers import VERSION, sample
from transformers.models.llama.modeling_llama import LlamaMLP

from replaycert import BadInput, Runtime
from replaycert.model.source import ModelSource
from tests import plain, raw_bits, tiny
from tests.bits import flushes_denormals, flushing_denormals, same_bits, threads
from tests.cells import EASY

IDS = list(range(100, 112))
SMALL = {"hidden_size": 64, "intermediate_size": 40}
# What the first release, which had no portable kernels, gives for `save_with_fixed_config`.
RELEASED_DIGESTS = {
    "llama": "f77c76e699969d5b434df8e6eb554b46100dcf975601ea9a62cd959030122afb",
    "qwen2": "d7e0db3176a9884dd2751265c35847c54b11a57c29d6b135b33dc78d996cbe05",
    "gpt2": "191ac98f07230c9e7644476796f1ea4c9d021ca907ce3151faf4be55cec87882",
}


def save_with_fixed_config(folder, family):
    """A config is in the digest, and what transformers writes there varies by its version."""
    path = raw_bits.save_model(folder, family) / "config.json"
    config = json.loads(path.read_text())
    names = "model_type", "vocab_size", "tie_word_embeddings", "num_hidden_layers", "head_dim"
    names += "num_key_value_heads", "n_embd", "n_head", "n_layer", "n_positions"
    kept = {name: config[name] for name in (*names, *raw_bits.SMALL) if name in config}
    path.write_text(json.dumps(kept))
    return str(folder)


def panels_of(pair):
    """The address and type of each distinct copy."""
    buffers = (each for n in pair.networks.values() for each in n.model.named_buffers())
    return {(tensor.data_ptr(), tensor.dtype) for name, tensor in buffers if "panels" in name}


@pytest.mark.parametrize("is_tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("saved_as", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_checkpoint_is_portable_and_agrees_with_stock(family, saved_as, is_tied, tmp_path):
    tiny.save_model(tmp_path, family, saved_as=saved_as, tie_word_embeddings=is_tied, **SMALL)
    pair = ModelSource(str(tmp_path)).load()
    found = pair.environment()
    assert (found.matmul, found.cpu, found.threads) == (f"portable {VERSION}", "", 0)
    assert found.one_pass
    expected = plain.logits(plain.load(tmp_path), IDS[:1], IDS[1:]).log_softmax(-1)
    wide, narrow = (forward(pair.networks[p], [IDS]).logits[0] for p in ("fp32", "bf16"))
    torch.testing.assert_close(wide.log_softmax(-1), expected, rtol=0, atol=1e-4)
    assert narrow.dtype == torch.bfloat16
    torch.testing.assert_close(narrow.float().log_softmax(-1), expected, rtol=0, atol=0.75)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_gradients_are_those_of_the_stock_model(family, tmp_path):
    tiny.save_model(tmp_path, family, saved_as=torch.bfloat16, **SMALL)
    gradients = []
    for kernels in ("portable", "stock"):
        values = (sample(2, SMALL["hidden_size"]) / 100).requires_grad_()
        network = ModelSource(str(tmp_path)).load(kernels).networks["fp32"]
        logits = forward(network, [IDS], writes=[Write(Site(0), [3, 9], values)]).logits
        logits.backward(sample(*logits.shape))
        gradients.append(values.grad)
    ours, stock = gradients
    assert (ours - stock).norm() < 1e-4 * stock.norm()


@pytest.mark.parametrize("is_tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_one_copy_of_a_bf16_checkpoint_serves_every_use(family, is_tied, tmp_path):
    tiny.save_model(tmp_path, family, saved_as=torch.bfloat16, tie_word_embeddings=is_tied, **SMALL)
    source = ModelSource(str(tmp_path))
    pair, matrices = source.load(), sum(each.dim() == 2 for each in source._skeleton.parameters())
    assert [dtype for _, dtype in panels_of(pair)] == [torch.bfloat16] * matrices
    for network in pair.networks.values():  # and no other copy is kept
        assert max(each.untyped_storage().nbytes() for each in network.model.parameters()) <= 1024


@pytest.mark.parametrize("family", RELEASED_DIGESTS)
@pytest.mark.parametrize("kernels", ["portable", "packed", "stock"])
def test_the_weights_digest_is_the_released_one_on_any_kernels(kernels, family, tmp_path):
    pair = ModelSource(save_with_fixed_config(tmp_path, family)).load(kernels)
    assert (pair.kernels, pair.identity.weights.hex()) == (kernels, RELEASED_DIGESTS[family])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("kernels", "name"),
    [
        ("portable", "model.rotary_emb.inv_freq"),
        ("packed", "model.rotary_emb.inv_freq"),
        ("stock", "model.rotary_emb.inv_freq"),
        ("portable", "model.layers.2.mlp.up_proj.panels"),
        ("portable", "model.embed_tokens.panels"),
    ],
)
def test_the_rehash_sees_a_silent_write(kernels, name, precision, model):
    pair = ModelSource(model).load(kernels)
    assert pair.rehash()
    pair.networks[precision].model.get_buffer(name).data.view(-1)[1] *= 2
    assert pair.count_changes() == 0
    assert not pair.rehash()
    assert pair.count_changes() == 1


def test_a_model_that_calls_an_unknown_inexact_operator_is_not_portable(model, monkeypatch):
    own = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda mlp, x: own(mlp, x) + x.atan() / 100)
    with Runtime(model) as runtime:
        witness = runtime.certify(EASY).action
        with threads(2):
            outcome = runtime.certify(EASY, action=witness)
        found = outcome.certificate.environment
        assert found.matmul == f"portable {VERSION} but for atan, so not portable"
        assert (found.is_portable, found.one_pass, found.threads) == (False, False, 2)
        assert torch.backends.cpu.get_cpu_capability() in found.cpu
        with monkeypatch.context() as patch:
            patch.setenv("MKL_CBWR", "AUTO")
            with pytest.raises(BadInput, match="cpu was"):
                runtime.commit(outcome.run_id)
        assert runtime.commit(outcome.run_id).status == "committed"


def test_a_rotary_that_depends_on_length_is_decoded_token_by_token(tmp_path):
    rotary = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    tiny.save_model(tmp_path, rope_parameters=rotary, **SMALL)
    found = ModelSource(str(tmp_path)).load().environment()
    assert (found.is_portable, found.one_pass) == (True, False)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_flushing_denormals_changes_no_bit_of_a_pass(precision, pair_of):
    network, site = pair_of().networks[precision], Site(1, "output")
    faint = Write(Site(1), [0, 1], sample(2, tiny.HIDDEN) * 2.0**-130, False, replaces=True)

    def run():
        return forward(network, [IDS[:2]], writes=[faint], captures=[site]).captured[site]

    expected = run()
    assert 0 < expected.abs().max() < 2.0**-100
    with flushing_denormals():
        found = run()
        assert flushes_denormals()
    assert same_bits(found, expected)
