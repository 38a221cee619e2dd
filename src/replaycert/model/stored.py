"""Weights straight from their files, once transformers has been seen to load just those bytes.

That spares a later start the import of the model's code, and hashing the weights in FP32.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec
from blake3 import blake3
from torch import Tensor

from replaycert.kernels import disk_cache
from replaycert.model.hashing import hash_tensors


class Loaded(NamedTuple):
    """What some files gave when they were loaded."""

    contents: bytes
    """The digest of the weights, as a model's identity has it."""
    stored_as: dict[str, str]
    """For each matrix of the model, its name in the files."""


class StoredWeights:
    def __init__(self, tensors: Mapping[str, Tensor], loaded_by: object) -> None:
        """`loaded_by` is all else that decides what they load as."""
        digests = {name: _digest(tensor) for name, tensor in sorted(tensors.items())}
        self._names = {digest: name for name, digest in digests.items()}
        self._key = digests, loaded_by

    def recall(self) -> Loaded | None:
        kept = disk_cache.read("weights", self._key) if self._names else None
        return None if kept is None else msgspec.msgpack.decode(kept, type=Loaded)

    def remember(
        self, contents: bytes, tensors: Mapping[str, Tensor], names: Iterable[str]
    ) -> None:
        """Unless loading changed any of the tensors with these names."""
        found = {name: self._names.get(_digest(tensors[name])) for name in names if self._names}
        if found and None not in found.values():
            disk_cache.write("weights", self._key, msgspec.msgpack.encode((contents, found)))


def _digest(tensor: Tensor) -> bytes:
    return hash_tensors(blake3(max_threads=blake3.AUTO), [tensor]).digest()
