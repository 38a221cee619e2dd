"""Tensors that a model's own code computes with, and that hold no numbers of their own."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten

OUTPUTS_AT_ONCE = 4096


class Untraceable(Exception):
    """The model's code does something that no program can. Its message says what."""


class ProxyTensor(Tensor):
    """Numbers that depend on the row. `places` says where in the program each will be."""

    places: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, places: Tensor, dtype: torch.dtype) -> Self:
        traced = Tensor._make_wrapper_subclass(cls, places.shape, places.stride(), dtype=dtype)
        traced.places = places
        return traced

    @classmethod
    def __torch_dispatch__(cls, operator: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise Untraceable(f"it calls {operator} after its pass")


class Weight(Tensor):
    """A matrix as the checkpoint holds it, posing as one of a precision's.

    A plain pass widens it a part at a time, so that the model is never in memory twice.
    """

    weight_name: str
    stored: Tensor
    is_transposed: bool
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, name: str, stored: Tensor, dtype: torch.dtype, is_transposed: bool = False
    ) -> Self:
        shape = stored.shape[::-1] if is_transposed else stored.shape
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype)
        weight.weight_name, weight.stored, weight.is_transposed = name, stored, is_transposed
        return weight

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, _: object, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        first, last = arguments[0], arguments[-1]
        if operator in (aten.detach.default, aten.t.default):
            is_transposed = first.is_transposed != (operator is aten.t.default)
            return Weight(first.weight_name, first.stored, first.dtype, is_transposed)
        if operator is aten.embedding.default and not first.is_transposed:
            return first.stored[arguments[1]].to(first.dtype)
        if operator in (aten.mm.default, aten.addmm.default) and isinstance(last, Weight):
            product = last._multiply(arguments[-2])
            return product if operator is aten.mm.default else product + first
        whole = tree_map_only(Weight, lambda each: each.numbers.to(each.dtype), arguments)
        return operator(*whole, **(keywords or {}))

    def _multiply(self, rows: Tensor) -> Tensor:
        """One buffer takes each part in turn, since the allocator would keep hold of many."""
        parts = self.numbers.T.split(OUTPUTS_AT_ONCE)
        wide = torch.empty(parts[0].shape, dtype=self.dtype)
        return torch.cat([rows @ wide[: len(part)].copy_(part).T for part in parts], dim=1)

    @property
    def numbers(self) -> Tensor:
        return self.stored.T if self.is_transposed else self.stored
