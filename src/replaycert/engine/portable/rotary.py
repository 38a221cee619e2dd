"""One kernel for the dozen operators with which a family's attention turns its queries and keys."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from replaycert.kernels import functions
from replaycert.kernels.known_answers import sample
from replaycert.kernels.library import ELEMENTS, Library

OPERATOR = "apply_rotary_pos_emb"

Rotary = Callable[..., Any]


def fuse_rotary(model: nn.Module, library: Library) -> None:
    """Each module's code stays its own. Only the function that it calls by this name is ours."""
    for module in model.modules():
        module.__class__ = _with_our_rotary(type(module), library)  # type: ignore[arg-type]


@cache
def _with_our_rotary(stock: Any, library: Library) -> Any:
    own = inspect.unwrap(stock.forward)
    is_caller = isinstance(own, FunctionType) and OPERATOR in own.__code__.co_names
    is_caller = is_caller and OPERATOR in own.__globals__
    if not is_caller or not _gives_the_same_bits(own.__globals__[OPERATOR], library):
        return stock
    names = own.__globals__ | {OPERATOR: partial(_rotate, library, own.__globals__[OPERATOR])}
    forward = FunctionType(own.__code__, names, own.__name__, own.__defaults__, own.__closure__)
    forward.__kwdefaults__ = own.__kwdefaults__
    return type(stock.__name__, (stock,), {"forward": forward, "__module__": stock.__module__})


def _gives_the_same_bits(stock: Rotary, library: Library) -> bool:
    for dtype in ELEMENTS:
        queries, keys = sample(2, 1, 3, 5, 40).to(dtype)
        cos, sin = sample(2, 1, 5, 40, seed=1).to(dtype)
        try:
            theirs = stock(queries, keys, cos, sin)
        except (
            TypeError,
            ValueError,
            IndexError,
            RuntimeError,
        ):  # it takes other arguments, or other shapes
            return False
        ours = [functions.rotary(library, "rotary", each, cos, sin) for each in (queries, keys)]
        if not (isinstance(theirs, tuple) and all(map(torch.equal, theirs, ours))):
            return False
    return True


def _rotate(library: Library, stock: Rotary, *tensors: Tensor, **keywords: Any) -> Any:
    if keywords or len(tensors) != 4:
        return stock(*tensors, **keywords)
    queries, keys, cos, sin = tensors
    if not all(functions.fits_rotary(each, cos, sin) for each in (queries, keys)):
        return stock(*tensors)
    if queries.requires_grad or keys.requires_grad:
        return _Rotary.apply(queries, keys, cos, sin, library)  # type: ignore[no-untyped-call]
    return tuple(functions.rotary(library, "rotary", each, cos, sin) for each in (queries, keys))


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor, library: Library
    ) -> tuple[Tensor, ...]:
        ctx.given = library, cos, sin
        return tuple(functions.rotary(library, "rotary", x, cos, sin) for x in (queries, keys))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        library, cos, sin = ctx.given
        pulled = [functions.rotary(library, "rotary_gradient", g, cos, sin) for g in gradients]
        return *pulled, None, None, None
