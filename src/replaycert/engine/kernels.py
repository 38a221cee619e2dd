"""The matmul kernel of certifying replay: oneDNN on weights packed for it, or else stock.

A replay has a few rows, where stock CPU kernels spend most of their time rearranging weights.
Packing changes the order of sums and nothing else, and each certificate names the kernel it used.
"""

import ctypes
import os

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from replaycert.errors import BadInput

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
            rows, self.weight, self.bias, "none", [], ""
        )
        return out


def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    if (wanted := os.environ.get("REPLAYCERT_MATMUL") or "packed") not in ("packed", "stock"):
        raise BadInput(f"REPLAYCERT_MATMUL is `packed` or `stock`, not {wanted!r}")
    return (
        (wanted, device.type) == ("packed", "cpu")
        and torch.backends.mkldnn.is_available()
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
        and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


def pack(model: nn.Module) -> None:
    """Swap each linear layer for a packed one, so that the weights are in memory once."""
    for name in [name for name, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D)]:
        layer = model.get_submodule(name)
        weight, is_transposed = layer.get_parameter("weight").data, isinstance(layer, Conv1D)
        bias = layer.bias.data.clone() if isinstance(layer.bias, Tensor) else None
        model.set_submodule(name, Packed(weight.T if is_transposed else weight, bias))
    for parameter in model.parameters():  # a view would keep the whole weights file mapped
        parameter.data = parameter.data.clone()


def is_packed(model: nn.Module) -> bool:
    return any(isinstance(module, Packed) for module in model.modules())


def address(tensor: Tensor) -> int:
    return int(torch.ops.mkldnn.data_ptr(tensor) if tensor.is_mkldnn else tensor.data_ptr())


def packed_bytes(weight: Tensor) -> memoryview:
    """A view of a packed weight's memory, valid while the weight lives."""
    memory = ctypes.c_char * torch.ops.mkldnn._nbytes(weight)
    return memoryview(memory.from_address(address(weight))).cast("B")
