"""A program's matrices, packed once for both of its precisions."""

import ctypes
import mmap
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from replaycert.kernels.cpu.library import CpuLibrary
from replaycert.kernels.cpu.panels import Arena, to_panels
from replaycert.kernels.gpu import panels as gpu_panels
from replaycert.kernels.gpu.buffer import Buffer
from replaycert.kernels.gpu.device import Device
from replaycert.kernels.program import Matrix


class PackedWeights(NamedTuple):
    fp32: Tensor | Buffer
    """What FP32 rows read: the BF16 panels themselves, if those lose nothing."""
    bf16: Tensor | Buffer


def pack(
    matrices: Sequence[Matrix],
    tensors: Mapping[str, Tensor],
    library: CpuLibrary,
    gives_up: bool,
    gpu: Device | None = None,
) -> list[PackedWeights]:
    """With `gives_up`, each tensor that one matrix alone uses is spoilt as it is packed."""
    packed_as = partial(_to_gpu, gpu) if gpu else partial(to_panels, library, arena=Arena())
    distinct = dict.fromkeys(matrices)  # a tied head is the embedding's very matrix
    uses = Counter(tensors[name].data_ptr() for matrix in distinct for name, _ in matrix.weights)

    def panels_of(matrix: Matrix) -> PackedWeights:
        weights = [tensors[n].T if is_turned else tensors[n] for n, is_turned in matrix.weights]
        is_last_use = gives_up and all(uses[each.data_ptr()] == 1 for each in weights)
        wide = None
        if not all(map(_is_bf16, weights)):
            wide = packed_as(weights, torch.float32)
        narrow = packed_as(weights, torch.bfloat16, when_read=_give_up if is_last_use else None)
        for name, _ in matrix.weights if is_last_use else ():
            _give_up(tensors[name])  # a turned one has no parts that lie together
        return PackedWeights(narrow if wide is None else wide, narrow)

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:  # it is mostly page faults
        packed = dict(zip(distinct, threads.map(panels_of, distinct), strict=True))
    return [packed[matrix] for matrix in matrices]


def _to_gpu(
    gpu: Device,
    weights: Sequence[Tensor],
    dtype: torch.dtype,
    when_read: Callable[[Tensor], None] | None = None,
) -> Buffer:
    memory = Buffer(gpu, prod(gpu_panels.shape_of(weights)) * dtype.itemsize)
    address = memory.address
    for part in gpu_panels.in_parts(weights, dtype, when_read):
        gpu.upload(address, part.numpy())
        address += len(part)
    return memory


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
