"""Vectors as users have them: which block each of a file's directions is for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaycert.abi.action import Array
from replaycert.abi.vector import DIRECTION, Vector
from replaycert.errors import BadInput

LAYER_KEY = re.compile(r"(?:(?:model\.)?(?:direction|layers?|blocks?)[._ ]?)?(-?[0-9]{1,4})", re.I)


@dataclass(frozen=True)
class UnplacedVector:
    """Directions whose blocks depend on the model's depth: a matrix's rows, or negative keys."""

    directions: Mapping[int, Array]
    is_matrix: bool
    blocks: Sequence[int]
    """Those that are wanted, or none for all."""

    def placed(self, depth: int) -> tuple[Vector, str]:
        """With a sentence that says how."""
        if self.is_matrix:
            by_block, how = self._rows_by_block(depth)
        else:
            by_block = {key + depth if key < 0 else key: v for key, v in self.directions.items()}
            how = f"negative keys count from the end, so -1 is block {depth - 1}"
            if len(by_block) < len(self.directions) or min(by_block) < 0:
                keys = sorted(self.directions)
                raise BadInput(f"the keys {keys} are not distinct blocks of this model's {depth}")
        return _chosen(by_block, self.blocks), how

    def _rows_by_block(self, depth: int) -> tuple[dict[int, Array], str]:
        rows, first = len(self.directions), self.blocks[0]
        if rows == depth + 1:
            how = f"row 0 is the embeddings, so row {first + 1} is the output of block {first}"
            return {row - 1: values for row, values in self.directions.items() if row}, how
        if rows == depth:
            how = f"there is a row for each block, so row {first} is the output of block {first}"
            return dict(self.directions), how
        raise BadInput(
            f"the matrix has {rows} rows, and this model has {depth} blocks. It needs a row for "
            "each, and may have one first for the embeddings. Was it made for another model?"
        )


def vector_of(tensors: Mapping[Any, Any], blocks: Sequence[int]) -> Vector | UnplacedVector:
    if len(tensors) == 1:
        [(key, values)] = tensors.items()
        # Only these keys bind one vector to a block. Any other may be just its name.
        is_bound = isinstance(key, int) or DIRECTION.fullmatch(str(key))
        if _layer_of(key) is None or (blocks and not is_bound):
            return _bare(_floats(values), blocks)
    directions = {}
    for key, values in tensors.items():
        number = _layer_of(key)
        if number is None or number in directions:
            raise BadInput(
                "it must hold one vector or matrix, or vectors under distinct layer numbers, such "
                f"as 12, '12' or 'direction.12'. Its keys begin {repr(list(tensors)[:5])[:200]}"
            )
        directions[number] = _floats(values)
    if not directions:
        raise BadInput("it holds no tensors")
    if min(directions) >= 0:
        return _chosen(directions, blocks)
    Vector(dict(enumerate(directions.values())))  # refuses what it can without the model
    return UnplacedVector(directions, is_matrix=False, blocks=blocks)


def _bare(values: Array, blocks: Sequence[int]) -> Vector | UnplacedVector:
    if values.ndim == 1:
        if not blocks:
            raise BadInput("it does not say its layer. Name the block that it follows with --layer")
        return Vector(dict.fromkeys(blocks, values))
    if values.ndim != 2:
        raise BadInput(f"a vector has one dimension, and this has the shape {list(values.shape)}")
    if not blocks:
        raise BadInput(
            f"it is a matrix of the shape {list(values.shape)}, with a row for each layer. Name "
            "a block with --layer. Block N's output is row N, or N + 1 after a row of embeddings"
        )
    return UnplacedVector(dict(enumerate(values)), is_matrix=True, blocks=blocks)


def _chosen(directions: Mapping[int, Array], blocks: Sequence[int]) -> Vector:
    for block in blocks:
        if block not in directions:
            own = sorted(directions)
            raise BadInput(f"it names its own layers, {own}, and block {block} is not among them")
    return Vector({block: directions[block] for block in blocks or directions})


def _layer_of(key: object) -> int | None:
    found = LAYER_KEY.fullmatch(str(key).strip())
    return int(found[1]) if found else None


def _floats(values: object) -> Array:
    if not isinstance(values, np.ndarray) or values.dtype.kind != "f":
        raise BadInput("it holds something other than floating-point tensors")
    return values.squeeze()
