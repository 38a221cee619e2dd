import copy

import peft
import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from replaycert import BadInput, Runtime, verify_log
from tests import plain
from tests.cells import EASY


@pytest.fixture
def loaded(model):
    return AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)


def described(model):
    modules = [(type(m), m.training, len(m._forward_hooks)) for m in model.modules()]
    tensors = [(t.data_ptr(), t._version, t.dtype, t.requires_grad) for t in model.parameters()]
    return modules, tensors, model.config.to_dict(), model.config._attn_implementation


@pytest.mark.parametrize("kernels", ["portable", "stock"])
def test_a_loaded_model_is_left_as_it_was(kernels, loaded, monkeypatch):
    monkeypatch.setenv("REPLAYCERT_MATMUL", kernels)
    model, tokenizer = loaded
    model.train()
    before, weights = described(model), copy.deepcopy(model.state_dict())
    with Runtime(model, tokenizer) as runtime:
        assert runtime.run(EASY).status == "committed"
        assert described(model) == before
        assert all(torch.equal(weights[name], now) for name, now in model.state_dict().items())
        model.lm_head.weight.data.zero_()  # nor does later training reach our copy
        assert runtime.recheck()


def test_it_is_the_same_model_as_its_files(loaded, runtime, store):
    by_name = runtime.certify(EASY)
    with Runtime(*loaded) as in_memory:
        outcome = in_memory.certify(EASY, action=by_name.action)
        assert in_memory.commit(by_name.run_id).status == "committed"
    assert (outcome.model, outcome.certificate) == (by_name.model, by_name.certificate)
    assert verify_log(store, replay=True).replayed == {"exact": 2}


def test_a_changed_model_is_certified_as_it_is_and_replays_once_it_is_saved(
    loaded, store, tmp_path
):
    model, tokenizer = loaded
    model.lm_head.weight.data *= 1.5
    with Runtime(model, tokenizer=tokenizer) as runtime:
        outcome = runtime.certify(EASY)
    expected = plain.scores(model, outcome.prompt_ids, outcome.candidate_ids)
    assert outcome.certificate.fp32.unsteered == pytest.approx(expected, abs=1e-4)
    with pytest.raises(BadInput, match="not the logged"):
        verify_log(store, replay=True)
    model.save_pretrained(tmp_path / "saved")
    tokenizer.save_pretrained(tmp_path / "saved")
    assert verify_log(store, replay=True, model=tmp_path / "saved").replayed == {"exact": 1}


def test_what_is_not_a_stock_language_model_is_refused(loaded, model):
    own, tokenizer = loaded
    with pytest.raises(BadInput, match="give its `tokenizer`"):
        Runtime(own)
    with pytest.raises(BadInput, match="`tokenizer` goes with"):
        Runtime(model, tokenizer)
    with pytest.raises(BadInput, match="not a Linear"):
        Runtime(torch.nn.Linear(1, 1), tokenizer)
    with pytest.raises(BadInput, match="it is a LlamaModel"):
        Runtime(AutoModel.from_pretrained(model), tokenizer)
    wrapped = peft.get_peft_model(own, peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(BadInput, match="merge_and_unload"):
        Runtime(wrapped, tokenizer)
    with pytest.raises(BadInput, match="merge that first"):
        Runtime(own, tokenizer)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: setattr(m.layers[0].mlp, "act_fn", torch.nn.ReLU()), "mlp.act_fn' is not"),
        (lambda m: setattr(m.norm, "forward", lambda rows: rows), "norm' is not"),
        (lambda m: m.rotary_emb.inv_freq.mul_(0.5), "inv_freq is not"),
    ],
)
def test_a_change_that_our_copy_would_lose_is_refused(change, cause, loaded):
    change(loaded[0].model)
    with pytest.raises(BadInput, match=cause):
        Runtime(*loaded)
