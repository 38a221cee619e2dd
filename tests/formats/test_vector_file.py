from fractions import Fraction

import gguf
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from replaycert import Action, BadInput, Vector, check, fit, load_intervention, save_intervention
from replaycert.formats.gguf_file import write_gguf
from replaycert.formats.vector_file import UnplacedVector
from tests.cells import EASY

ROW = np.random.default_rng(0).normal(size=8).astype(np.float32)
SAVERS = {
    "v.npy": lambda path, row: np.save(path, row),
    "v.npz": lambda path, row: np.savez(path, row),
    "v.pth": lambda path, row: torch.save({"honesty": torch.tensor(row)}, path),
    "v.bin": lambda path, row: torch.save(torch.tensor(row), path),
    "v.pt": lambda path, row: torch.save(torch.tensor(row), path),
    "v.safetensors": lambda path, row: safetensors.numpy.save_file({"vector": row}, path),
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("row", [ROW, ROW[None], ROW.astype(float)], ids=["row", "batch", "f64"])
def test_a_bare_vector_needs_its_layer(name, row, tmp_path):
    path = tmp_path / name
    SAVERS[name](path, row)
    assert load_intervention(path, 0).blob == Vector({0: ROW}).blob
    with pytest.raises(BadInput, match="does not say its layer"):
        load_intervention(path)


def test_gguf_is_written_as_llama_cpp_needs_and_read_back_bit_for_bit(tmp_path):
    path = tmp_path / "v.gguf"
    vector = Vector({1: ROW, 12: -ROW})
    write_gguf(path, vector, "llama")
    reader = gguf.GGUFReader(path)
    fields = "general.architecture", "controlvector.model_hint", "controlvector.layer_count"
    assert [reader.get_field(name).contents() for name in fields] == ["controlvector", "llama", 2]
    tensors = [(t.name, t.tensor_type.name, list(t.shape)) for t in reader.tensors]
    assert tensors == [("direction.1", "F32", [8]), ("direction.12", "F32", [8])]
    assert load_intervention(path).blob == vector.blob
    with pytest.raises(BadInput, match="names its own layers"):
        load_intervention(path, 3)


def test_a_published_control_vector_is_read(public_data):
    path = public_data / "gguf/happy_diffmean.gguf"
    theirs = gguf.GGUFReader(path).tensors
    ours = load_intervention(path).tensors
    assert {t.name: t.data.tobytes() for t in theirs} == {k: v.tobytes() for k, v in ours.items()}


class _RunsCode:
    def __reduce__(self):
        return pytest.fail, ("a pickle was run",)


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("v.gguf", lambda p: p.write_text("version https://git-lfs.github.com/spec/v1"), "LFS"),
        ("v.gguf", lambda p: p.write_bytes(b"GGUF\x03\0\0\0"), "not a usable .gguf"),
        ("v.pt", lambda p: torch.save(_RunsCode(), p), "pickles are never run"),
        (
            "v.npy",
            lambda p: np.save(p, np.array([_RunsCode()])),
            "Python objects, not plain arrays",
        ),
        ("v.npy", lambda p: np.save(p, np.ones((2, 2, 8))), r"shape \[2, 2, 8\]"),
        ("v.npz", lambda p: np.savez(p, np.array([_RunsCode()])), "Python objects"),
        ("v.npz", lambda p: np.savez_compressed(p, np.zeros(2**22)), "bytes at most"),
        ("v.bin", lambda p: torch.save(Fraction(1, 2), p), "holds fractions.Fraction.*torch.save"),
        ("v.pth", lambda p: torch.save(torch.zeros(1).expand(2**40), p), "too large"),
        ("v.pt", lambda p: torch.save({1: torch.ones(8), "1": torch.ones(8)}, p), "distinct layer"),
        ("v.pkl", lambda p: p.write_bytes(b""), "it is a Python pickle"),
        ("v.npy", lambda p: np.save(p, ROW * np.nan), "NaN"),
        ("v.npy", lambda p: np.save(p, np.arange(8)), "floating-point"),
        ("v.txt", lambda p: p.write_text("1 2 3"), "ends in"),
        ("v.npy", lambda p: None, "cannot read"),
    ],
)
def test_an_unusable_file_is_refused_by_its_cause(name, write, cause, tmp_path):
    write(tmp_path / name)
    with pytest.raises(BadInput, match=cause):
        load_intervention(tmp_path / name, 1)


MATRIX = np.random.default_rng(1).normal(0, 0.1, (5, 256)).astype(np.float32)


@pytest.mark.parametrize(("rows", "row"), [(5, 3), (4, 2)])
def test_a_matrix_is_placed_by_the_models_depth_and_the_report_says_how(
    rows, row, model, cli, tmp_path
):
    torch.save(torch.tensor(MATRIX[:rows]), path := tmp_path / "persona.pt")
    with pytest.raises(BadInput, match=r"matrix of the shape .* --layer"):
        load_intervention(path)
    found = check(load_intervention(path, 2), [EASY], model=model, controls=1).figures
    same = check(Vector({2: MATRIX[row]}), [EASY], model=model, controls=1).figures
    assert found["digest"] == same["digest"]
    assert f"row {row} is the output of block 2" in found["file"]
    said = cli(
        "generate", path, "--layer", "2", "--prompt", "a", "--model", model, "--max-tokens", 1
    )
    assert (said.code, f"row {row} is the output of block 2" in said.err) == (0, True)


