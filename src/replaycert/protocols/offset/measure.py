"""The offset study: its checks before sealing, and its measurements."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from os import fspath
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from replaycert.abi.action import Array
from replaycert.certs.cell import Cell
from replaycert.defaults import model_name
from replaycert.engine.forward import Site, Write
from replaycert.engine.loading import ModelSource
from replaycert.engine.replay import token_lead
from replaycert.errors import BadInput
from replaycert.protocols.lifecycle.audited_model import AuditedModel
from replaycert.protocols.lifecycle.step_runner import AnyPath, OnProgress, checked, session
from replaycert.protocols.lifecycle.steps import Ask, StudyState
from replaycert.protocols.lifecycle.study_report import StudyReport
from replaycert.protocols.methods.attribution_report import present_offset
from replaycert.protocols.methods.controls import random_like
from replaycert.protocols.methods.prompt_batch import (
    PromptBatch,
    Trace,
    added,
    replaced,
    update_site,
)
from replaycert.protocols.offset.plan import Account, Compare, Hold, OffsetPlan, Offsets, Scatter
from replaycert.protocols.offset.plan_file import load_offset_settings
from replaycert.runtime.requests import make_subject
from replaycert.wire.v1 import Ids

BENCHES_KEPT = 64


def study_offset(
    plan: AnyPath,
    out: AnyPath | None = None,
    *,
    model: AnyPath | None = None,
    device: str = "cpu",
    store: AnyPath | None = None,
    key_file: AnyPath | None = None,
    on_progress: OnProgress | None = None,
) -> StudyReport:
    """Fit each prefix's mean offset, and test on other inputs what explains its effect."""
    settings, left_out = load_offset_settings(Path(plan))
    source = ModelSource(model_name(fspath(model or settings.model)), device=device)
    cells = list(map(settings.cells, ("", *settings.prefixes.values())))
    sealed = checked(
        OffsetPlan,
        model=source.name,
        cells=sum(map(len, cells)),
        depth=source.config.num_hidden_layers,
        prefixes=list(settings.prefixes),
        **{part: len(getattr(settings, part)) for part in ("fit", "cases", "fresh")},
        **{
            key: getattr(settings, key)
            for key in ("layer", "bos", "precision", "controls", "freeze", "rule", "seed")
        },
    )
    _check_tokens(source, sealed, cells)
    with session(sealed, cells, fspath(plan), out, store, key_file, left_out) as held:
        held.advance(source, OffsetApparatus, on_progress)
        return held.report(present_offset)


def _check_tokens(source: ModelSource, plan: OffsetPlan, cells: list[list[Cell]]) -> None:
    if plan.bos and source.tokens.tokenizer.bos_token_id is None:
        raise BadInput("`bos` is true, and this model's tokenizer has no BOS token")
    if not plan.fits(cells[0]):
        raise BadInput("two inputs give the same prompt")
    for number, alike in enumerate(zip(*cells, strict=True)):
        bare, *prefixed = (len(_prompt_ids(source, plan, cell)) for cell in alike)
        if len(set(prefixed)) > 1 or min(prefixed) <= bare:
            sizes = ", ".join(
                f"{n} {s - bare}" for n, s in zip(plan.prefixes, prefixed, strict=True)
            )
            raise BadInput(
                f"the prefixes must be of equal token length, above 0. They add: {sizes}"
            )
        if max(prefixed) > source.tokens.window:
            raise BadInput(f"the prompt for {alike[0].id!r} is longer than the model's window")
        if number >= plan.fit:
            _answer_token(source, alike[0])


def _prompt_ids(source: ModelSource, plan: OffsetPlan, cell: Cell) -> Ids:
    tokenizer = source.tokens.tokenizer
    ids = tokenizer.encode((cell.prompt or "").rstrip(" "), add_special_tokens=False, verbose=False)
    if not ids:
        raise BadInput(f"the prompt for {cell.id!r} is empty")
    return (*[tokenizer.bos_token_id] * plan.bos, *ids)


def _answer_token(source: ModelSource, cell: Cell) -> int:
    subject = make_subject(source, cell)
    if not source.tokens.text_after(subject.prompt_ids, subject.target_ids[:1]).strip():
        raise BadInput(
            f"only an answer's first token is judged, and that of {cell.target!r} is a bare space. "
            "End the template with a newline"
        )
    return subject.target_ids[0]


