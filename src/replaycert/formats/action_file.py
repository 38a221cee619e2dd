"""Action files: safetensors with the tensor `action`, and its ABI and model in the metadata."""

import os
from os import PathLike
from pathlib import Path

import msgspec
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from replaycert.abi.action import Action, Layers
from replaycert.certs.context import ModelIdentity
from replaycert.errors import BadInput

MAX_BYTES = 16 * 2**20
VERSION = "1"


def save_action(path: str | PathLike[str], action: Action, model: ModelIdentity) -> None:
    metadata = {
        "format": "replaycert-action",
        "version": VERSION,
        "layers": msgspec.json.encode(action.layers).decode(),
        "model": model.name,
        "weights": model.weights.hex(),
    }
    try:
        Path(path).write_bytes(safetensors.numpy.save({"action": action.values}, metadata))
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from error


def check_destination(path: Path) -> None:
    """Refuse, before a search, a place where its action could not or should not be saved."""
    if not os.access(path.parent, os.W_OK):
        raise BadInput(f"cannot write {path}: its folder is missing or read-only")
    if path.is_file() and path.stat().st_size:
        try:
            load_action(path)
        except BadInput as error:
            raise BadInput(f"{path} is not an action file, so it is not overwritten") from error


def load_action(path: str | PathLike[str]) -> Action:
    """Read an action file. One without metadata is taken to be for the protocol's layers."""
    try:
        return _read(Path(path))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror or error}") from error
    except SafetensorError as error:
        raise BadInput(f"{path} is not a safetensors file: {error}") from error
    except (BadInput, msgspec.DecodeError) as error:
        raise BadInput(f"{path}: {error}") from error


def _read(path: Path) -> Action:
    if path.stat().st_size > MAX_BYTES:
        raise BadInput(f"an action file may hold {MAX_BYTES:,} bytes at most")
    with safe_open(path, framework="numpy") as file:
        metadata, names = file.metadata() or {}, file.keys()
        if (version := metadata.get("version", VERSION)) != VERSION:
            raise BadInput(f"this release reads action files of version {VERSION}, not {version}")
        if "action" not in names:
            raise BadInput(f"no tensor is named `action`; it holds {names[:5]}")
        if (dtype := file.get_slice("action").get_dtype()) != "F32":
            raise BadInput(f"an action is float32, not {dtype}")
        layers = msgspec.json.decode(metadata.get("layers", "null"), type=Layers | None)
        return Action(file.get_tensor("action"), layers)