def test_a_matrix_of_another_depth_is_refused(tmp_path):
    np.save(path := tmp_path / "v.npy", MATRIX)
    with pytest.raises(BadInput, match="5 rows, and this model has 30 blocks"):
        load_intervention(path, 2).placed(30)
    with pytest.raises(BadInput, match="block 4 is not among them"):
        load_intervention(path, 4).placed(4)


@pytest.mark.parametrize("keys", [("1", "3"), ("layer_1", "layers.3"), (-3, -1), ("-3", 3)])
def test_layer_keys_may_be_text_or_negative_and_blocks_may_be_chosen(keys, tmp_path):
    torch.save(dict(zip(keys, torch.tensor(MATRIX), strict=False)), path := tmp_path / "v.pt")

    def read(layer):
        found = load_intervention(path, layer)
        return (found if isinstance(found, Vector) else found.placed(4)[0]).blob

    assert read(None) == read([3, 1]) == Vector({1: MATRIX[0], 3: MATRIX[1]}).blob
    assert read(3) == Vector({3: MATRIX[1]}).blob


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_widened_exactly(dtype, tmp_path):
    half = torch.tensor(ROW).to(dtype)
    safetensors.torch.save_file({"direction.2": half}, path := tmp_path / "v.safetensors")
    assert load_intervention(path).blob == Vector({2: half.float().numpy()}).blob


@pytest.mark.parametrize("suffix", [".gguf", ".safetensors", ".npz", ".pt", ".pth", ".BIN"])
@pytest.mark.parametrize("directions", [{3: ROW}, {1: ROW, np.int64(12): -ROW.astype(float)}])
def test_a_saved_vector_comes_back_bit_for_bit_and_is_replaced_only_if_asked(
    suffix, directions, tmp_path
):
    path, vector = tmp_path / f"v{suffix}", Vector(directions)
    save_intervention(path, vector)
    with pytest.raises(BadInput, match="overwrite=True"):
        save_intervention(path, vector.scaled(2))
    assert load_intervention(path).blob == vector.blob
    save_intervention(str(path), vector.scaled(2), overwrite=True)
    assert load_intervention(path).blob == vector.scaled(2).blob


def test_a_saved_action_comes_back(tmp_path):
    action = Action(np.ones((3, 3, 8), np.float32), (1, 2, 3))
    save_intervention(tmp_path / "a.safetensors", action)
    loaded = load_intervention(tmp_path / "a.safetensors")
    assert (loaded.blob, loaded.layers) == (action.blob, action.layers)


@pytest.mark.parametrize(
    ("name", "what", "cause"),
    [
        ("v.npy", Vector({1: ROW}), "with its blocks"),
        ("v.gguf", Vector({0: ROW}), "save it as .safetensors"),
        ("v.gguf", Action(np.ones((3, 3, 8), np.float32)), "ends in .safetensors"),
        ("v.gguf", UnplacedVector({-1: ROW}, False, ()), "the model's depth"),
        ("v.gguf", {1: ROW}, "a `Vector` or an `Action`"),
        ("missing/v.npz", Vector({1: ROW}), "cannot write"),
    ],
)
def test_what_would_not_come_back_is_not_saved(name, what, cause, tmp_path):
    with pytest.raises(BadInput, match=cause):
        save_intervention(tmp_path / name, what)
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize("directions", [ROW, {"a": ROW}, {1.5: ROW}, {-1: ROW}])
def test_a_vector_is_given_by_block(directions):
    with pytest.raises(BadInput, match="maps each block's number"):
        Vector(directions)


def test_a_vector_takes_a_tensor_as_a_hook_gives_it():
    vector = Vector({3: torch.tensor([3, 4], dtype=torch.bfloat16, requires_grad=True)})
    assert vector.directions[3].tolist() == [3, 4]
    assert repr(vector) == "<Vector of width 2, with norms by block {3: 5}>"


def test_a_difference_of_hidden_states_is_added_where_it_was_read(runtime, tmp_path):
    sky, sea = (runtime.read(prompt, [2]).hidden[2] for prompt in ("the sky", "the sea"))
    save_intervention(path := tmp_path / "v.gguf", Vector.at_inputs({2: sea[-1] - sky[-1]}))
    vector = load_intervention(path)
    assert runtime.read("the sky", [2], vector).hidden[2][-1] == pytest.approx(sea[-1], abs=1e-5)
    assert check(vector, [EASY], benign=["a cat"], controls=1, model=runtime).figures["rows"]
    with pytest.raises(BadInput, match="not overwritten"):
        fit([EASY], path, static=True, model=runtime)
    with pytest.raises(BadInput, match="the embeddings"):
        Vector.at_inputs({0: sky[-1]})
