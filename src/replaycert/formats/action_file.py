"""Action files: safetensors with the tensor `action`, and its ABI and model in the metadata."""

from pathlib import Path

import msgspec
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from replaycert.abi.abi import PAPER_POSITIONS, Layers, Positions
from replaycert.abi.action import Action
from replaycert.certs.terms import ModelIdentity
from replaycert.defaults import AnyPath
from replaycert.errors import BadInput
from replaycert.file_access import read_whole
from replaycert.formats.destination import write_file

MAX_BYTES = 256 * 2**20
FOR_A_TARGET, FOR_A_RULE, WITH_POSITIONS = VERSIONS = "1", "2", "3"
"""A file has the first that can hold it, so that an earlier release reads it or refuses it."""


class _Header(msgspec.Struct):
    metadata: dict[str, str] | None = msgspec.field(name="__metadata__", default=None)


def save_action(path: AnyPath, action: Action, model: ModelIdentity) -> None:
    write_file(Path(path), encode_action(action, model))


def load_action(path: AnyPath) -> Action:
    """Read an action file. One without metadata is taken to be for the protocol's layers."""
    data = read_whole(Path(path), MAX_BYTES, "an action file")
    try:
        return decode_action(data)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error


def encode_action(action: Action, model: ModelIdentity | None = None) -> bytes:
    metadata = {
        "format": "replaycert-action",
        "version": FOR_A_TARGET if action.steps is None else FOR_A_RULE,
        "layers": msgspec.json.encode(action.layers).decode(),
    }
    if action.positions not in (None, PAPER_POSITIONS):
        metadata["version"] = WITH_POSITIONS
        metadata["positions"] = msgspec.json.encode(action.positions).decode()
    elif action.steps is None and action.positions is None:
        metadata["positions"] = "null"
    if model:
        metadata |= {"model": model.name, "weights": model.weights.hex()}
    data = safetensors.numpy.save(safetensors.numpy.load(action.blob), metadata)
    # safetensors writes metadata in a random order, and a retried request must be the same bytes.
    header = _header(data)
    ordered = msgspec.json.encode(msgspec.json.decode(header), order="sorted")
    return data.replace(header, ordered.ljust(len(header)), 1)


def decode_action(data: bytes) -> Action:
    if len(data) > MAX_BYTES:
        raise BadInput(f"an action file may hold {MAX_BYTES:,} bytes at most")
    if data.startswith(b"GGUF"):
        raise BadInput(
            "it is a static vector, not an action. `check` is the command that takes one"
        )
    try:
        tensors = dict(safetensors.deserialize(data))
        metadata = msgspec.json.decode(_header(data), type=_Header).metadata or {}
        version = metadata.get("version", FOR_A_TARGET)
        if version not in VERSIONS:
            raise BadInput(f"this release reads action files of versions 1 to 3, not {version}")
        layers = msgspec.json.decode(metadata.get("layers", "null"), type=Layers | None)
        positions = PAPER_POSITIONS if "version" in metadata else None
        if "positions" in metadata:
            positions = msgspec.json.decode(metadata["positions"], type=Positions | None)
    except SafetensorError as error:
        raise BadInput(f"it is not a safetensors file: {error}") from error
    except msgspec.DecodeError as error:
        raise BadInput(f"its metadata is damaged: {error}") from error
    tensor = tensors.get("action")
    if tensor is None:
        raise BadInput(f"no tensor is named `action`; it holds {sorted(tensors)[:5]}")
    if tensor["dtype"] != "F32":
        raise BadInput(f"an action is float32, not {tensor['dtype']}")
    values, steps = (
        np.frombuffer(tensor["data"], "<f4").reshape(tensor["shape"]),
        tensors.get("steps"),
    )
    if layers is not None and values.shape[1:2] != (len(layers),):
        raise BadInput(f"it names {len(layers)} layers, and has the shape {list(values.shape)}")
    if steps is None:
        return Action(values, layers, positions=positions)
    if steps["dtype"] != "I64":
        raise BadInput(f"an action's steps are int64, not {steps['dtype']}")
    return Action(values, layers, np.frombuffer(steps["data"], "<i8").reshape(steps["shape"]))


def _header(data: bytes) -> bytes:
    """The JSON that follows a safetensors file's length. `deserialize` drops its metadata."""
    return data[8 : 8 + int.from_bytes(data[:8], "little")]
