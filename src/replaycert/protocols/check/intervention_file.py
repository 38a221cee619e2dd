"""Loading and saving interventions. It is not in `formats`, because torch's files need torch."""

import pickle
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

from replaycert.abi.action import Action
from replaycert.abi.vector import Vector
from replaycert.defaults import AnyPath
from replaycert.errors import BadInput
from replaycert.formats.action_file import encode_action, load_action
from replaycert.formats.destination import has_content, write_file
from replaycert.formats.gguf_file import write_gguf
from replaycert.formats.tensor_files import (
    CONVERT,
    MAX_BYTES,
    PLAIN_READERS,
    encode_npz,
    read_tensors,
)
from replaycert.formats.vector_file import UnplacedVector, vector_of

TORCH_SUFFIXES = ".pt", ".pth", ".bin"


def load_intervention(
    path: AnyPath, layer: int | Iterable[int] | None = None
) -> Action | Vector | UnplacedVector:
    """`layer` is the block, or blocks, whose output a vector is added to.

    It places a bare vector, and chooses from a file that has many. `check` and `generate` place a
    matrix, or negative keys, once they know the model.
    """
    path = Path(path)
    given = layer if isinstance(layer, Iterable) else [layer]
    blocks = sorted({int(block) for block in given if block is not None})
    if min(blocks, default=0) < 0:
        raise BadInput(f"blocks count from 0, so there is no block {blocks[0]}")
    try:
        content = read_tensors(path, READERS)
        is_action = path.suffix.lower() == ".safetensors" and "action" in content
        if not is_action:
            tensors = content if isinstance(content, Mapping) else {None: content}
            return vector_of(tensors, blocks)
        if blocks:
            raise BadInput("it is an action, which has its own layers. Leave out --layer")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error
    return load_action(path)


def save_intervention(
    path: AnyPath,
    intervention: Action | Vector,
    *,
    overwrite: bool = False,
    model_hint: str = "unknown",
) -> None:
    """Save it in the format that the suffix names, so that `load_intervention` gives it back.

    `model_hint` is for a GGUF file: the model's type, such as "llama".
    """
    if isinstance(intervention, UnplacedVector):
        raise BadInput("its blocks depend on the model's depth. Save `vector.placed(depth)[0]`")
    if not isinstance(intervention, Action | Vector):
        raise BadInput("give the file's name, and then a `Vector` or an `Action`")
    path = Path(path)
    suffix = path.suffix.lower()
    if has_content(path) and not overwrite:
        raise BadInput(f"{path} exists. To replace it, give overwrite=True")
    if isinstance(intervention, Action):
        if suffix != ".safetensors":
            raise BadInput("an action is saved in a file whose name ends in .safetensors")
        write_file(path, encode_action(intervention))
    elif suffix == ".gguf":
        write_gguf(path, intervention, model_hint)
    elif suffix in ENCODERS:
        write_file(path, ENCODERS[suffix](intervention))
    else:
        raise BadInput(
            "a vector is saved with its blocks, in a file whose name ends in "
            + ", ".join([".gguf", *ENCODERS])
        )


def _read_torch(path: Path) -> Any:
    import torch

    def as_array(value: object) -> object:
        if isinstance(value, list | tuple) and value and all(map(torch.is_tensor, value)):
            value = torch.stack(list(value))
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            if value.numel() > MAX_BYTES:  # a view or a sparse tensor may outgrow its file
                raise BadInput(f"a tensor of the shape {list(value.shape)} is too large")
            return value.detach().to_dense().float().numpy()
        return value

    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        needs = "Python objects"
        with suppress(Exception):  # only torch's zip format can be asked
            needs = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(path)) or needs
        raise BadInput(f"it holds {needs[:200]}, not plain tensors, {CONVERT}") from error
    if isinstance(loaded, dict):
        return {name: as_array(value) for name, value in loaded.items()}
    return as_array(loaded)


def _encode_torch(vector: Vector) -> bytes:
    import torch

    data = BytesIO()
    torch.save({block: torch.tensor(values) for block, values in vector.directions.items()}, data)
    return data.getvalue()


READERS = {**PLAIN_READERS, **dict.fromkeys(TORCH_SUFFIXES, _read_torch)}
ENCODERS: dict[str, Callable[[Vector], bytes]] = {
    ".safetensors": lambda vector: vector.blob,
    ".npz": encode_npz,
    **dict.fromkeys(TORCH_SUFFIXES, _encode_torch),
}
