"""Torch's operators, sorted: those that are exact on any CPU, and those that ours replace."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from replaycert.kernels import functions, matrix
from replaycert.kernels.library import ELEMENTS, Library

# These move, compare or convert numbers, or round one arithmetic operation as IEEE 754 says.
EXACT = frozenset(
    """
    _local_scalar_dense _to_copy _unsafe_view abs add add_ alias amax argmax as_strided cat clamp
    clamp_max clamp_min clone constant_pad_nd copy_ detach div div_ embedding empty empty_like eq
    expand fill_ floor full full_like gather ge gt index index_copy index_put_ index_select le
    lift_fresh lt masked_fill masked_fill_ max maximum min minimum mul mul_ ne neg new_empty
    new_full new_ones new_zeros ones ones_like permute reciprocal relu repeat rsub scalar_tensor
    select slice split split_with_sizes squeeze stack sub t transpose tril triu unbind unsqueeze
    view where zeros zeros_like
    """.split()  # noqa: SIM905
)
LARGEST_WHOLE_POWER = 8


class PortableOperators(TorchDispatchMode):
    """While this is entered, our kernels answer for the torch operators that vary by CPU.

    It sits below autograd, so gradients follow torch's own formulas.
    """

    def __init__(self, library: Library) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.library = library

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # to skip it, torch would import it, which takes seconds

    def __torch_dispatch__(
        self, operator: Any, _: object, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        keywords, name = keywords or {}, operator.overloadpacket.__name__
        if name in REPLACEMENTS and _has_kernels(arguments):
            result = REPLACEMENTS[name](self.library, *arguments, **keywords)
            if result is not NotImplemented:
                self.note_replaced(name)
                return result
        result = operator(*arguments, **keywords)
        self.note_stock(name, arguments, keywords, result)
        return result

    def note_replaced(self, name: str) -> None:
        """For a subclass that lists what a model calls."""

    def note_stock(
        self, name: str, arguments: Sequence[Any], keywords: dict[str, Any], result: object
    ) -> None:
        """For a subclass that lists what a model calls."""


class PortableMatmul(PortableOperators):
    """Also for products of two tensors. It rearranges one each time, so it is for work at load."""

    def __torch_dispatch__(
        self, operator: Any, types: object, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        if operator is not torch.ops.aten.mm.default or not _has_kernels(arguments):
            return super().__torch_dispatch__(operator, types, arguments, keywords)
        rows, other = arguments
        panels = matrix.to_panels(self.library, other.T, other.dtype, matrix.Arena())
        return matrix.linear(self.library, rows, panels, other.shape[1], None)


def is_exact(name: str, arguments: Sequence[Any], keywords: dict[str, Any], result: object) -> bool:
    tensors = [each for each in (*arguments, result) if isinstance(each, Tensor)]
    if tensors and not any(each.is_floating_point() or each.is_complex() for each in tensors):
        return True
    if isinstance(result, Tensor) and result.is_meta:  # it has no numbers
        return True
    if any(each.is_complex() for each in tensors):
        return False
    if name == "arange":
        return all(float(each).is_integer() for each in arguments)
    if name == "index_put_":  # threads that accumulate do so in any order
        return not any(arguments[3:])
    if name in ("add", "add_", "rsub", "sub"):  # some CPUs fuse `a + alpha * b`
        return all(alpha == 1 for alpha in (*arguments[2:], keywords.get("alpha", 1)))
    return name in EXACT


def _has_kernels(arguments: Sequence[Any]) -> bool:
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    return all(each.dtype in ELEMENTS and each.is_cpu and each.numel() for each in tensors)


def _elementwise(name: str, library: Library, x: Tensor) -> Tensor:
    return functions.elementwise(library, name, x)


def _gelu(library: Library, x: Tensor, approximate: str = "none") -> Tensor:
    return functions.elementwise(library, "gelu_tanh" if approximate == "tanh" else "gelu", x)


def _pow(library: Library, base: Tensor | float, exponent: Tensor | float) -> Any:
    if isinstance(exponent, Tensor):
        bases = torch.as_tensor(base, dtype=torch.float32)
        if not (bases > 0).all():
            return NotImplemented
        return functions.power(library, bases, exponent).to(torch.result_type(base, exponent))
    base = torch.as_tensor(base)
    if exponent in (0.5, -0.5):
        return functions.elementwise(library, "sqrt" if exponent > 0 else "rsqrt", base)
    if exponent not in range(2, LARGEST_WHOLE_POWER + 1):
        return NotImplemented
    product = factor = base.float()
    for _ in range(int(exponent) - 1):
        product = product * factor
    return product.to(base.dtype)


def _reduction(row: Callable[[Library, Tensor], Tensor]) -> Callable[..., Any]:
    """From a function of float32 [..., width] -> [..., 1], an operator over one dimension."""

    def reduce(
        library: Library,
        x: Tensor,
        dimensions: Sequence[int] | None = None,
        keepdim: bool = False,
        dtype: torch.dtype | None = None,
    ) -> Any:
        if not dimensions or len(dimensions) > 1 or not x.dim() or dtype not in (None, *ELEMENTS):
            return NotImplemented
        [dimension] = dimensions
        result = row(library, x.float().movedim(dimension, -1)).movedim(-1, dimension)
        return (result if keepdim else result.squeeze(dimension)).to(dtype or x.dtype)

    return reduce


def _row_sum(library: Library, x: Tensor) -> Tensor:
    return functions.reduce(library, "sum", x)


def _row_mean(library: Library, x: Tensor) -> Tensor:
    return _row_sum(library, x) / x.shape[-1]


def _row_norm(library: Library, x: Tensor) -> Tensor:
    return functions.elementwise(library, "sqrt", _row_sum(library, x * x))


def _vector_norm(library: Library, x: Tensor, order: float = 2, *rest: Any, **named: Any) -> Any:
    return _reduction(_row_norm)(library, x, *rest, **named) if order == 2 else NotImplemented


def _softmax(library: Library, x: Tensor, dimension: int, _: bool) -> Tensor:
    rows = x.float().movedim(dimension, -1)
    weights = functions.elementwise(library, "exp", rows - rows.amax(-1, keepdim=True))
    return (weights / _row_sum(library, weights)).movedim(-1, dimension).to(x.dtype).contiguous()


def _layer_norm(
    library: Library,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
) -> Any:
    if len(shape) != 1:
        return NotImplemented
    mean = _row_mean(library, x)
    centred = x.float() - mean
    factor = functions.elementwise(
        library, "rsqrt", _row_mean(library, centred * centred) + epsilon
    )
    result = centred * factor
    if weight is not None:
        result = result * weight
    if bias is not None:
        result = result + bias
    return result.to(x.dtype).contiguous(), mean.to(x.dtype), factor.to(x.dtype)


_ELEMENTWISE = "cos", "erf", "exp", "log", "rsqrt", "sigmoid", "silu", "sin", "sqrt", "tanh"
REPLACEMENTS: dict[str, Callable[..., Any]] = {
    **{name: partial(_elementwise, name) for name in _ELEMENTWISE},
    "_softmax": _softmax,
    "gelu": _gelu,
    "linalg_vector_norm": _vector_norm,
    "logsumexp": _reduction(lambda library, x: functions.reduce(library, "logsumexp", x)),
    "mean": _reduction(_row_mean),
    "native_layer_norm": _layer_norm,
    "pow": _pow,
    "sum": _reduction(_row_sum),
}
"""Each takes the library and the operator's arguments, and may return `NotImplemented`."""
