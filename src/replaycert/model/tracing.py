"""Tracing a model's own code for one row, with its attention left opaque."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from replaycert.kernels.cpu.library import CpuLibrary
from replaycert.kernels.program import Attention, Program, Site
from replaycert.model.architecture import Architecture, attach
from replaycert.model.constants import PortableConstants
from replaycert.model.lowering import Lowering
from replaycert.model.proxy_tensors import ProxyTensor, Untraceable, Weight

if TYPE_CHECKING:  # importing it takes a second
    from transformers import PreTrainedModel

NAME = "replaycert_traced"


def trace(
    model: PreTrainedModel, architecture: Architecture, positions: int, library: CpuLibrary
) -> Program:
    """Its matrices are `Weight`s. It will be run at so many `positions`."""
    if not model._can_set_attn_implementation():
        raise Untraceable("its attention is its own")
    transformers.AttentionInterface.register(NAME, _attention)
    transformers.AttentionMaskInterface.register(
        NAME, lambda mask_function, **_: _MaskProxy(mask_function)
    )
    window = getattr(model.config.get_text_config(decoder=True), "sliding_window", None) or 0
    tracer = _Tracer(library, model.dtype, max(positions, window + 1))
    lowering, stock = tracer.lowering, model.config._attn_implementation
    call = {
        "input_ids": lowering.given("token"),
        "position_ids": lowering.given("position"),
        "attention_mask": torch.ones(1, 1, dtype=torch.int64),
        "use_cache": False,
    }
    with ExitStack() as undo:
        model.config._attn_implementation = NAME
        undo.callback(setattr, model.config, "_attn_implementation", stock)
        for site in architecture.sites:
            undo.enter_context(attach(model, architecture, site, tracer.mark(site)))
        try:
            with tracer:
                logits = model(**call, replaycert_tracer=tracer).logits
        except (Untraceable, MemoryError):
            raise
        except Exception as error:  # a model may raise anything at a tensor with no numbers
            raise Untraceable(f"{type(error).__name__}: {error}") from error
    if set(lowering.program.sites) != set(architecture.sites):
        raise Untraceable("it does not run every block")
    lowering.finish(logits)
    return lowering.program


class _Tracer(PortableConstants):
    def __init__(self, library: CpuLibrary, dtype: torch.dtype, positions: int) -> None:
        super().__init__(library)
        self.lowering = Lowering()
        self.dtype = dtype
        self.positions = positions

    def __torch_dispatch__(
        self, operator: Any, types: object, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        leaves = tree_leaves((arguments, keywords))
        if any(isinstance(each, ProxyTensor) for each in leaves):
            return self.lowering.lower(operator, arguments, keywords or {})
        weights = [each for each in leaves if isinstance(each, Weight)]
        if weights and operator is not torch.ops.aten.t.default:
            raise Untraceable(f"its code reads the numbers of {weights[0].weight_name}")
        return super().__torch_dispatch__(operator, types, arguments, keywords)

    def mark(self, site: Site) -> Callable[[Tensor], Tensor]:
        def marked(hidden: Tensor) -> Tensor:
            if hidden.dtype != self.dtype:
                raise Untraceable(f"its residual stream is {hidden.dtype}")
            with _disable_current_modes():
                return self.lowering.site(site, hidden)

        return marked


class _MaskProxy:
    """Stands for a mask. It holds the model's own rule, such as a sliding window."""

    def __init__(self, rule: Callable[..., Tensor]) -> None:
        self._rule = rule
        self._windows: dict[int, int] = {}

    def __getitem__(self, _: object) -> _MaskProxy:
        """Later blocks may keep only a pass's last rows."""
        return self

    def window(self, positions: int) -> int:
        """How many positions a row sees, or 0 for all before it."""
        if positions not in self._windows:
            rows = torch.tensor([0, 1, positions // 3, positions // 2 + 1, positions - 1])[:, None]
            first, columns = torch.tensor(0), torch.arange(positions)[None]
            seen = self._rule(first, first, rows, columns)
            window = int(seen[-1].sum())
            if not torch.equal(seen, (columns <= rows) & (columns > rows - window)):
                raise Untraceable("its mask is neither causal nor a sliding window")
            self._windows[positions] = window % positions
        return self._windows[positions]


def _attention(
    _: nn.Module,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: _MaskProxy,
    replaycert_tracer: _Tracer,
    scaling: float | None = None,
    softcap: float | None = None,
    **__: Any,
) -> tuple[Tensor, None]:
    if {queries.dtype, keys.dtype, values.dtype} != {replaycert_tracer.dtype}:
        raise Untraceable("its attention is not in its own precision")
    scale = queries.shape[-1] ** -0.5 if scaling is None else scaling
    with _disable_current_modes():
        window = attention_mask.window(replaycert_tracer.positions)
        like = Attention(0, 0, float(scale), float(softcap or 0), window)
        return replaycert_tracer.lowering.attention(queries, keys, values, like), None
