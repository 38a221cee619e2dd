"""The elementwise and row kernels, on FP32 and BF16 tensors. None of them records a gradient."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from replaycert.kernels.library import ELEMENTS, Library, fp32_bits
from replaycert.kernels.native.rows import SPAN


class NormForm(NamedTuple):
    """One family's way to write RMS norm: `x / rms * (offset + weight)`."""

    epsilon: float
    offset: float
    rounds_first: bool
    """Whether `x / rms` is rounded to the model's precision before it is scaled."""


def elementwise(library: Library, name: str, x: Tensor) -> Tensor:
    x = x.contiguous()
    out, size = torch.empty_like(x), x.numel()
    kernel = f"{name}_{ELEMENTS[x.dtype]}"
    library.call(kernel, -(-size // SPAN), library.threads(), x.data_ptr(), out.data_ptr(), size)
    return out


def power(library: Library, base: Tensor, exponent: Tensor) -> Tensor:
    """In FP32, for bases above zero."""
    base, exponent = (each.float().contiguous() for each in torch.broadcast_tensors(base, exponent))
    out, size = torch.empty_like(base), base.numel()
    addresses = base.data_ptr(), exponent.data_ptr(), out.data_ptr()
    library.call("power", -(-size // SPAN), library.threads(), *addresses, size)
    return out


def reduce(library: Library, name: Literal["sum", "logsumexp"], x: Tensor) -> Tensor:
    """[..., width] -> float32 [..., 1]"""
    x = x.float().contiguous()
    out = x.new_empty((*x.shape[:-1], 1))
    threads = _threads_for(library, x)
    library.call(name, out.numel(), threads, x.data_ptr(), out.data_ptr(), x.shape[-1])
    return out


def rms_norm(library: Library, x: Tensor, weight: Tensor, form: NormForm) -> Tensor:
    """[..., width], and a contiguous weight of [width] and the same type."""
    x, out = x.contiguous(), x.new_empty(x.shape)
    arguments = _norm_arguments(library, x, weight, out, form)
    library.call(f"rms_norm_{ELEMENTS[x.dtype]}", *arguments, form.rounds_first)
    return out


def rms_norm_gradient(
    library: Library, gradient: Tensor, x: Tensor, weight: Tensor, form: NormForm
) -> Tensor:
    """From the gradient of the norm's result, that of `x`."""
    x, gradient, out = x.contiguous(), gradient.contiguous(), x.new_empty(x.shape)
    arguments = _norm_arguments(library, x, weight, out, form)
    library.call(f"rms_norm_gradient_{ELEMENTS[x.dtype]}", *arguments, gradient.data_ptr())
    return out


def fits_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """`x` is [1, heads, rows, width], and the others [1, rows, width]."""
    shape = x.shape
    is_one_sequence = len(shape) == 4 and shape[0] == 1 and shape[3] % 2 == 0
    if not (is_one_sequence and cos.shape == sin.shape == (1, *shape[2:])):
        return False
    return x.dtype == cos.dtype == sin.dtype and x.dtype in ELEMENTS


def rotary(
    library: Library,
    name: Literal["rotary", "rotary_gradient"],
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
) -> Tensor:
    """Of tensors that `fits_rotary` accepts."""
    if x.stride(3) != 1:
        x = x.contiguous()
    cos, sin, out = cos.contiguous(), sin.contiguous(), x.new_empty(x.shape)
    _, heads, rows, width = x.shape
    located = x.data_ptr(), x.stride(1), x.stride(2), rows, width
    addresses = cos.data_ptr(), sin.data_ptr(), out.data_ptr()
    library.call(
        f"{name}_{ELEMENTS[x.dtype]}", heads, _threads_for(library, x), *located, *addresses
    )
    return out


def _norm_arguments(
    library: Library, x: Tensor, weight: Tensor, out: Tensor, form: NormForm
) -> tuple[int, ...]:
    width = x.shape[-1]
    if weight.shape != (width,) or weight.dtype != x.dtype:
        raise ValueError("the norm's weight does not fit its input")
    addresses = x.data_ptr(), weight.data_ptr(), out.data_ptr()
    constants = fp32_bits(form.epsilon), fp32_bits(form.offset)
    return x.numel() // width, _threads_for(library, x), *addresses, width, *constants


def _threads_for(library: Library, x: Tensor) -> int:
    return library.threads() if x.numel() > 4 * SPAN else 1
