"""A program's matrices, packed once for both of its precisions."""

import ctypes
import mmap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from replaycert.kernels.cpu.panels import Arena, to_panels
from replaycert.kernels.cpu.target import Target
from replaycert.kernels.program import Matrix


class Panels(NamedTuple):
    fp32: Tensor
    """What FP32 rows read: the BF16 panels themselves, if those lose nothing."""
    bf16: Tensor


def pack(
    matrices: Sequence[Matrix], tensors: Mapping[str, Tensor], target: Target, gives_up: bool
) -> list[Panels]:
    """With `gives_up`, each of `tensors` is spoilt as soon as it has been packed."""
    arena, packed = Arena(), {}
    distinct = dict.fromkeys(matrices)  # a tied head is the embedding's very matrix
    uses = Counter(name for matrix in distinct for name, _ in matrix.weights)
    for matrix in distinct:
        weights = [tensors[n].T if is_turned else tensors[n] for n, is_turned in matrix.weights]
        narrow = wide = to_panels(target, weights, torch.bfloat16, arena)
        if not all(map(_is_bf16, weights)):
            wide = to_panels(target, weights, torch.float32, arena)
        packed[matrix] = Panels(wide, narrow)
        for name, _ in matrix.weights:
            uses[name] -= 1
            if gives_up and not uses[name]:
                _give_up(tensors[name])
    return [packed[matrix] for matrix in matrices]


def _is_bf16(weight: Tensor) -> bool:
    if weight.dtype == torch.bfloat16:
        return True
    return all(torch.equal(part.bfloat16().to(part.dtype), part) for part in weight.split(1024))


def _give_up(weight: Tensor) -> None:
    """Return its pages to the system. They belong to a mapped file, which freeing would keep."""
    if not weight.is_contiguous():
        return
    start = weight.data_ptr() + -weight.data_ptr() % mmap.PAGESIZE
    size = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
