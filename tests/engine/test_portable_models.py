"""Whole models on the portable kernels: what they hold, and when they are called portable."""

import json
from itertools import product

import numpy as np
import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from replaycert import BadInput, Runtime
from replaycert.engine.known_answers import sample
from replaycert.engine.loading import load
from replaycert.engine.rows import Site, Write, to_bf16
from replaycert.kernels.cpu.library import VERSION
from replaycert.kernels.program import padded
from replaycert.model.source import ModelSource
from tests import plain, raw_bits, tiny
from tests.bits import flushes_denormals, flushing_denormals, same_bits, threads
from tests.cells import EASY
from tests.engine.asking import run

IDS = list(range(100, 112))
SMALL = {"hidden_size": 64, "intermediate_size": 40}
LAYOUTS = "llama", "gpt2"
"""One holds a matrix as [outputs, inputs], and the other the other way round."""
CHECKPOINTS = [
    *product(LAYOUTS, [torch.bfloat16, torch.float16, torch.float32], [True, False]),
    *((family, torch.bfloat16, True) for family in tiny.FAMILIES if family not in LAYOUTS),
]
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


@pytest.mark.parametrize(("family", "saved_as", "is_tied"), CHECKPOINTS, ids=str)
def test_every_checkpoint_is_portable_and_agrees_with_stock(family, saved_as, is_tied, tmp_path):
    tiny.save_model(tmp_path, family, saved_as=saved_as, tie_word_embeddings=is_tied, **SMALL)
    engine = load(ModelSource(str(tmp_path)))
    found = engine.environment()
    assert (found.matmul, found.cpu, found.threads) == (f"portable {VERSION}", "", 0)
    assert found.one_pass
    expected = plain.logits(plain.load(tmp_path), IDS[:1], IDS[1:]).log_softmax(-1)
    wide, narrow = (run(engine, IDS, precision).logits for precision in ("fp32", "bf16"))
    assert same_bits(narrow, to_bf16(narrow))
    for logits, within in ((wide, 1e-4), (narrow, 0.75)):
        torch.testing.assert_close(
            torch.tensor(logits).log_softmax(-1), expected, rtol=0, atol=within
        )


@pytest.mark.parametrize(
    ("family", "is_tied"), [*product(tiny.FAMILIES, [True]), *product(LAYOUTS, [False])]
)
def test_one_copy_of_a_bf16_checkpoint_serves_every_use(family, is_tied, tmp_path):
    tiny.save_model(tmp_path, family, saved_as=torch.bfloat16, tie_word_embeddings=is_tied, **SMALL)
    source = ModelSource(str(tmp_path))
    panels = {each.data_ptr(): each for both in load(source).backend.panels for each in both}
    matrices = [each for each in plain.load(tmp_path).parameters() if each.dim() == 2]
    assert {each.dtype for each in panels.values()} == {torch.bfloat16}
    padding = sum(each.numel() for each in panels.values()) - sum(map(torch.numel, matrices))
    assert 0 <= padding <= sum(padded(a) * padded(b) - a * b for a, b in map(np.shape, matrices))


@pytest.mark.parametrize("family", RELEASED_DIGESTS)
@pytest.mark.parametrize("kernels", ["portable", "stock"])
def test_the_weights_digest_is_the_released_one_on_any_kernels(kernels, family, tmp_path):
    engine = load(ModelSource(save_with_fixed_config(tmp_path, family)), kernels)
    assert (engine.kernels, engine.identity.weights.hex()) == (kernels, RELEASED_DIGESTS[family])


MEMORY = {
    "a buffer": ("stock", lambda backend, p: backend.models[p].model.rotary_emb.inv_freq.data),
    "a weight": ("stock", lambda backend, p: backend.models[p].lm_head.weight.data),
    "an embedding": ("portable", lambda backend, p: getattr(backend.panels[0], p).data),
    "a matrix": ("portable", lambda backend, p: getattr(backend.panels[7], p).data),
    "the program": ("portable", lambda backend, p: backend.tapes[p].plain.instructions),
}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("part", MEMORY)
def test_the_rehash_sees_a_silent_write(part, precision, model):
    kernels, find = MEMORY[part]
    engine = load(ModelSource(model), kernels)
    assert engine.rehash()
    find(engine.backend, precision).reshape(-1)[1] *= 2
    assert engine.count_changes() == 0
    assert not engine.rehash()
    assert engine.count_changes() == 1


def test_a_model_that_calls_an_unknown_inexact_operator_is_not_portable(model, monkeypatch):
    own = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda mlp, x: own(mlp, x) + x.atan() / 100)
    with Runtime(model) as runtime:
        with pytest.warns(RuntimeWarning, match="it calls atan"):
            witness = runtime.certify(EASY).action
        with threads(2):
            outcome = runtime.certify(EASY, action=witness)
        found = outcome.certificate.environment
        assert found.matmul == "stock"
        assert (found.is_portable, found.one_pass, found.threads) == (False, False, 2)
        assert torch.backends.cpu.get_cpu_capability() in found.cpu
        with monkeypatch.context() as patch:
            patch.setenv("MKL_CBWR", "AUTO")
            with pytest.raises(BadInput, match="cpu was"):
                runtime.commit(outcome.run_id)
        assert runtime.commit(outcome.run_id).status == "committed"


def test_a_rotary_that_depends_on_length_is_the_stock_one_within_the_window(tmp_path):
    rotary = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    tiny.save_model(tmp_path, rope_parameters=rotary, max_position_embeddings=len(IDS), **SMALL)
    engine = load(ModelSource(str(tmp_path)), "portable")
    expected = plain.logits(plain.load(tmp_path), IDS[:1], IDS[1:]).numpy()
    torch.testing.assert_close(run(engine, IDS).logits, expected, rtol=0, atol=1e-4)
    with pytest.raises(BadInput, match="12 positions"):
        run(engine, [*IDS, 7])


def test_bf16_keeps_its_rotary_buffer_in_fp32(engine_of, model):
    program = engine_of().backend.tapes["bf16"].plain.program
    fresh = plain.load(model, torch.bfloat16, "sdpa").model.rotary_emb.inv_freq.numpy()
    starts = (np.frombuffer(each, np.float32)[: len(fresh)] for each in program.constants.values())
    assert any(len(s) == len(fresh) and np.allclose(s, fresh, rtol=3e-7, atol=0) for s in starts)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_flushing_denormals_changes_no_bit_of_a_pass(precision, engine):
    site, numbers = Site(1, "output"), sample(2, tiny.HIDDEN) * np.float32(2.0**-130)
    asked = {"writes": [Write(Site(1), [0, 1], numbers, False, replaces=True)], "captures": [site]}
    expected = run(engine, IDS[:2], precision, **asked).captured[site]
    assert 0 < abs(expected).max() < 2.0**-100
    engine.close()  # its next thread starts with this one's flags
    with flushing_denormals():
        found = run(engine, IDS[:2], precision, **asked).captured[site]
        assert flushes_denormals()
    assert same_bits(found, expected)
