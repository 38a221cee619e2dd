"""Admitting a model by measurement: our way to run it must give what a plain uncached pass does."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from replaycert.engine.anatomy import Anatomy, Attention, Updates, Window
from replaycert.engine.forward import forward, plain_logits, use_attention
from replaycert.engine.passes import Midway, Network, Site, Write
from replaycert.engine.tree import Tree
from replaycert.errors import BadInput

PROMPT = (11, 7, 23, 19, 5, 21, 13)
BRANCHES = ((17, 3, 0), (9, 0))
"""The last token of each is never run."""
SHORT_WINDOW = 4
WINDOW_SETTINGS = "sliding_window", "attention_chunk_size"
TOLERANCE = 2e-4
"""Of the largest logit."""


class NotFinite(BadInput):
    """The plain pass itself gave NaN or infinity."""


class _Plain(NamedTuple):
    logits: list[Tensor]
    """For each branch, [its rows, vocabulary]."""
    updates: tuple[Updates | None, ...]


def find_blocks(model: PreTrainedModel) -> str:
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


def measure_anatomy(network: Network) -> Anatomy:
    """The quickest way to run an FP32 network that agrees with the plain pass, or a refusal.

    Its anatomy so far names its blocks and its stock attention.
    """
    causes = []
    with torch.no_grad(), _short_windows(network.model):
        plain = _run_plain(network)
        for anatomy in _ways(network):
            trial = network._replace(anatomy=anatomy)
            use_attention(network.model, anatomy.attention)
            cause = _disagreement(trial, plain)
            if cause is None:
                skips = (
                    anatomy.scoring == "trees"
                    and _disagreement(trial, plain, takes_up=True) is None
                )
                return anatomy._replace(skips_blocks=skips, updates=plain.updates)
            causes.append(cause)
    raise BadInput(f"its cached passes do not agree with a plain one: {causes[-1]}")


def _ways(network: Network) -> Iterator[Anatomy]:
    stock, model = network.anatomy, network.model
    text = model.config.get_text_config(decoder=True)
    is_recurrent = any(DynamicCache(config=model.config).is_linear)  # and so ignores a mask
    # Attention of a model's own making may count columns, as local attention and ALiBi do.
    if model._can_set_attn_implementation() and not is_recurrent:
        if network.portability is not None:
            yield stock._replace(attention="portable")
        windows: list[Window] = ["none"]
        if getattr(text, "sliding_window", None):
            windows = ["by layer type", "every layer", "none"]
        yield from (stock._replace(window=window) for window in windows)
    yield stock._replace(scoring="branches")


def stock_attention(model: PreTrainedModel) -> Attention:
    text = model.config.get_text_config(decoder=True)
    has_soft_cap = getattr(text, "attn_logit_softcapping", None)  # which SDPA lacks
    is_eager = model.config._attn_implementation != "sdpa" or text.model_type == "gemma2"
    return "eager" if has_soft_cap or is_eager else "sdpa"


@contextmanager
def _short_windows(model: PreTrainedModel) -> Iterator[None]:
    """Masks read their window from the config at each call, so a few tokens can go past it."""
    text = model.config.get_text_config(decoder=True)
    with ExitStack() as undo:
        for name in WINDOW_SETTINGS:
            size = getattr(text, name, None)
            if isinstance(size, int) and size > SHORT_WINDOW:
                undo.callback(setattr, text, name, size)
                setattr(text, name, SHORT_WINDOW)
        yield


def _run_plain(network: Network) -> _Plain:
    sequences = [[*PROMPT, *branch[:-1]] for branch in BRANCHES]
    blocks = list(network.model.get_submodule(network.anatomy.blocks).children())
    with ExitStack() as hooks:
        seen = [_Block(block, hooks) for block in blocks]
        first = plain_logits(network, sequences[0])
    logits = [first, *(plain_logits(network, ids) for ids in sequences[1:])]
    if not all(each.isfinite().all() for each in logits):
        raise NotFinite("a plain pass gives NaN or infinity")
    text = network.model.config.get_text_config(decoder=True)
    shapes = {block.shape for block in seen}
    if shapes != {(1, len(sequences[0]), text.hidden_size)}:
        raise BadInput("its blocks do not each take one residual stream, once")
    scale = getattr(text, "residual_multiplier", None) or 1.0
    rows = [each[len(PROMPT) - 1 :] for each in logits]
    return _Plain(rows, tuple(block.updates(scale) for block in seen))


def _disagreement(network: Network, plain: _Plain, takes_up: bool = False) -> str | None:
    try:
        found = _run_ours(network, len(plain.updates) - 1, takes_up)
    except Exception as error:  # a model may raise anything at a cache or a mask that it cannot use
        return f"{type(error).__name__}: {error}"
    expected = torch.cat([*plain.logits, plain.logits[0]])[: len(found)]
    distance = float((found - expected).abs().max())
    if not distance <= TOLERANCE * float(expected.abs().max()):
        return f"a logit differs by {distance:.3g}"
    return None


def _run_ours(network: Network, last_block: int, takes_up: bool) -> Tensor:
    """The logits of each branch's rows. Where decoding is its own code, its first steps follow."""
    tree, site = Tree(PROMPT[-1], BRANCHES), Site(last_block)
    past = forward(network, [PROMPT[:-1]], last_only=True, keeps_past=True).past
    run = partial(
        forward,
        network,
        [tree.ids],
        past=past,
        branching=tree.after(len(PROMPT) - 1),
        writes=[Write(site, range(len(tree.ids)), None)],
    )
    done = run(captures=[site])
    if takes_up:
        done = run(midway=Midway(last_block, done.captured[site]))
    if done.fired != [1]:
        raise ValueError("a write does not fire once")
    found = [done.logits[0, tree.path(branch)] for branch in BRANCHES]
    if network.anatomy.scoring == "branches":
        for token in (PROMPT[-1], BRANCHES[0][0]):
            step = forward(network, [[token]], past=past, keeps_past=True)
            found.append(step.logits[0])
            past = step.past
    return torch.cat(found)


class _Block:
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

    def updates(self, scale: float) -> Updates | None:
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
                return Updates(first, second, scale)
        return None


def _first(value: object) -> Tensor | None:
    """A copy, since a block may go on to work in place."""
    found = value[0] if isinstance(value, tuple | list) and value else value
    return found.clone() if isinstance(found, Tensor) else None
