"""Weights straight from their files, once transformers has been seen to load just those bytes.

That spares a later start the import of the model's code, and hashing the weights in FP32.
"""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import msgspec
import torch
from blake3 import blake3
from torch import Tensor

from replaycert.kernels import disk_cache
from replaycert.model.hashing import hash_tensors


class LoadRecord(NamedTuple):
    """What some files gave when they were loaded."""

    contents: bytes
    """The digest of the weights, as a model's identity has it."""
    stored_as: dict[str, str]
    """For each matrix of the model, its name in the files."""


class StoredWeights:
    def __init__(self, tensors: Mapping[str, Tensor], loaded_by: object) -> None:
        """`loaded_by` is all else that decides what they load as."""
        digests = _digests(tensors, sorted(tensors))
        self._names = {digest: name for name, digest in digests.items()}
        self._key = digests, loaded_by

    def recall(self) -> LoadRecord | None:
        kept = disk_cache.read("weights", self._key) if self._names else None
        return None if kept is None else msgspec.msgpack.decode(kept, type=LoadRecord)

    def remember(
        self, contents: bytes, tensors: Mapping[str, Tensor], names: Iterable[str]
    ) -> None:
        """Unless loading changed any of the tensors with these names."""
        digests = _digests(tensors, list(names) if self._names else [])
        found = {name: self._names.get(each) for name, each in digests.items()}
        if found and None not in found.values():
            disk_cache.write("weights", self._key, msgspec.msgpack.encode((contents, found)))


def _digests(tensors: Mapping[str, Tensor], names: Sequence[str]) -> dict[str, bytes]:
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        found = threads.map(lambda name: hash_tensors(blake3(), [tensors[name]]).digest(), names)
        return dict(zip(names, found, strict=True))
