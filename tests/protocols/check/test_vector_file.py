import gguf
import numpy as np
import pytest
import safetensors.numpy
import torch

from replaycert import BadInput, Vector, load_intervention
from replaycert.formats.gguf_file import write_gguf

ROW = np.random.default_rng(0).normal(size=8).astype(np.float32)
SAVERS = {
    "v.npy": lambda path, row: np.save(path, row),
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
        ("v.npy", lambda p: np.save(p, np.array([_RunsCode()])), "not a usable .npy"),
        ("v.npy", lambda p: np.save(p, np.ones((2, 8))), r"shape \[2, 8\]"),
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
