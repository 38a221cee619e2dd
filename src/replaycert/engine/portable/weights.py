"""Moving one loaded model's weights into two skeletons that share them."""

import ctypes
import mmap
from collections.abc import Iterator, Mapping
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


def move_weights(
    source: nn.Module, skeletons: Mapping[Precision, nn.Module], library: Library
) -> None:
    """Afterwards `source` is spoilt: each matrix is given up as soon as it has been packed."""
    tensors, arena = source.state_dict(), matrix.Arena()
    matrices = dict(_matrices(skeletons["fp32"]))
    for name in tensors.keys() - matrices.keys():
        for skeleton in skeletons.values():
            _assign(skeleton, name, tensors[name])
    packed: dict[tuple[int, bool], _Panels] = {}
    for name, is_transposed in matrices.items():
        weight = tensors[name]
        key = weight.data_ptr(), is_transposed  # a tied head is the embedding's very tensor
        if key not in packed:
            packed[key] = _pack(weight.T if is_transposed else weight, library, arena)
            _give_up(weight)
        for precision, skeleton in skeletons.items():
            module = skeleton.get_submodule(name.removesuffix(".weight"))
            _install(module, getattr(packed[key], precision), packed[key].bf16, library)


def _matrices(model: nn.Module) -> Iterator[tuple[str, bool]]:
    """The name of each weight that we pack, and whether it is [inputs, outputs]."""
    for name, module in model.named_modules(remove_duplicate=False):
        if type(module) in (nn.Linear, Conv1D) or isinstance(module, nn.Embedding):
            yield f"{name}.weight", type(module) is Conv1D


def _assign(skeleton: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    module = skeleton.get_submodule(path)
    blank = getattr(module, attribute)
    value = tensor.to(blank.dtype, copy=True).contiguous()  # a view would keep the file mapped
    is_parameter = isinstance(blank, nn.Parameter)
    setattr(module, attribute, nn.Parameter(value, requires_grad=False) if is_parameter else value)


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
        _become_embedding(module, library)
    else:
        outputs = blank.shape[1] if isinstance(module, Conv1D) else blank.shape[0]
        module.register_buffer("bf16_panels", bf16_panels, persistent=False)
        layers.become(module, layers.Linear, library).outputs = outputs


def _become_embedding(module: nn.Module, library: Library) -> None:
    """Our lookup goes below a subclass's own code, such as Gemma's, which scales the rows."""
    stock, module.__class__ = type(module), nn.Embedding
    layers.become(module, layers.Embedding, library)
    if stock is not nn.Embedding:
        classes = stock, type(module)
        module.__class__ = type(stock.__name__, classes, {"__module__": stock.__module__})


def _give_up(weight: Tensor) -> None:
    """Return its pages to the system. They belong to a mapped file, which freeing would keep."""
    if not weight.is_contiguous():
        return
    start = weight.data_ptr() + -weight.data_ptr() % mmap.PAGESIZE
    size = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
