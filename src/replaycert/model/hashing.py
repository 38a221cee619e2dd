"""Digests of tensors: a model's weights as its identity, and as they lie in memory."""

import ctypes
from collections.abc import Iterable, Mapping

import torch
from blake3 import blake3
from torch import Tensor, nn

from replaycert.wire.encoding import hasher

NUMBERS_AT_ONCE = 2**19


def hash_weights(models: Iterable[nn.Module], source: Mapping[str, Tensor] | None = None) -> bytes:
    """Each precision's weights as stock transformers holds them. This is in a model's identity.

    With `source`, the models give only names and types. Derived buffers are left out, since on
    stock kernels their last bit varies by CPU.
    """
    contents = hasher("weights", max_threads=blake3.AUTO)
    for model in models:
        for name, own in sorted(model.state_dict().items()):
            contents.update(name.encode() + _header(own))
            numbers = (own if source is None else source[name]).reshape(-1)
            if numbers.dtype == own.dtype:
                contents.update(_bytes(numbers))
            else:
                _hash_converted(contents, numbers, own.dtype)
    return contents.digest()


def hash_tensors(contents: blake3, tensors: Iterable[Tensor]) -> blake3:
    for tensor in tensors:
        contents.update(_header(tensor))
        contents.update(_bytes(tensor))
    return contents


def _hash_converted(contents: blake3, numbers: Tensor, dtype: torch.dtype) -> None:
    converted = torch.empty(min(len(numbers), NUMBERS_AT_ONCE), dtype=dtype)
    for part in numbers.split(NUMBERS_AT_ONCE):
        contents.update(_bytes(converted[: len(part)].copy_(part)))


def _header(tensor: Tensor) -> bytes:
    return f"{tensor.dtype}{list(tensor.shape)}".encode()


def _bytes(tensor: Tensor) -> memoryview:
    """Valid while the tensor lives."""
    if tensor.is_cpu and tensor.is_contiguous():
        return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast(
            "B"
        )
    return tensor.contiguous().view(-1).view(torch.uint8).cpu().numpy().data
