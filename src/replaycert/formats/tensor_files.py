"""The tensors in a user's file. The reader of torch's own files needs torch, and is passed in."""

import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from gguf import GGMLQuantizationType
from gguf.quants import dequantize

from replaycert.abi.vector import Vector
from replaycert.errors import BadInput
from replaycert.formats.gguf_file import read_gguf

Readers = Mapping[str, Callable[[Path], Any]]
"""By suffix."""

MAX_BYTES = 15 * 2**20
LFS_POINTER = b"version https://git-lfs"
FLOATS = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}
CONVERT = (
    "and other pickles are never run. If you trust it, load it where it was made and save only "
    "its tensors, as in torch.save({block: tensor}, 'vector.pt'). repeng has `export_gguf`, and a "
    "SteeringVector has `layer_activations`"
)


def read_tensors(path: Path, readers: Readers) -> Any:
    """An array, or arrays by name."""
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise BadInput("it is a Git LFS pointer, not the file. Fetch it with `git lfs pull`")
    suffix = path.suffix.lower()
    if suffix in (".pkl", ".pickle"):
        raise BadInput(f"it is a Python pickle. Only plain tensors are read, {CONVERT}")
    if suffix not in readers:
        raise BadInput(f"the name of an action's or a vector's file ends in {', '.join(readers)}")
    if _unpacked_size(path) > MAX_BYTES:
        raise BadInput(f"an action's or a vector's file may hold {MAX_BYTES:,} bytes at most")
    try:
        return readers[suffix](path)
    except BadInput:
        raise
    except Exception as error:  # each library raises its own types for a damaged file
        raise BadInput(f"it is not a usable {suffix} file: {error}") from error


def _unpacked_size(path: Path) -> int:
    size = path.stat().st_size
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        size = max(size, sum(member.file_size for member in archive.infolist()))
    return size


def _safetensors(path: Path) -> dict[str, Any]:
    tensors = {}
    for name, tensor in safetensors.deserialize(path.read_bytes()):
        values = np.frombuffer(tensor["data"], FLOATS.get(tensor["dtype"], np.uint8))
        if tensor["dtype"] == "BF16":  # which numpy lacks
            values = dequantize(values, GGMLQuantizationType.BF16)
        tensors[name] = values.reshape(tensor["shape"]) if values.dtype.kind == "f" else values
    return tensors


def _numpy(path: Path) -> Any:
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return np.array(loaded)
        with loaded:
            return dict(loaded)
    except ValueError as error:
        if "object" in str(error).lower() and "pickled (object) data" not in str(error):
            raise BadInput(f"it holds Python objects, not plain arrays, {CONVERT}") from error
        raise


def encode_npz(vector: Vector) -> bytes:
    data = BytesIO()
    np.savez(data, allow_pickle=False, **vector.tensors)
    return data.getvalue()


PLAIN_READERS: Readers = {
    ".gguf": read_gguf,
    ".safetensors": _safetensors,
    ".npy": _numpy,
    ".npz": _numpy,
}
