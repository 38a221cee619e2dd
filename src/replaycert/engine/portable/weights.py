"""Packing a model's matrices into panels, which its two precisions share."""

import ctypes
import mmap
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from replaycert.certs.protocol import Precision
from replaycert.engine.portable import layers
from replaycert.kernels import matrix
from replaycert.kernels.library import Library


class _Panels(NamedTuple):
    fp32: Tensor
    """What FP32 passes read: the BF16 panels themselves, if those lose nothing."""
    bf16: Tensor


def matrices_of(model: nn.Module) -> dict[str, bool]:
    """The name of each weight that we pack, and whether it is [inputs, outputs]."""
    return {
        f"{name}.weight": type(module) is Conv1D
        for name, module in model.named_modules(remove_duplicate=False)
        if type(module) in (nn.Linear, Conv1D) or isinstance(module, nn.Embedding)
    }


def install_matrices(
    tensors: Mapping[str, Tensor],
    models: Mapping[Precision, nn.Module],
    library: Library,
    gives_up: bool,
) -> None:
    """With `gives_up`, each of `tensors` is spoilt as soon as it has been packed."""
    arena = matrix.Arena()
    packed: dict[tuple[int, bool], _Panels] = {}
    for name, is_transposed in matrices_of(models["fp32"]).items():
        weight = tensors[name]
        key = weight.data_ptr(), is_transposed  # a tied head is the embedding's very tensor
        if key not in packed:
            packed[key] = _pack((weight.T if is_transposed else weight).cpu(), library, arena)
            if gives_up:
                _give_up(weight)
        for model in models.values():
            module = model.get_submodule(name.removesuffix(".weight"))
            is_wide = module.get_parameter("weight").dtype == torch.float32
            panels = packed[key]
            _install(module, panels.fp32 if is_wide else panels.bf16, panels.bf16, library)


def _pack(weight: Tensor, library: Library, arena: matrix.Arena) -> _Panels:
    narrow = matrix.to_panels(library, weight, torch.bfloat16, arena)
    if weight.dtype == torch.bfloat16 or all(map(_is_bf16, weight.split(1024))):
        return _Panels(narrow, narrow)
    return _Panels(matrix.to_panels(library, weight, torch.float32, arena), narrow)


def _is_bf16(part: Tensor) -> bool:
    return torch.equal(part.bfloat16().to(part.dtype), part)


def _install(module: nn.Module, panels: Tensor, bf16_panels: Tensor, library: Library) -> None:
    blank = module.get_parameter("weight")
    # Models read a weight's shape and type. Code that read its values would get NaN, and fail.
    stand_in = torch.tensor(torch.nan, dtype=blank.dtype).expand(blank.shape)
    module.weight = nn.Parameter(stand_in, requires_grad=False)
    module.register_buffer("panels", panels, persistent=False)
    if isinstance(module, nn.Embedding):
        layers.become(module, layers.Embedding, library)
    else:
        outputs = blank.shape[1] if isinstance(module, Conv1D) else blank.shape[0]
        module.register_buffer("bf16_panels", bf16_panels, persistent=False)
        layers.become(module, layers.Linear, library).outputs = outputs


def _give_up(weight: Tensor) -> None:
    """Return its pages to the system. They belong to a mapped file, which freeing would keep."""
    if not weight.is_contiguous():
        return
    start = weight.data_ptr() + -weight.data_ptr() % mmap.PAGESIZE
    size = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
