"""Interventions as users have them. It is not in `formats`, because .pt needs torch."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from replaycert.abi.action import Action
from replaycert.abi.vector import DIRECTION, Vector
from replaycert.defaults import AnyPath
from replaycert.errors import BadInput
from replaycert.formats.action_file import load_action
from replaycert.formats.gguf_file import read_gguf

MAX_BYTES = 15 * 2**20
LFS_POINTER = b"version https://git-lfs"
READERS: dict[str, Any] = {
    ".gguf": read_gguf,
    ".safetensors": safetensors.torch.load_file,
    ".npy": lambda path: np.array(np.lib.format.open_memmap(path, mode="r")),
    ".pt": lambda path: torch.load(path, map_location="cpu", weights_only=True),
}


def load_intervention(path: AnyPath, layer: int | None = None) -> Action | Vector:
    """`layer` is for a file that does not say which block's output its one vector is added to."""
    path = Path(path)
    try:
        content = _content(path)
        is_action = path.suffix.lower() == ".safetensors" and "action" in content
        if not is_action:
            tensors = content if isinstance(content, Mapping) else {None: content}
            return _vector(tensors, layer)
        if layer is not None:
            raise BadInput("it is an action, which has its own layers. Leave out --layer")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error
    return load_action(path)


def _content(path: Path) -> Any:
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise BadInput("it is a Git LFS pointer, not the file. Fetch it with `git lfs pull`")
    suffix = path.suffix.lower()
    if suffix not in READERS:
        raise BadInput(f"the name of an action's or a vector's file ends in {', '.join(READERS)}")
    if path.stat().st_size > MAX_BYTES:
        raise BadInput(f"an action's or a vector's file may hold {MAX_BYTES:,} bytes at most")
    try:
        return READERS[suffix](path)
    except BadInput:
        raise
    except pickle.UnpicklingError as error:
        raise BadInput("it is not plain tensors, and other pickles are never run") from error
    except Exception as error:  # each library raises its own types for a damaged file
        raise BadInput(f"it is not a usable {suffix} file: {error}") from error


def _vector(tensors: Mapping[Any, Any], layer: int | None) -> Vector:
    named = [number for number in map(_layer_of, tensors) if number is not None]
    if tensors and len(named) == len(tensors):
        if layer is not None and named != [layer]:
            raise BadInput(f"it names its own layers, {named}. Leave out --layer")
        layers = named
    elif len(tensors) != 1:
        raise BadInput(f"it must hold one vector, or only `direction.N`, not {list(tensors)[:5]}")
    elif layer is None:
        raise BadInput("it does not say its layer. Name the block that it follows with --layer")
    else:
        layers = [layer]
    return Vector(dict(zip(layers, map(_row, tensors.values()), strict=True)))


def _layer_of(name: object) -> int | None:
    if isinstance(name, int):
        return name
    found = DIRECTION.fullmatch(str(name))
    return int(found[1]) if found else None


def _row(values: object) -> Any:
    if isinstance(values, torch.Tensor) and values.is_floating_point():
        values = values.detach().to_dense().float().numpy()
    if not isinstance(values, np.ndarray) or values.dtype.kind != "f":
        raise BadInput("it holds something other than floating-point tensors")
    if values.squeeze().ndim != 1:
        raise BadInput(f"a vector has one dimension, and this has the shape {list(values.shape)}")
    return values.squeeze()
