"""A second view of a model for the probe: the same weights, with a quick backward pass."""

import copy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from replaycert.certs.protocol import Precision
from replaycert.engine.forward import Network
from replaycert.engine.kernels import Packed
from replaycert.engine.model_pair import ModelPair

BF16_INSTRUCTIONS = ("avx512_bf16", "amx_bf16", "bf16")


class ProbeModels:
    """Make these while no foreign hook can be on the model, or it would be copied too."""

    def __init__(self, pair: ModelPair) -> None:
        wide, narrow = (_packed_layers(pair.networks[p].model) for p in ("fp32", "bf16"))
        has_bf16 = any(map(torch.cpu.get_capabilities().get, BF16_INSTRUCTIONS))
        # A gradient only points the way, so one set of weights serves both precisions.
        layers = {"fp32": wide, "bf16": wide | narrow}
        backward = {n: _Transposed(m) for n, m in layers["bf16" if has_bf16 else "fp32"].items()}
        self._whole = {
            precision: copy_of(
                network, {n: _Linear(m, backward[n]) for n, m in layers[precision].items()}
            )
            for precision, network in pair.networks.items()
        }
        self._upper: dict[tuple[Precision, int], Network] = {}

    def from_layer(self, precision: Precision, first: int) -> Network:
        """The model with the blocks below `first` left out."""
        if (precision, first) not in self._upper:
            whole = self._whole[precision]
            blocks = whole.model.get_submodule(whole.family.blocks).named_children()
            self._upper[precision, first] = copy_of(
                whole,
                {
                    f"{whole.family.blocks}.{n}": _Skipped() if int(n) < first else b
                    for n, b in blocks
                },
            )
        return self._upper[precision, first]


class _Skipped(nn.Module):
    def forward(self, hidden: Tensor, *_: object, **__: object) -> Tensor:
        return hidden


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
    shared |= {id(m): m for m in model.modules() if isinstance(m, _Linear)}
    shared |= {id(model.get_submodule(name)): module for name, module in swaps.items()}
    return Network(copy.deepcopy(model, shared), network.family)
