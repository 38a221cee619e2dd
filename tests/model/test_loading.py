import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification

from replaycert import BadInput, Runtime
from replaycert.engine.loading import load
from replaycert.model.source import ModelSource
from tests.cells import EASY


@pytest.fixture
def copy(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "homemade"}, "'homemade' is unsupported.*own code is never run"),
        ({"model_type": "t5"}, "'t5' is unsupported: it is no causal language model"),
        ({"quantization_config": {"quant_method": "gptq"}}, r"quantised \(gptq\)"),
        ({"intermediate_size": 2**31}, "too large: its weights in FP32 and BF16 need"),
    ],
)
def test_a_model_is_refused_from_its_config_alone(changes, cause, copy):
    (copy / "model.safetensors").unlink()
    edit_config(copy, **changes)
    with pytest.raises(BadInput, match=cause):
        ModelSource(str(copy))


def edit_config(folder, **changes):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


def edit_tensors(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "other", {"format": "pt"})
    (folder / "other").replace(folder / "model.safetensors")


def test_a_checkpoint_that_lacks_a_tensor_is_refused(copy):
    edit_tensors(copy, lambda tensors: {n: t for n, t in tensors.items() if n != "lm_head.weight"})
    with pytest.raises(BadInput, match=r"lm_head\.weight"):
        load(ModelSource(str(copy)))


def test_tensors_that_a_config_leaves_unused_are_refused(copy):
    edit_config(copy, num_hidden_layers=3)
    with pytest.raises(BadInput, match=r"would go unused, first model\.layers\.3\."):
        load(ModelSource(str(copy)))


def test_a_classifiers_checkpoint_is_refused(model_of, copy):
    AutoModelForSequenceClassification.from_pretrained(
        model_of(tie_word_embeddings=True)
    ).save_pretrained(copy)
    with pytest.raises(BadInput, match=r"score\.weight: it was saved as LlamaForSequenceClass"):
        load(ModelSource(str(copy)))


def test_a_stale_config_is_named_as_the_cause(copy):
    edit_config(copy, intermediate_size=64)
    with pytest.raises(BadInput, match=r"\[256, 96\] in its files.*says \[256, 64\]\. Use the"):
        load(ModelSource(str(copy)))


def test_a_compiled_models_names_are_named_as_the_cause(copy):
    edit_tensors(copy, lambda tensors: {f"_orig_mod.{n}": t for n, t in tensors.items()})
    with pytest.raises(BadInput, match=r"'_orig_mod\.', since it was saved inside torch\.compile"):
        load(ModelSource(str(copy)))


@pytest.mark.parametrize(
    "setting", [{"output_hidden_states": True}, {"return_dict": False}, {"output_attentions": True}]
)
def test_a_configs_choice_of_outputs_is_overridden(setting, copy):
    edit_config(copy, **setting)
    with Runtime(copy) as runtime:
        assert runtime.run(EASY).status == "committed"


def test_pickled_weights_are_never_read(copy):
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    with pytest.raises(BadInput, match="safetensors"):
        load(ModelSource(str(copy)))


@pytest.mark.parametrize("device", ["tpu", "cuda:99", "meta"])
def test_an_unusable_device_is_refused(device, model):
    with pytest.raises(BadInput, match="device"):
        ModelSource(model, device=device)


@pytest.mark.parametrize("device", ["cuda:128", "cuda:255", "cuda:256"])
def test_a_device_number_that_torch_would_wrap_is_refused(device, model):
    with pytest.raises(BadInput, match=f"{device}.*above 127"):
        ModelSource(model, device=device)


def test_stock_kernels_ask_torch_for_the_device_and_not_for_cuda_bindings(model, monkeypatch):
    monkeypatch.setenv("REPLAYCERT_MATMUL", "stock")
    with pytest.raises(BadInput, match="stock kernels need the device cuda:99"):
        ModelSource(model, device="cuda:99")


def test_identity_follows_contents_and_not_the_folder(copy, model, model_of):
    ours = load(ModelSource(model)).identity
    assert not ours.differences(load(ModelSource(str(copy))).identity)
    [difference] = ours.differences(load(ModelSource(model_of(seed=1))).identity)
    assert "weights" in difference
