"""The offset study's measurements."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import astuple

from replaycert.abi.action import Array
from replaycert.engine.leads import token_lead
from replaycert.engine.rows import Floats, Site, Write
from replaycert.protocols.frame.measurer import Measurer
from replaycert.protocols.frame.request_wire import MeasurementRequest
from replaycert.protocols.methods.attribution_wire import Updates
from replaycert.protocols.methods.controls import random_like
from replaycert.protocols.methods.prompt_batch import (
    PromptBatch,
    Trace,
    added,
    replaced,
    update_site,
)
from replaycert.protocols.offset import wire
from replaycert.protocols.offset.plan import OffsetPlan
from replaycert.protocols.offset.tokens import answer_token, prompt_ids
from replaycert.wire.v1 import Ids

BATCHES_KEPT = 64
BARE = 0
"""An input's forms are numbered: bare, then after each prefix, and last moved along in position."""


class _Unsteered(NamedTuple):
    batch: PromptBatch
    trace: Trace


class _Mean(NamedTuple):
    """Over the fitting inputs, at the last token."""

    residual: Floats  # [hidden]
    logits: Floats  # [vocabulary]


class _FittedOffsets(NamedTuple):
    """Each other form's mean difference from the bare one. The first is being tested."""

    offsets: Floats  # [forms, hidden]
    biases: Floats  # [forms, vocabulary]


