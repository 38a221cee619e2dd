"""A second view of a model for the probe: the same weights, through quicker matmuls.

Stock CPU kernels are slow on a few rows, and without BF16 instructions their backward pass is
about ten times slower again. The shadow rounds like the stock model but may sum in another order.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from replaycert.engine.forward import Network


def shadow(network: Network) -> Network:
    model = network.model
    if model.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return network
    shared: dict[int, Any] = {
        id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())
    }
    for module in model.modules():
        if isinstance(module, nn.Linear):
            shared[id(module)] = _Linear(module.weight, module.bias)
        elif isinstance(module, Conv1D):
            shared[id(module)] = _Linear(module.weight.T, module.bias)
    return Network(copy.deepcopy(model, shared), network.family)


class _Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.operands = weight, bias

    def forward(self, rows: Tensor) -> Tensor:
        result: Tensor = _Matmul.apply(rows, *self.operands)  # type: ignore[no-untyped-call]
        return result


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _linear(gradient, ctx.weight.T, None), None, None


def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[..., inputs] by [outputs, inputs], through oneDNN."""
    dtype = rows.dtype
    if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        if weight.is_contiguous() and rows.shape[:-1].numel() <= 4:
            return nn.functional.linear(rows, weight, bias)  # widening would cost more than this
        rows, weight, bias = rows.float(), weight.float(), None if bias is None else bias.float()
    result: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return result.to(dtype)
