"""Admitting a model by measurement: our way to run it must give what a plain uncached pass does."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, NamedTuple, overload

import numpy as np
import torch
from msgspec.structs import replace

from replaycert.certs.protocol import Precision
from replaycert.engine.backend import Backend
from replaycert.engine.rows import Context, Floats, Gradient, Result, ResumePoint, Rows, Site, Write
from replaycert.engine.switches import steady
from replaycert.engine.tree import Tree
from replaycert.errors import BadInput
from replaycert.kernels.gpu.device import DeviceFault
from replaycert.kernels.program import Program
from replaycert.model.architecture import Architecture, measure_architecture, plain_logits
from replaycert.model.proxy_tensors import Untraceable

if TYPE_CHECKING:  # importing it takes a second
    from transformers import PreTrainedModel

PROMPT = (11, 7, 23, 19, 5, 21, 13)
BRANCHES = ((17, 3, 0), (9, 0))
"""The last token of each is never run."""
SHORT_WINDOW = 4
WINDOW_SETTINGS = "sliding_window", "attention_chunk_size"
TOLERANCE = 2e-4
"""Of the largest logit."""


class StockOutput(NamedTuple):
    """What the stock code gives in FP32, with its windows cut short."""

    architecture: Architecture
    logits: list[Floats]
    """For each branch, [its rows, vocabulary]."""


def run_plain(model: PreTrainedModel) -> StockOutput:
    first, *others = ([*PROMPT, *branch[:-1]] for branch in BRANCHES)
    with torch.no_grad(), steady(model.device), short_windows(model):
        architecture, logits = measure_architecture(model, first)
        found = [logits, *(plain_logits(model, ids) for ids in others)]
    if not all(each.isfinite().all() for each in found):
        raise BadInput("a plain pass gives NaN or infinity")
    return StockOutput(
        architecture, [each[len(PROMPT) - 1 :].float().cpu().numpy() for each in found]
    )


def require_positions(model: PreTrainedModel, window: int) -> None:
    """Past the end of a table of positions, stock code fails and a program would not."""
    first, last = torch.tensor([PROMPT[:1]]), torch.tensor([[window - 1]])
    try:
        model(input_ids=first, position_ids=last, use_cache=False)
    except (IndexError, RuntimeError, TypeError) as error:
        raise Untraceable(f"it cannot be given the last of its {window:,} positions") from error


@contextmanager
def short_windows(model: PreTrainedModel) -> Iterator[None]:
    """Masks read their window from the config at each call, so a few tokens can go past it."""
    text = model.config.get_text_config(decoder=True)
    with ExitStack() as undo:
        for name in WINDOW_SETTINGS:
            size = getattr(text, name, None)
            if isinstance(size, int) and size > SHORT_WINDOW:
                undo.callback(setattr, text, name, size)
                setattr(text, name, SHORT_WINDOW)
        yield


def with_short_windows(programs: Mapping[Precision, Program]) -> dict[Precision, Program]:
    def shortened(program: Program) -> Program:
        short = [replace(a, window=min(a.window, SHORT_WINDOW)) for a in program.attentions]
        return replace(program, attentions=short)

    return {precision: shortened(program) for precision, program in programs.items()}


def disagreement(backend: Backend, plain: StockOutput) -> str | None:
    try:
        found = _run_ours(backend, len(plain.architecture.updates) - 1)
    except (MemoryError, DeviceFault):  # neither is the model's doing
        raise
    except Exception as error:  # a model may raise anything at a cache that it cannot use
        return f"{type(error).__name__}: {error}"
    expected = np.concatenate([*plain.logits, *plain.logits, plain.logits[0][:2]])
    distance = float(np.abs(found - expected).max())
    if not distance <= TOLERANCE * float(np.abs(expected).max()):
        return f"a logit differs by {distance:.3g}"
    return None


@overload
def run_alone(backend: Backend, asked: Rows) -> Result: ...
@overload
def run_alone(backend: Backend, asked: Gradient) -> list[Floats]: ...
def run_alone(backend: Backend, asked: Rows | Gradient) -> object:
    """For a back end that no scheduler owns yet."""
    work = backend.begin(asked)
    backend.run([(work, work.left)], torch.get_num_threads())
    return work.result()


def _run_ours(backend: Backend, last_block: int) -> Floats:
    """Each branch's rows, those again from the last block if it can resume, and then decoding."""
    tree, site = Tree(PROMPT[-1], BRANCHES), Site(last_block)
    context = run_alone(backend, Rows(Context("fp32"), PROMPT[:-1], keeps=True)).kept
    writes = [Write(site, range(len(tree.ids)), None)]
    whole = run_alone(
        backend, Rows(context, tree.ids, tree.parents, writes=writes, captures=[site])
    )
    if whole.fired != [1]:
        raise ValueError("a write does not fire once")
    resumed = whole
    if backend.resumes:
        midway = ResumePoint(last_block, whole.captured[site])
        resumed = run_alone(backend, Rows(context, tree.ids, tree.parents, midway=midway))
    found = [each.logits[tree.path(branch)] for each in (whole, resumed) for branch in BRANCHES]
    for token in (PROMPT[-1], BRANCHES[0][0]):
        step = run_alone(backend, Rows(context, [token], keeps=True))
        found.append(step.logits)
        context = step.kept
    return np.concatenate(found)