class OffsetApparatus:
    """Condition 0 is the bare prompt, the prefixes follow, and the last is the position shift."""

    def __init__(
        self, model: AuditedModel, plan: OffsetPlan, cells: Sequence[Cell], _: StudyState
    ) -> None:
        self._model, self._plan, self._cells = model, plan, cells
        self._site, self._last = Site(plan.layer), Site(plan.depth - 1, "output")
        self._sites = [self._site, self._last, *map(update_site, plan.updates)]
        self._conditions = range(1, len(plan.prefixes) + 2)
        self._bare = lru_cache(BENCHES_KEPT)(lambda number: self._unsteered(0, number))

    def __call__(self, ask: Ask) -> Array:
        offsets, biases = self._fitted
        if isinstance(ask, Offsets):
            return np.array([offsets.norm(dim=-1).tolist()])
        if not isinstance(ask, Compare | Scatter | Account | Hold):
            raise TypeError(ask)
        number = self._plan.fit + ask.case
        batch, bare = self._bare(number)
        steer = added(self._site, offsets[0])

        def logits(*variants: Sequence[Write]) -> list[Tensor]:
            lanes = [batch.variant(0)._replace(writes=writes) for writes in variants]
            return [trace.logits[0] for trace in batch.run(lanes)]

        def frozen(updates: Sequence[str]) -> list[Write]:
            return [steer, *(replaced(s, bare.captured[s]) for s in map(update_site, updates))]

        def direct(offset: Tensor) -> list[Write]:
            """The model's own final norm and head, on the bare final residual plus the offset."""
            return [replaced(self._last, bare.captured[self._last] + offset)]

        match ask:
            case Compare():
                steered = logits(*([added(self._site, offset)] for offset in offsets))
                natural = [self._unsteered(c, number)[1].logits[0] for c in self._conditions]
                columns = steered, natural, logits(*map(direct, offsets)), bare.logits + biases
                rows = [[bare.logits[0], *row] for row in zip(*columns, strict=True)]
            case Scatter():
                like, seed = offsets[0].cpu().numpy(), self._plan.seed
                randoms = (
                    offsets.new_tensor(random_like(like, seed, n)) for n in range(ask.controls)
                )
                rows = [logits(*([added(self._site, each)] for each in randoms))]
            case Hold():
                rows = [logits(*map(frozen, ask.frozen))]
            case Account():
                hooked, formula = logits(frozen(self._plan.updates), direct(offsets[0]))
                [trace] = batch.run([batch.variant(0)._replace(writes=[steer])], self._sites)
                parts = [trace.captured[site] for site in self._sites if site != self._last]
                gap = torch.stack(parts).sum(dim=0) - (final := trace.captured[self._last])
                return np.array(
                    [[float((hooked - formula).abs().max()), float(gap.norm() / final.norm())]]
                )
        token = _answer_token(self._model.source, self._cells[number])
        return np.array([[float(token_lead(each, token)) for each in row] for row in rows])

    @cached_property
    def _fitted(self) -> tuple[Tensor, Tensor]:
        """Each condition's mean difference from bare: in the residual, and in the logits."""

        def means(condition: int) -> tuple[Tensor, Tensor]:
            traces = (self._unsteered(condition, n)[1] for n in range(self._plan.fit))
            pairs = [(trace.captured[self._site][0], trace.logits[0].float()) for trace in traces]
            hidden, logits = (torch.stack(each).mean(dim=0) for each in zip(*pairs, strict=True))
            return hidden, logits

        found = map(means, (0, *self._conditions))
        hidden, logits = (torch.stack(each) for each in zip(*found, strict=True))
        return hidden[1:] - hidden[0], logits[1:] - logits[0]

    def _unsteered(self, condition: int, number: int) -> tuple[PromptBatch, Trace]:
        plan, source = self._plan, self._model.source

        def ids(row: int) -> Ids:
            return _prompt_ids(source, plan, self._cells[row * plan.inputs + number])

        if condition == self._conditions[-1]:
            batch = PromptBatch(
                self._model, plan.precision, [ids(0)], (plan.bos, len(ids(1)) - len(ids(0)))
            )
        else:
            batch = PromptBatch(self._model, plan.precision, [ids(condition)])
        [trace] = batch.run([batch.variant(0)], self._sites)
        return batch, trace
