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
from replaycert.engine.loading.source import ModelSource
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


@pytest.fixture(params=["alone", "beside its base"])
def folder(request, model, tmp_path):
    if request.param == "beside its base":
        shutil.copytree(model, tmp_path / "adapter")
    adapted(model).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def test_an_adapter_is_merged_and_is_in_the_digest(folder, model, pair_of, store):
    with Runtime(folder) as runtime:
        outcome = runtime.certify(EASY, protocol="paper")
    asked = outcome.prompt_ids, outcome.candidate_ids
    unsteered = outcome.certificate.fp32.unsteered
    assert unsteered == pytest.approx(plain.scores(adapted(model), *asked), abs=1e-4)
    assert unsteered != pytest.approx(plain.scores(plain.load(model), *asked), abs=0.01)
    assert outcome.model.weights != pair_of().identity.weights
    assert verify_log(store, replay=True).replayed == {"exact": 1}


def test_version_1_still_passes_over_an_adapter_beside_full_weights(model, tmp_path, pair_of):
    folder = shutil.copytree(model, tmp_path / "both")
    adapted(model).save_pretrained(folder)
    assert ModelSource(str(folder)).as_of(1).load().identity.weights == pair_of().identity.weights


def test_an_adapter_that_does_not_fit_is_refused(folder):
    tensors = load_file(folder / "adapter_model.safetensors")
    del tensors[min(tensors)]
    save_file(tensors, folder / "other")
    (folder / "other").replace(folder / "adapter_model.safetensors")
    with pytest.raises(BadInput, match="does not fit the base"):
        ModelSource(str(folder)).load()


def test_only_lora_in_safetensors_is_merged(folder):
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(BadInput, match="pickled weights are never read"):
        ModelSource(str(folder)).load()
    settings = folder / "adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"peft_type": "P_TUNING"}))
    with pytest.raises(BadInput, match="'P_TUNING', and only LoRA"):
        ModelSource(str(folder)).load()


def test_without_peft_an_adapter_is_refused_and_not_ignored(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(BadInput, match=r"replaycert\[lora\]"):
        ModelSource(str(folder)).load()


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