class OffsetMeasure(Measurer[OffsetPlan]):
    def prepare(self) -> None:
        plan = self._plan
        self._site = Site(plan.layer)
        self._final = Site(plan.depth - 1, "output")
        self._update_sites = [update_site(name) for name in plan.updates]
        self._captures = [self._site, self._final, *self._update_sites]
        self._moved_form = len(plan.prefixes) + 1
        self._other_forms = range(BARE + 1, self._moved_form + 1)
        self._bare = lru_cache(BATCHES_KEPT)(self._run_bare)

    def __call__(self, request: MeasurementRequest) -> Array:
        fit = self._fit
        match request:
            case wire.Offsets():
                return np.array([torch.from_numpy(fit.offsets).norm(dim=-1).tolist()])
            case wire.Compare():
                return np.array([astuple(row) for row in self._compare(request.case, fit)])
            case wire.Scatter():
                return np.array([self._scatter(request.case, fit.offsets[0], request.controls)])
            case wire.Account():
                return np.array([astuple(self._account(request.case, fit.offsets[0]))])
            case wire.Hold():
                return np.array([self._hold(request.case, fit.offsets[0], request.frozen)])
        raise TypeError(request)

    def _compare(self, case: int, fit: _FittedOffsets) -> list[wire.ByCondition[float]]:
        bare, number = self._bare(case).trace, self._plan.fit + case
        steered = self._logits(case, [[added(self._site, offset)] for offset in fit.offsets])
        natural = [self._unsteered(form, number).trace.logits[0] for form in self._other_forms]
        direct = self._logits(case, [self._direct(bare, offset) for offset in fit.offsets])
        token = self._answer_token(case)
        return [
            wire.ByCondition(
                bare=_lead(bare.logits[0], token),
                steered=_lead(steered[row], token),
                natural=_lead(natural[row], token),
                direct=_lead(direct[row], token),
                output_bias=_lead(bare.logits[0] + bias, token),
            )
            for row, bias in enumerate(fit.biases)
        ]

    def _scatter(self, case: int, offset: Floats, controls: int) -> list[float]:
        randoms = [random_like(offset, self._plan.seed, number) for number in range(controls)]
        return self._leads(case, [[added(self._site, each)] for each in randoms])

    def _hold(self, case: int, offset: Floats, sets: Sequence[Updates]) -> list[float]:
        bare = self._bare(case).trace
        return self._leads(case, [self._frozen(bare, offset, updates) for updates in sets])

    def _account(self, case: int, offset: Floats) -> wire.AccountingErrors:
        batch, bare = self._bare(case)
        frozen, direct = self._logits(
            case, [self._frozen(bare, offset, self._plan.updates), self._direct(bare, offset)]
        )
        steered = batch.variant(0)._replace(writes=[added(self._site, offset)])
        [trace] = batch.run([steered], self._captures)
        parts = [trace.captured[site] for site in (self._site, *self._update_sites)]
        final = torch.from_numpy(trace.captured[self._final])
        gap = _stacked(parts).sum(dim=0) - final
        return wire.AccountingErrors(
            direct_path=float(np.abs(frozen - direct).max()),
            residual=float(gap.norm() / final.norm()),
        )

    def _frozen(self, bare: Trace, offset: Floats, updates: Updates) -> list[Write]:
        """Add the offset, and hold the updates at their bare values."""
        sites = [update_site(name) for name in updates]
        held = [replaced(site, bare.captured[site]) for site in sites]
        return [added(self._site, offset), *held]

    def _direct(self, bare: Trace, offset: Floats) -> list[Write]:
        """The model's own final norm and head, on the bare final residual plus the offset."""
        return [replaced(self._final, bare.captured[self._final] + offset)]

    def _leads(self, case: int, write_sets: Sequence[Sequence[Write]]) -> list[float]:
        token = self._answer_token(case)
        return [_lead(logits, token) for logits in self._logits(case, write_sets)]

    def _logits(self, case: int, write_sets: Sequence[Sequence[Write]]) -> list[Floats]:
        """At the bare prompt's last token, under each set of writes."""
        batch = self._bare(case).batch
        variants = [batch.variant(0)._replace(writes=writes) for writes in write_sets]
        return [trace.logits[0] for trace in batch.run(variants)]

    def _answer_token(self, case: int) -> int:
        return answer_token(self._model.source, self._plan, self._cells[self._plan.fit + case])

    @cached_property
    def _fit(self) -> _FittedOffsets:
        bare = self._mean(BARE)
        others = [self._mean(form) for form in self._other_forms]
        return _FittedOffsets(
            offsets=np.stack([mean.residual - bare.residual for mean in others]),
            biases=np.stack([mean.logits - bare.logits for mean in others]),
        )

    def _mean(self, form: int) -> _Mean:
        residuals, logits = [], []
        for number in range(self._plan.fit):
            trace = self._unsteered(form, number).trace
            residuals.append(trace.captured[self._site][0])
            logits.append(trace.logits[0])
        return _Mean(_stacked(residuals).mean(dim=0).numpy(), _stacked(logits).mean(dim=0).numpy())

    def _run_bare(self, case: int) -> _Unsteered:
        return self._unsteered(BARE, self._plan.fit + case)

    def _unsteered(self, form: int, number: int) -> _Unsteered:
        """`number` counts all the inputs, from the first that is fitted."""
        plan = self._plan
        if form == self._moved_form:
            ids = self._ids(BARE, number)
            prefix_length = len(self._ids(BARE + 1, number)) - len(ids)
            first_moved = 1 if plan.bos else 0
            batch = PromptBatch(self._model, plan.precision, [ids], (first_moved, prefix_length))
        else:
            batch = PromptBatch(self._model, plan.precision, [self._ids(form, number)])
        [trace] = batch.run([batch.variant(0)], self._captures)
        return _Unsteered(batch, trace)

    def _ids(self, form: int, number: int) -> Ids:
        cell = self._cells[form * self._plan.inputs + number]
        return prompt_ids(self._model.source, self._plan, cell)


def _stacked(rows: Sequence[Floats]) -> torch.Tensor:
    """Stored tables hold sums in torch's order, and are to replay to the bit."""
    return torch.from_numpy(np.stack(rows))


def _lead(logits: Floats, token: int) -> float:
    """`logits` is [vocabulary]."""
    return token_lead(logits, token).size


MEASURER = OffsetMeasure
