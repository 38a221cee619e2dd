"""Modules whose arithmetic is ours. Each is mixed into the class of the stock module it serves."""

from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from replaycert.kernels import functions, matrix
from replaycert.kernels.library import Library
from replaycert.kernels.operators import PortableOperators

M = TypeVar("M", bound="Portable")

_MIXED: dict[tuple[type, type], type] = {}


class Portable(nn.Module):
    library: Library


def become(module: nn.Module, mixin: type[M], library: Library) -> M:
    """Put our `forward` before the module's own. It keeps its attributes and its place."""
    stock = type(module)
    classes: tuple[type, type] = mixin, stock
    if mixin is Embedding and stock is not nn.Embedding:
        classes = stock, mixin  # its own code, such as a scale, calls ours as its `super()`
    if classes not in _MIXED:
        _MIXED[classes] = type(stock.__name__, classes, {"__module__": stock.__module__})
    module.__class__ = _MIXED[classes]
    ours = cast(M, module)
    ours.library = library
    return ours


class Linear(Portable):
    panels: Tensor
    bf16_panels: Tensor
    """For the gradient. Unless the checkpoint is wider than BF16, these are `panels`."""
    bias: Tensor | None
    outputs: int

    def forward(self, rows: Tensor) -> Tensor:
        if rows.requires_grad:
            result: Tensor = _Linear.apply(rows, self)  # type: ignore[no-untyped-call]
            return result
        return self.apply_to(rows)

    def apply_to(self, rows: Tensor) -> Tensor:
        bias = self._parameters.get("bias")  # as an attribute, it would cost a microsecond
        if bias is not None and (bias.dtype, bias.shape) != (rows.dtype, (self.outputs,)):
            raise ValueError("the bias does not fit the rows")
        panels: Any = self._buffers["panels"]
        return matrix.linear(self.library, rows, panels, self.outputs, bias)


class Embedding(Portable, nn.Embedding):
    """Reads the panels that a tied head multiplies by."""

    panels: Tensor
    weight: Tensor

    def forward(self, ids: Tensor) -> Tensor:
        tokens, width = self.weight.shape
        if int(ids.min()) < 0 or int(ids.max()) >= tokens:
            raise IndexError("a token has no embedding")
        return matrix.gather(self.panels, ids, width).to(self.weight.dtype)


class RmsNorm(Portable):
    """One kernel for what `Replacing` would do in several steps, to the same bits."""

    weight: Tensor
    form: functions.NormForm

    def forward(self, rows: Tensor) -> Tensor:
        if rows.requires_grad:
            result: Tensor = _RmsNorm.apply(rows, self)  # type: ignore[no-untyped-call]
            return result
        return functions.rms_norm(self.library, rows, self.weight, self.form)


class Silu(Portable):
    def forward(self, rows: Tensor) -> Tensor:
        if rows.requires_grad:
            result: Tensor = _Silu.apply(rows, self.library)  # type: ignore[no-untyped-call]
            return result
        return functions.elementwise(self.library, "silu", rows)


class Replacing(Portable):
    """Runs the module's own code, with our operators for those of torch that vary."""

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        with PortableOperators(self.library):
            return super().forward(*arguments, **keywords)


class NotReplacing(Portable):
    """Inside a `Replacing` module, one that needs no replacement and would only be slowed."""

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        with _disable_current_modes():
            return super().forward(*arguments, **keywords)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, layer: Linear) -> Tensor:
        ctx.layer, ctx.inputs = layer, rows.shape[-1]
        return layer.apply_to(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        layer = ctx.layer
        return matrix.pull_back(layer.library, gradient, layer.bf16_panels, ctx.inputs), None


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, norm: RmsNorm) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.norm = norm
        return functions.rms_norm(norm.library, rows, norm.weight, norm.form)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        norm, [rows] = ctx.norm, ctx.saved_tensors
        return functions.rms_norm_gradient(
            norm.library, gradient, rows, norm.weight, norm.form
        ), None


class _Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, library: Library) -> Tensor:
        ctx.save_for_backward(rows)
        return functions.elementwise(library, "silu", rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return torch.ops.aten.silu_backward(gradient, *ctx.saved_tensors), None
