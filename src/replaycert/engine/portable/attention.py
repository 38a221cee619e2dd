"""Our attention, as transformers' attention and mask interfaces expect it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from replaycert.kernels.attention import Scoring, Visibility, attend
from replaycert.kernels.library import Library

NAME = "replaycert_portable"


class Layout(NamedTuple):
    """A keyword of the model's call, which it hands on to each layer's attention."""

    library: Library
    positions: Tensor  # [columns]
    sees: Tensor | None
    """[rows, columns] for a tree. None for one sequence."""


class _Mask:
    """Stands for a mask. It holds the model's own rule, such as a sliding window."""

    def __init__(self, rule: Callable[..., Tensor]) -> None:
        self._rule = rule
        self._by_rows: dict[int, Visibility] = {}

    def __getitem__(self, _: object) -> "_Mask":
        """Later layers may keep only a pass's last rows, and `over` is told how many."""
        return self

    def over(self, layout: Layout, rows: int) -> Visibility:
        if rows not in self._by_rows:
            first, columns = torch.tensor(0), layout.positions[None, :]
            allowed = self._rule(first, first, layout.positions[-rows:, None], columns)
            if layout.sees is not None:
                allowed = allowed & layout.sees[-rows:]
            self._by_rows[rows] = Visibility(allowed)
        return self._by_rows[rows]


def register() -> None:
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _mask)


def _mask(mask_function: Callable[..., Tensor], **_: object) -> _Mask:
    return _Mask(mask_function)


def _attention(
    _: nn.Module,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: _Mask,
    replaycert_layout: Layout,
    scaling: float | None = None,
    softcap: float | None = None,
    **__: Any,
) -> tuple[Tensor, None]:
    scale = queries.shape[-1] ** -0.5 if scaling is None else scaling
    scoring = Scoring(attention_mask.over(replaycert_layout, queries.shape[2]), scale, softcap)
    return attend(replaycert_layout.library, queries, keys, values, scoring), None
