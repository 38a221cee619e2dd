"""The forward primitive. Every call into a transformers model is made here, but for P3C's own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from replaycert.engine.anatomy import Attention
from replaycert.engine.branches import by_branches
from replaycert.engine.passes import Branching, Midway, Network, Pass, Site, Write
from replaycert.engine.past import AnyPast, cache_after, past_of, tokens_in
from replaycert.engine.portable import attention
from replaycert.engine.stock_cache import StockPast, stock_cache_after
from replaycert.engine.switches import PINS
from replaycert.errors import BadInput


def forward(
    network: Network,
    ids: Sequence[Sequence[int]],
    *,
    past: AnyPast = (),
    branching: Branching | None = None,
    writes: Sequence[Write] = (),
    captures: Sequence[Site] = (),
    midway: Midway | None = None,
    last_only: bool = False,
    logits_from: int = 0,
    keeps_past: bool = False,
) -> Pass:
    """Run rows of equal length after `past`. Nothing is padded, and no hook outlives the call.

    Rows before `logits_from` get no logits, and with `last_only`, only the last does.
    """
    if branching and network.anatomy.scoring == "branches":

        def branch(ids: list[list[int]], positions: Tensor, writes: Sequence[Write]) -> Pass:
            call = keywords(network, ids, past, None)
            if int(positions[-1]) != tokens_in(past) + len(positions) - 1:
                call["position_ids"] = positions[None].to(network.model.device)
            return _run(network, call, writes, captures, None)

        done = by_branches(branch, ids, branching, writes)
        return done._replace(logits=done.logits[:, logits_from:])
    call = keywords(network, ids, past, branching, keeps_past)
    if last_only:
        call["logits_to_keep"] = 1
    elif logits_from:
        call["logits_to_keep"] = len(ids[0]) - logits_from
    done = _run(network, call, writes, captures, midway)
    if not keeps_past:
        return done
    if network.anatomy.scoring == "branches":
        return done._replace(past=StockPast(call["cache"], tokens_in(past) + len(ids[0])))
    return done._replace(past=past_of(call["cache"]))


def plain_logits(network: Network, ids: Sequence[int]) -> Tensor:
    """With no cache, mask or positions of ours: [rows, vocabulary]."""
    input_ids = torch.tensor([ids], device=network.model.device)
    return _run(network, {"input_ids": input_ids, "use_cache": False}, (), (), None).logits[0]


def keywords(
    network: Network,
    ids: Sequence[Sequence[int]],
    past: AnyPast,
    branching: Branching | None,
    keeps_past: bool = False,
) -> dict[str, Any]:
    input_ids = torch.tensor(ids, device=network.model.device)
    batch, rows = input_ids.shape
    call: dict[str, Any] = {"input_ids": input_ids, "use_cache": True}
    if isinstance(past, StockPast):
        return call | {"cache": stock_cache_after(past, network.model.config)}
    if network.anatomy.scoring == "branches":
        return call | {"cache": stock_cache_after(None, network.model.config)}
    call["cache"] = cache_after(past, batch, keeps_past)
    if network.portability is None or network.anatomy.attention != "portable":
        return call | (_tree_layout(network, branching) if branching else {})
    positions, sees = branching or (torch.arange(tokens_in(past) + rows), None)
    layout = attention.Layout(network.portability.library, positions, sees)
    return call | {"position_ids": positions[None, -rows:], "replaycert_layout": layout}


def use_attention(model: PreTrainedModel, kind: Attention) -> None:
    attention.register()
    model.config._attn_implementation = attention.NAME if kind == "portable" else kind


def _run(
    network: Network,
    call: dict[str, Any],
    writes: Sequence[Write],
    captures: Sequence[Site],
    midway: Midway | None,
) -> Pass:
    captured: dict[Site, Tensor] = {}
    fired = [0] * len(writes)

    def write(index: int, hidden: Tensor, scale: float) -> Tensor:
        fired[index] += 1
        return _apply(network, writes[index], hidden, scale)

    def capture(site: Site, hidden: Tensor, scale: float) -> Tensor:
        captured[site] = hidden.detach() * scale
        return hidden

    with ExitStack() as hooks, steady(network):
        for index, each in enumerate(writes):
            hooks.enter_context(_attach(network, each.site, partial(write, index)))
        for site in captures:
            hooks.enter_context(_attach(network, site, partial(capture, site)))
        if midway is not None:
            hooks.enter_context(_taking_up(network, midway))
        return Pass(network.model(**call).logits, (), captured, fired)


@contextmanager
def steady(network: Network) -> Iterator[None]:
    """Keep the caller's settings of torch from changing the arithmetic."""
    device_type = network.model.device.type
    with ExitStack() as settings:
        settings.enter_context(torch.autocast(device_type, enabled=False))
        settings.enter_context(PINS[device_type].held())
        if network.portability:
            settings.enter_context(network.portability.library.standard_rounding())
        yield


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
    blocks = network.model.get_submodule(network.anatomy.blocks)._modules
    below = {name: blocks[name] for name in map(str, range(midway.layer))}
    try:
        blocks.update(dict.fromkeys(below, _Given(midway.hidden)))
        yield
    finally:
        blocks.update(below)


def _attach(
    network: Network, site: Site, edit: Callable[[Tensor, float], Tensor]
) -> RemovableHandle:
    module = network.model.get_submodule(f"{network.anatomy.blocks}.{site.layer}")
    scale = 1.0
    if site.kind in ("attention", "mlp"):
        updates = network.anatomy.updates[site.layer]
        if updates is None:
            raise BadInput(
                f"this needs the {site.kind} update of block {site.layer}, and a block of the "
                f"family {network.model.config.model_type!r} is not a sum of two such updates"
            )
        module, scale = module.get_submodule(getattr(updates, site.kind)), updates.scale

    def edit_first(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return edit(value[0], scale), *value[1:]
        return edit(value, scale)

    def before(_: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if inputs:
            return edit_first(inputs), named
        return inputs, named | {"hidden_states": edit(named["hidden_states"], scale)}

    def after(_: nn.Module, __: tuple[Any, ...], output: Any) -> Any:
        return edit_first(output)

    if site.kind == "input":
        return module.register_forward_pre_hook(before, with_kwargs=True)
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
    match network.anatomy.window:
        case "none":
            masks = mask(None)
        case "every layer":
            masks = mask(model.config.get_text_config(decoder=True).sliding_window)
        case "by layer type":
            window = model.config.get_text_config(decoder=True).sliding_window
            masks = {"full_attention": mask(None), "sliding_attention": mask(window)}
    return {"attention_mask": masks, "position_ids": positions[None].to(model.device)}
