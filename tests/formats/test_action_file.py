import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save

from replaycert import Action, BadInput, load_action, save_action
from tests.records import ACTION, TERMS


def test_a_saved_action_keeps_its_bytes_layers_and_model(tmp_path):
    save_action(path := tmp_path / "a", Action(ACTION.values, (1, 2, 3)), TERMS.model)
    assert (load_action(path), load_action(path).layers) == (ACTION, (1, 2, 3))
    with safe_open(path, "numpy") as file:
        assert file.metadata()["weights"] == TERMS.model.weights.hex()


@pytest.mark.parametrize(
    ("positions", "version"), [(None, "1"), (("last", "answer"), "1"), (("subject", "answer"), "3")]
)
def test_an_earlier_release_cannot_take_other_positions_for_its_own(positions, version, tmp_path):
    save_action(path := tmp_path / "a", Action(ACTION.values, positions=positions), TERMS.model)
    assert load_action(path).positions == positions
    with safe_open(path, "numpy") as file:
        assert file.metadata()["version"] == version


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a safetensors file"),
        (ACTION.blob[:-1], "not a safetensors file"),
        (save({"vector": ACTION.values}), "no tensor is named `action`"),
        (save({"action": ACTION.values.astype(np.float16)}), "float32, not F16"),
        (save({"action": ACTION.values[0]}), "shape"),
        (save({"action": ACTION.values}, {"version": "4"}), "versions 1 to 3, not 4"),
        (save({"action": ACTION.values}, {"positions": '["first"]'}), "metadata is damaged"),
        (save({"action": ACTION.values, "steps": np.arange(3.0)}), "int64, not F64"),
        (save({"action": ACTION.values, "steps": np.arange(2)}), "shape"),
        (save({"action": ACTION.values}, {"layers": "[1]"}), "names 1 layers"),
        (b"GGUF\x03", "a static vector, not an action"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_refused_by_name(content, cause, tmp_path):
    (path := tmp_path / "a").write_bytes(content)
    with pytest.raises(BadInput, match=cause):
        load_action(path)
