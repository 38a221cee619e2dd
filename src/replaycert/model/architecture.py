"""Where a model can be read and written. It is measured at load, and never listed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import combinations
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from replaycert.errors import BadInput
from replaycert.kernels.program import Site

if TYPE_CHECKING:  # importing it takes a second
    from transformers import PreTrainedModel


class ResidualUpdates(NamedTuple):
    """The two modules of a block whose outputs, times `scale`, it adds to the residual."""

    attention: str
    mlp: str
    scale: float


class Architecture(NamedTuple):
    family: str
    blocks: str
    """The path of the list of blocks."""
    updates: tuple[ResidualUpdates | None, ...]
    """For each block. None where its output is not its input and two updates."""

    @property
    def sites(self) -> list[Site]:
        return [
            Site(block, kind)
            for block, updates in enumerate(self.updates)
            for kind in ("input", "output", "attention", "mlp")
            if updates or kind in ("input", "output")
        ]

    def scale_at(self, site: Site) -> float:
        """What the numbers there are multiplied by on their way into the residual."""
        if site.kind in ("input", "output"):
            return 1.0
        updates = self.updates[site.block]
        if updates is None:
            raise BadInput(
                f"this needs the {site.kind} update of block {site.block}, and a block of the "
                f"family {self.family!r} is not a sum of two such updates"
            )
        return updates.scale


def attach(
    model: nn.Module, architecture: Architecture, site: Site, edit: Callable[[Tensor], Tensor]
) -> RemovableHandle:
    module = model.get_submodule(f"{architecture.blocks}.{site.block}")
    if site.kind in ("attention", "mlp"):
        module = module.get_submodule(getattr(architecture.updates[site.block], site.kind))

    def edit_first(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return edit(value[0]), *value[1:]
        return edit(value)

    def before(_: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if inputs:
            return edit_first(inputs), named
        return inputs, named | {"hidden_states": edit(named["hidden_states"])}

    if site.kind == "input":
        return module.register_forward_pre_hook(before, with_kwargs=True)
    return module.register_forward_hook(lambda _, __, output: edit_first(output))


def plain_logits(model: PreTrainedModel, ids: Sequence[int]) -> Tensor:
    """With no cache, mask or positions of ours: [rows, vocabulary]."""
    logits: Tensor = model(
        input_ids=torch.tensor([ids], device=model.device), use_cache=False
    ).logits
    return logits[0]


def measure_architecture(model: PreTrainedModel, ids: Sequence[int]) -> tuple[Architecture, Tensor]:
    """From a plain pass of an FP32 model, whose logits it also gives."""
    path, text = _find_blocks(model), model.config.get_text_config(decoder=True)
    with ExitStack() as hooks:
        seen = [_BlockTrace(block, hooks) for block in model.get_submodule(path).children()]
        logits = plain_logits(model, ids)
    if {block.shape for block in seen} != {(1, len(ids), text.hidden_size)}:
        raise BadInput("its blocks do not each take one residual stream, once")
    scale = getattr(text, "residual_multiplier", None) or 1.0
    updates = tuple(block.updates(scale) for block in seen)
    return Architecture(model.config.model_type, path, updates), logits


def _find_blocks(model: PreTrainedModel) -> str:
    """The path of the text model's list of blocks. An image tower may have a list as long."""
    depth = model.config.get_text_config(decoder=True).num_hidden_layers
    of_text = set(model.get_decoder().modules())
    lists: dict[str, tuple[bool, int]] = {
        path: (module in of_text, sum(each.numel() for each in module.parameters()))
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == depth
    }
    if not lists:
        raise BadInput(f"it has no list of {depth} blocks to write between")
    return max(lists, key=lambda path: lists[path])


class _BlockTrace:
    """What went into one block in the plain pass, and what came out of it and of its children."""

    def __init__(self, block: nn.Module, hooks: ExitStack) -> None:
        self._inputs: list[Tensor | None] = []
        self._outputs: dict[str, Tensor | None] = {}

        def before(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            self._inputs.append(_first(arguments or keywords.get("hidden_states")))

        hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
        for name, module in (("", block), *block.named_children()):

            def after(_: nn.Module, __: object, output: object, name: str = name) -> None:
                # A module that runs twice, as one dropout may, cannot be a site.
                self._outputs[name] = None if name in self._outputs else _first(output)

            hooks.enter_context(module.register_forward_hook(after))

    @property
    def shape(self) -> tuple[int, ...] | None:
        if len(self._inputs) != 1 or self._inputs[0] is None:
            return None
        return tuple(self._inputs[0].shape)

    def updates(self, scale: float) -> ResidualUpdates | None:
        [before], after = self._inputs, self._outputs.get("")
        if before is None or after is None:
            return None
        parts = [
            (name, output * scale)
            for name, output in self._outputs.items()
            if name and output is not None and output.shape == after.shape
        ]
        # A dropout repeats its input. Of equals, the last that is none is nearest the sum.
        parts = [(name, output) for name, output in parts if "dropout" not in name]
        for (first, one), (second, other) in reversed(list(combinations(parts, 2))):
            size = before.abs() + one.abs() + other.abs()
            if ((before + one + other - after).abs() <= 1e-5 * size).all():
                return ResidualUpdates(first, second, scale)
        return None


def _first(value: object) -> Tensor | None:
    """A copy, since a block may go on to work in place."""
    found = value[0] if isinstance(value, tuple | list) and value else value
    return found.clone() if isinstance(found, Tensor) else None
