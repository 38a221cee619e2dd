"""A static vector: one absolute write for each of some blocks' outputs, at every position."""

import re
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike, NDArray
from safetensors import SafetensorError

from replaycert.errors import BadInput, EvidenceError

DIRECTION = re.compile(r"direction\.(0|[1-9]\d{0,3})")
"""The tensor `direction.N` is added to the output of block N, counted from 0."""


class Vector:
    """`directions[n]` is added to the output of block n. `save_intervention` saves one."""

    def __init__(self, directions: Mapping[int, ArrayLike]) -> None:
        _require_blocks(directions)
        self.directions: dict[int, NDArray[np.float32]] = {
            int(layer): _as_floats(directions[layer]) for layer in sorted(directions)
        }
        shapes = {each.shape for each in self.directions.values()}
        if len(shapes) != 1 or len(min(shapes)) != 1:
            raise BadInput(f"a vector is one row of one width for each block, not {sorted(shapes)}")
        if not all(np.isfinite(each).all() for each in self.directions.values()):
            raise BadInput("the vector holds NaN or infinity")
        self.hidden: int = min(shapes)[0]

    def __repr__(self) -> str:
        norms = (f"{n}: {np.linalg.norm(values):.3g}" for n, values in self.directions.items())
        return f"<Vector of width {self.hidden}, with norms by block {{{', '.join(norms)}}}>"

    @classmethod
    def at_inputs(cls, directions: Mapping[int, ArrayLike]) -> "Vector":
        """From directions for blocks' inputs, which is where `Runtime.read` takes `hidden`."""
        _require_blocks(directions)
        if 0 in directions:
            raise BadInput("the input of block 0 is the embeddings, where no vector is added")
        return cls({block - 1: values for block, values in directions.items()})

    def scaled(self, scale: float) -> "Vector":
        return Vector({n: np.float32(scale) * values for n, values in self.directions.items()})

    @property
    def tensors(self) -> dict[str, NDArray[np.float32]]:
        return {f"direction.{layer}": values for layer, values in self.directions.items()}

    @property
    def blob(self) -> bytes:
        return safetensors.numpy.save(self.tensors)

    @classmethod
    def from_blob(cls, blob: bytes) -> "Vector":
        try:
            tensors = safetensors.numpy.load(blob).items()
            return cls({int(name.removeprefix("direction.")): values for name, values in tensors})
        except (SafetensorError, KeyError, ValueError) as error:
            raise EvidenceError("encoding", f"not a vector: {error}") from error


def _as_floats(values: Any) -> NDArray[np.float32]:
    if hasattr(values, "detach"):  # NumPy takes no torch tensor in BF16, on a GPU or in a graph
        values = values.detach().float().cpu().numpy()
    return np.array(values, dtype=np.float32)


def _require_blocks(directions: object) -> None:
    is_by_block = isinstance(directions, Mapping) and all(
        isinstance(block, Integral) and int(block) >= 0 for block in directions
    )
    if not is_by_block:
        raise BadInput("a vector maps each block's number, from 0, to an array, as in {12: array}")
