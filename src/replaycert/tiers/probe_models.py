"""The model as the probe runs it. Packed weights need a second view, which has a backward pass."""

import copy
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from replaycert.certs.protocol import Precision
from replaycert.engine.model_pair import ModelPair
from replaycert.engine.packed import Packed
from replaycert.engine.passes import Network

BF16_INSTRUCTIONS = ("avx512_bf16", "amx_bf16", "bf16")


ProbeModels = Mapping[Precision, Network]


def make_probe_models(pair: ModelPair) -> ProbeModels:
    """Call this while no foreign hook can be on the model, or it would be copied too."""
    wide, narrow = (_packed_layers(pair.networks[p].model) for p in ("fp32", "bf16"))
    if not wide:
        return pair.networks
    has_bf16 = any(map(torch.cpu.get_capabilities().get, BF16_INSTRUCTIONS))
    # A gradient only points the way, so one set of weights serves both precisions.
    layers = {"fp32": wide, "bf16": wide | narrow}
    backward = {n: _Transposed(m) for n, m in layers["bf16" if has_bf16 else "fp32"].items()}
    return {
        p: copy_of(network, {n: _Linear(m, backward[n]) for n, m in layers[p].items()})
        for p, network in pair.networks.items()
    }


class _Transposed:
    """Made on first use, so that layers below the first port never get one."""

    def __init__(self, original: Packed) -> None:
        self._original = original

    @cached_property
    def layer(self) -> Packed:
        return Packed(self._original.weight.to_dense().T, None)


class _Linear(nn.Module):
    def __init__(self, layer: Packed, transposed: _Transposed) -> None:
        super().__init__()
        self.operands = layer, transposed

    def forward(self, rows: Tensor) -> Tensor:
        result: Tensor = _Matmul.apply(rows, *self.operands)  # type: ignore[no-untyped-call]
        return result


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, layer: Packed, transposed: _Transposed) -> Tensor:
        ctx.transposed = transposed
        return layer.forward(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transposed.layer.forward(gradient), None, None


def _packed_layers(model: nn.Module) -> dict[str, Packed]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Packed)}


def copy_of(network: Network, swaps: dict[str, nn.Module]) -> Network:
    """New modules around the same tensors, with some of them swapped."""
    model = network.model
    shared: dict[int, Any] = {id(t): t for t in (*model.parameters(), *model.buffers())}
    shared |= {id(model.get_submodule(name)): module for name, module in swaps.items()}
    return network._replace(model=copy.deepcopy(model, shared))
