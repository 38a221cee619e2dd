"""The `packed` kernels: oneDNN's matmul on weights packed for it, and stock for the rest.

A replay has a few rows, where stock CPU kernels spend most of their time rearranging weights.
Packing changes the order of sums and nothing else, and each certificate names the kernel it used.
BF16 instructions sum in FP32 and round once. On a CPU without them, the FP32 kernel does the same.
"""

import ctypes

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

USUAL_ROWS = 16


class Packed(nn.Module):
    """A linear layer whose weight, [outputs, inputs], is in oneDNN's own layout."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), USUAL_ROWS)
        self.register_buffer("weight", packed)
        self.register_buffer("bias", bias)

    def forward(self, rows: Tensor) -> Tensor:
        out: Tensor = torch.ops.mkldnn._linear_pointwise(
            rows.to(self.weight.dtype), self.weight, self.bias, "none", [], ""
        )
        return out.to(rows.dtype)


def pack(wide: nn.Module, narrow: nn.Module) -> None:
    """Swap both precisions' linear layers for packed ones, where that can be done."""
    has_kernel = hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
    if not (torch.backends.mkldnn.is_available() and has_kernel):
        return
    has_bf16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    for name in [name for name, m in wide.named_modules() if isinstance(m, nn.Linear | Conv1D)]:
        theirs, ours = wide.get_submodule(name), narrow.get_submodule(name)
        packed = _packed(theirs)
        wide.set_submodule(name, packed)
        if has_bf16:
            narrow.set_submodule(name, _packed(ours))
        elif all(map(torch.equal, theirs.parameters(), (p.float() for p in ours.parameters()))):
            narrow.set_submodule(name, packed)
    for parameter in (*wide.parameters(), *narrow.parameters()):
        parameter.data = parameter.data.clone()  # a view would keep the whole weights file mapped


def kernel_of(model: nn.Module, dtype: torch.dtype) -> str:
    packed = {module.weight.dtype for module in model.modules() if isinstance(module, Packed)}
    return "oneDNN packed" + " and widened" * (dtype not in packed) if packed else "stock"


def _packed(layer: nn.Module) -> Packed:
    weight = layer.get_parameter("weight").data
    bias = layer.bias.data.clone() if isinstance(layer.bias, Tensor) else None
    return Packed(weight.T if isinstance(layer, Conv1D) else weight, bias)


def address(tensor: Tensor) -> int:
    return int(torch.ops.mkldnn.data_ptr(tensor) if tensor.is_mkldnn else tensor.data_ptr())


def packed_bytes(weight: Tensor) -> memoryview:
    """A view of a packed weight's memory, valid while the weight lives."""
    memory = ctypes.c_char * torch.ops.mkldnn._nbytes(weight)
    return memoryview(memory.from_address(address(weight))).cast("B")
