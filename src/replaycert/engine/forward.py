"""The forward primitive. Every call into a transformers model is made here."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from replaycert.certs.protocol import Precision
from replaycert.engine.families import Family
from replaycert.engine.past import Past, cache_after, past_of, tokens_in
from replaycert.engine.portable.attention import Layout
from replaycert.kernels.library import Library
from replaycert.kernels.operators import PortableOperators

DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16}


class Portability(NamedTuple):
    """How far the portable kernels cover a model."""

    library: Library
    inexact: tuple[str, ...] = ()
    """The operators that it calls which are neither ours nor exactly rounded."""
    one_pass: bool = False
    """Whether a row's bits depend only on the tokens before it, and not on the pass it is in."""


class Network(NamedTuple):
    """A stock model in one precision."""

    model: PreTrainedModel
    family: Family
    portability: Portability | None = None
    """None on the packed and stock kernels."""

    @contextmanager
    def arithmetic(self) -> Iterator[None]:
        """For our own sums over the model's numbers, which must be as portable as its are."""
        if self.portability is None:
            yield
        else:
            library = self.portability.library
            with library.standard_rounding(), PortableOperators(library):
                yield


class Site(NamedTuple):
    """A block's input or output, or the update that its attention or MLP adds to the residual."""

    layer: int
    kind: Literal["input", "output", "attention", "mlp"] = "input"


@dataclass(frozen=True)
class Write:
    site: Site
    rows: Sequence[int]
    """Indices into the ids of this pass."""
    values: Tensor | None
    """Float32, broadcast to [batch, len(rows), hidden]. None writes back what is there."""
    relative: bool = True
    """Whether `values` is in units of the norm of what it is written to."""
    replaces: bool = False


class Branching(NamedTuple):
    """Lays rows out as trees rather than a sequence. Columns are the past's tokens, then rows."""

    positions: Tensor  # [columns]
    sees: Tensor  # [rows, columns], true where the column is the row or comes before it


class Midway(NamedTuple):
    """Where a pass takes up, leaving out the blocks below."""

    layer: int
    hidden: Tensor
    """That block's input: [batch, rows, hidden]."""


class Pass(NamedTuple):
    logits: Tensor  # [batch, rows, vocabulary]
    past: Past
    """Empty unless it was asked for."""
    captured: dict[Site, Tensor]  # each [batch, rows, hidden], after any write to the site
    fired: list[int]  # how often each write was applied


def forward(
    network: Network,
    ids: Sequence[Sequence[int]],
    *,
    past: Past = (),
    branching: Branching | None = None,
    writes: Sequence[Write] = (),
    captures: Sequence[Site] = (),
    midway: Midway | None = None,
    last_only: bool = False,
    keeps_past: bool = False,
) -> Pass:
    """Run rows of equal length after `past`. Nothing is padded, and no hook outlives the call."""
    model = network.model
    captured: dict[Site, Tensor] = {}
    fired = [0] * len(writes)

    def write(index: int, hidden: Tensor, scale: float) -> Tensor:
        fired[index] += 1
        return _apply(network, writes[index], hidden, scale)

    def capture(site: Site, hidden: Tensor, scale: float) -> Tensor:
        captured[site] = hidden.detach() * scale
        return hidden

    call = keywords(network, ids, past, branching, keeps_past)
    with ExitStack() as hooks, torch.autocast(model.device.type, enabled=False), _rounding(network):
        for index, each in enumerate(writes):
            hooks.enter_context(_attach(network, each.site, partial(write, index)))
        for site in captures:
            hooks.enter_context(_attach(network, site, partial(capture, site)))
        if midway is not None:
            hooks.enter_context(_taking_up(network, midway))
        output = model(**call, logits_to_keep=1 if last_only else 0)
    return Pass(output.logits, past_of(call["cache"]) if keeps_past else (), captured, fired)


