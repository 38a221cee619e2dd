import json
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from replaycert import Action, BadInput, Runtime, verify_log
from replaycert.engine.loading import load
from replaycert.model.checkpoint import PLAIN_INITIALISATIONS
from replaycert.model.source import ModelSource
from tests import plain
from tests.cells import EASY
from tests.tiny import HIDDEN


def adapted(base, **settings):
    lora = peft.LoraConfig(
        target_modules=["q_proj", "down_proj"], init_lora_weights=False, **settings
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora).eval()


def edit_adapter(folder, **changes):
    settings = folder / "adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | changes))


@pytest.fixture(params=["alone", "beside its base"])
def folder(request, model, tmp_path):
    if request.param == "beside its base":
        shutil.copytree(model, tmp_path / "adapter")
    adapted(model).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def test_an_adapter_is_merged_and_is_in_the_digest(folder, model, store):
    with Runtime(folder) as runtime:
        outcome = runtime.certify(EASY, protocol="paper")
    asked = outcome.prompt_ids, outcome.candidate_ids
    unsteered = outcome.certificate.fp32.unsteered
    assert unsteered == pytest.approx(plain.scores(adapted(model), *asked), abs=1e-4)
    assert unsteered != pytest.approx(plain.scores(plain.load(model), *asked), abs=0.01)
    assert outcome.model.weights != load(ModelSource(model)).identity.weights
    assert verify_log(store, replay=True).replayed == {"exact": 1}


@pytest.mark.parametrize(
    "initialisation",
    ["pissa", "pissa_niter_2", "olora", "OLoRA", "corda", "astra", "loftq", "lora_ga", "unheard"],
)
def test_an_initialisation_that_may_rewrite_the_base_is_refused(initialisation, folder):
    edit_adapter(folder, init_lora_weights=initialisation)
    with pytest.raises(BadInput, match=f"'{initialisation}'.*plain LoRA.*path_initial_model_for"):
        ModelSource(str(folder))


def test_kasa_is_refused(folder):
    edit_adapter(folder, kasa_config={})
    with pytest.raises(BadInput, match="KaSA, which rewrites"):
        ModelSource(str(folder))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("initialisation", PLAIN_INITIALISATIONS)
def test_the_accepted_initialisations_leave_the_base_alone(initialisation, model):
    base = AutoModelForCausalLM.from_pretrained(model)
    layer = base.model.layers[0].self_attn.q_proj
    before = layer.weight.clone()
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=initialisation)
    peft.get_peft_model(base, lora, low_cpu_mem_usage=initialisation == "eva")
    assert torch.equal(layer.weight, before)


@pytest.mark.filterwarnings("ignore")
def test_a_pissa_adapter_runs_once_it_is_converted(model, tmp_path):
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa_niter_2")
    trained = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), lora).eval()
    trained.peft_config["default"].init_lora_weights = True
    trained.save_pretrained(start := str(tmp_path / "start"))
    trained.peft_config["default"].init_lora_weights = "pissa_niter_2"
    for name, parameter in trained.named_parameters():
        if "lora_B" in name:
            parameter.data *= 1.5
    trained.save_pretrained(tmp_path / "plain", path_initial_model_for_weight_conversion=start)
    with Runtime(tmp_path / "plain") as runtime:
        outcome = runtime.certify(EASY, action=Action(torch.zeros(3, 3, HIDDEN)))
    expected = plain.scores(trained, outcome.prompt_ids, outcome.candidate_ids)
    assert outcome.certificate.fp32.scores == pytest.approx(expected, abs=1e-3)


def test_an_adapter_that_does_not_fit_is_refused(folder):
    tensors = load_file(folder / "adapter_model.safetensors")
    del tensors[min(tensors)]
    save_file(tensors, folder / "other")
    (folder / "other").replace(folder / "adapter_model.safetensors")
    with pytest.raises(BadInput, match="does not fit the base"):
        load(ModelSource(str(folder)))


def test_only_lora_in_safetensors_is_merged(folder):
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(BadInput, match="pickled weights are never read"):
        load(ModelSource(str(folder)))
    edit_adapter(folder, peft_type="P_TUNING")
    with pytest.raises(BadInput, match="'P_TUNING', and only LoRA"):
        load(ModelSource(str(folder)))


def test_without_peft_an_adapter_is_refused_and_not_ignored(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(BadInput, match=r"replaycert\[lora\]"):
        load(ModelSource(str(folder)))


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_on_a_tied_head_leaves_the_embedding_alone(model_of, tmp_path):
    base = model_of(tie_word_embeddings=True)
    lora = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    trained = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora).eval()
    trained.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    with Runtime(tmp_path / "adapter") as runtime:
        outcome = runtime.certify(EASY, action=Action(torch.zeros(3, 3, HIDDEN)))
    expected = plain.scores(trained, outcome.prompt_ids, outcome.candidate_ids)
    assert outcome.certificate.fp32.scores == pytest.approx(expected, abs=1e-4)


def test_an_adapter_is_not_put_on_a_base_that_its_folder_contradicts(model, tmp_path):
    folder = tmp_path / "adapter"
    adapted(model).save_pretrained(folder)
    config = json.loads(Path(model, "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config))
    ModelSource(str(folder))
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    with pytest.raises(BadInput, match="is not that of its base"):
        ModelSource(str(folder))
    (folder / "pytorch_model.bin").touch()
    with pytest.raises(BadInput, match=r"beside pytorch_model\.bin"):
        ModelSource(str(folder))
