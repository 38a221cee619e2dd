import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from replaycert import BadInput
from replaycert.engine.loading.source import ModelSource


@pytest.fixture
def copy(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "falcon"}, "'falcon' is unsupported"),
        ({"quantization_config": {"quant_method": "gptq"}}, r"quantised \(gptq\)"),
        ({"intermediate_size": 2**31}, "too large: FP32 and BF16 together need"),
    ],
)
def test_a_model_is_refused_from_its_config_alone(changes, cause, copy):
    (copy / "model.safetensors").unlink()
    config = copy / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(BadInput, match=cause):
        ModelSource(str(copy))


def test_a_checkpoint_that_lacks_a_tensor_is_refused(copy):
    tensors = load_file(copy / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, copy / "other", {"format": "pt"})
    (copy / "other").replace(copy / "model.safetensors")
    with pytest.raises(BadInput, match=r"lm_head\.weight"):
        ModelSource(str(copy)).load()


def test_pickled_weights_are_never_read(copy):
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    with pytest.raises(BadInput, match="safetensors"):
        ModelSource(str(copy)).load()


@pytest.mark.parametrize("device", ["tpu", "cuda:99", "meta"])
def test_an_unusable_device_is_refused(device, model):
    with pytest.raises(BadInput, match="device"):
        ModelSource(model, device=device)


def test_identity_follows_contents_and_not_the_folder(copy, pair_of, model_of):
    ours = pair_of().identity
    assert not ours.differences(ModelSource(str(copy)).load().identity)
    [difference] = ours.differences(ModelSource(model_of(seed=1)).load().identity)
    assert "weights" in difference