def keywords(
    network: Network,
    ids: Sequence[Sequence[int]],
    past: Past,
    branching: Branching | None,
    keeps_past: bool = False,
) -> dict[str, Any]:
    input_ids = torch.tensor(ids, device=network.model.device)
    batch, rows = input_ids.shape
    call = {
        "input_ids": input_ids,
        "cache": cache_after(past, batch, keeps_past),
        "use_cache": True,
    }
    if network.portability is None:
        return call | (_tree_layout(network, branching) if branching else {})
    positions, sees = branching or (torch.arange(tokens_in(past) + rows), None)
    layout = Layout(network.portability.library, positions, sees)
    return call | {"position_ids": positions[None, -rows:], "replaycert_layout": layout}


def _rounding(network: Network) -> AbstractContextManager[None]:
    return network.portability.library.standard_rounding() if network.portability else nullcontext()


def _apply(network: Network, write: Write, hidden: Tensor, scale: float) -> Tensor:
    rows = torch.tensor(write.rows, device=hidden.device)
    old = hidden[:, rows]
    if write.values is None:
        return hidden.index_copy(1, rows, old)
    if write.relative:
        with network.arithmetic():
            norm = old.float().norm(dim=-1, keepdim=True)
        change = norm * write.values
    else:
        change = write.values / scale
    change = change.to(hidden.dtype)
    return hidden.index_copy(1, rows, change.expand_as(old) if write.replaces else old + change)


class _Given(nn.Module):
    """Stands in for a block whose work is known."""

    def __init__(self, hidden: Tensor) -> None:
        super().__init__()
        self.hidden = hidden

    def forward(self, *_: object, **__: object) -> Tensor:
        return self.hidden


@contextmanager
def _taking_up(network: Network, midway: Midway) -> Iterator[None]:
    blocks = network.model.get_submodule(network.family.blocks)._modules
    below = {name: blocks[name] for name in map(str, range(midway.layer))}
    try:
        blocks.update(dict.fromkeys(below, _Given(midway.hidden)))
        yield
    finally:
        blocks.update(below)


def _attach(
    network: Network, site: Site, edit: Callable[[Tensor, float], Tensor]
) -> RemovableHandle:
    family = network.family
    module = network.model.get_submodule(f"{family.blocks}.{site.layer}")
    scale = 1.0
    if site.kind in ("attention", "mlp"):
        module = module.get_submodule(getattr(family, site.kind))
        if family.update_scale:
            scale = getattr(network.model.config, family.update_scale)

    def edit_first(value: Any) -> Any:
        if isinstance(value, tuple):
            return edit(value[0], scale), *value[1:]
        return edit(value, scale)

    def before(_: nn.Module, inputs: tuple[Any, ...]) -> Any:
        return edit_first(inputs)

    def after(_: nn.Module, __: tuple[Any, ...], output: Any) -> Any:
        return edit_first(output)

    if site.kind == "input":
        return module.register_forward_pre_hook(before)
    return module.register_forward_hook(after)


def _tree_layout(network: Network, branching: Branching) -> dict[str, Any]:
    """Positions and masks for a tree. The model takes a 4D mask as it is, window and all."""
    model = network.model
    visible = branching.sees
    positions = branching.positions[-len(visible) :]
    distance = positions[:, None] - branching.positions

    def mask(window: int | None) -> Tensor:
        allowed = visible if window is None else visible & (distance < window)
        blocked = torch.full(allowed.shape, torch.finfo(model.dtype).min, dtype=model.dtype)
        return blocked.masked_fill(allowed, 0)[None, None].to(model.device)

    masks: Tensor | dict[str, Tensor]
    match network.family.window:
        case "none":
            masks = mask(None)
        case "every layer":
            masks = mask(model.config.sliding_window)
        case "by layer type":
            window = model.config.sliding_window
            masks = {"full_attention": mask(None), "sliding_attention": mask(window)}
    return {"attention_mask": masks, "position_ids": positions[None].to(model.device)}
