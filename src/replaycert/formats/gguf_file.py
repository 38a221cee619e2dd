"""GGUF control vectors, as llama.cpp and repeng have them."""

from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from gguf import GGMLQuantizationType, GGUFReader, GGUFWriter
from gguf.quants import dequantize
from numpy.typing import NDArray

from replaycert.abi.vector import Vector
from replaycert.errors import BadInput
from replaycert.formats.destination import write_file

ARCHITECTURE = "controlvector"
VERSION_KEY, VERSION = "replaycert.version", 1
FLOATS = GGMLQuantizationType.F32, GGMLQuantizationType.F16, GGMLQuantizationType.BF16


def read_gguf(path: Path) -> dict[str, NDArray[np.float32]]:
    reader = GGUFReader(path)
    field = reader.get_field("general.architecture")
    if field and field.contents() != ARCHITECTURE:
        raise BadInput(f"its architecture is {field.contents()!r}, so it is no control vector")
    odd = [t for t in reader.tensors if t.tensor_type not in FLOATS]
    if odd:
        raise BadInput(f"{odd[0].name} is {odd[0].tensor_type.name}, not floating point")
    return {tensor.name: dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}


def write_gguf(path: Path, vector: Vector, model_hint: str, is_fitted: bool = False) -> None:
    """Only what `fit` made has our key, so that it never replaces a vector that a user saved."""
    if 0 in vector.directions:
        raise BadInput("llama.cpp takes no vector for block 0, so save it as .safetensors")
    write_file(path, _encoded(vector, model_hint, is_fitted))


def _encoded(vector: Vector, model_hint: str, is_fitted: bool) -> bytes:
    with TemporaryDirectory() as scratch:  # gguf writes only to a path
        path = Path(scratch, "vector.gguf")
        with closing(GGUFWriter(path, ARCHITECTURE)) as writer:
            writer.add_string(f"{ARCHITECTURE}.model_hint", model_hint)
            writer.add_uint32(f"{ARCHITECTURE}.layer_count", len(vector.directions))
            if is_fitted:
                writer.add_uint32(VERSION_KEY, VERSION)
            for name, values in vector.tensors.items():
                writer.add_tensor(name, values)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        return path.read_bytes()


def require_fitted_here(path: Path) -> None:
    with suppress(ValueError, IndexError, OSError):
        if GGUFReader(path).get_field(VERSION_KEY) is not None:
            return
    raise BadInput(f"it is not a GGUF file with the key {VERSION_KEY}")
