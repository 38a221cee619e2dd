"""A static vector: one absolute write for each of some blocks' outputs, at every position."""

import re
from collections.abc import Mapping

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike, NDArray
from safetensors import SafetensorError

from replaycert.errors import BadInput, EvidenceError

DIRECTION = re.compile(r"direction\.(0|[1-9]\d{0,3})")
"""The tensor `direction.N` is added to the output of block N, counted from 0."""


class Vector:
    def __init__(self, directions: Mapping[int, ArrayLike]) -> None:
        self.directions: dict[int, NDArray[np.float32]] = {
            int(layer): np.array(directions[layer], dtype=np.float32)
            for layer in sorted(directions)
        }
        shapes = {each.shape for each in self.directions.values()}
        if len(shapes) != 1 or len(min(shapes)) != 1 or min(self.directions) < 0:
            raise BadInput(f"a vector is one row of one width for each block, not {sorted(shapes)}")
        if not all(np.isfinite(each).all() for each in self.directions.values()):
            raise BadInput("the vector holds NaN or infinity")
        self.hidden: int = min(shapes)[0]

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
