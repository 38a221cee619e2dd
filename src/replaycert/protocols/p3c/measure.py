"""The P3C study's measurements: the clean battery, the layer sweep and the buckets."""

from functools import cache, lru_cache
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from replaycert.abi.action import Array
from replaycert.certs.cell import Cell
from replaycert.certs.protocol import Precision
from replaycert.engine.rows import Site, Write
from replaycert.engine.tree import Tree
from replaycert.errors import BadInput
from replaycert.model.tokens import Tokens
from replaycert.protocols.frame.measurer import Measurer
from replaycert.protocols.frame.request_wire import MeasurementRequest
from replaycert.protocols.methods.controls import random_like
from replaycert.protocols.methods.prompt_batch import PromptBatch, Trace, added, replaced
from replaycert.protocols.p3c.backends import LIBRARIES, Library
from replaycert.protocols.p3c.plan import P3CPlan
from replaycert.protocols.p3c.wire import (
    BUCKET,
    HYPOTHESES,
    OPERATIONS,
    RANDOMS,
    RESCALINGS,
    SEED,
    SYMBOL_INDICES,
    BucketRecord,
    Buckets,
    BucketsTable,
    Clean,
    CleanTable,
    PatchingLibrary,
    Slice,
    Split,
    Sweep,
    SweepTable,
    recipient_index,
)
from replaycert.wire.v1 import Ids

BATCHES_KEPT = {"portable": 3, "stock": 1}
"""Of slices, each up to 200 MB on a 3B model. Stock code's caches share nothing, and are larger."""


class _Contrasts(NamedTuple):
    """Differences between the source's residuals under two operations. Each is [layer, hidden]."""

    real: Tensor
    shuffled: Tensor
    identity: Tensor
    """Between two passes under A."""


class _AnswerPair(NamedTuple):
    under_a: Ids
    under_b: Ids

    def margin(self, tree: Tree, trace: Trace) -> float:
        scores = _log_probabilities(tree, trace)
        return scores[self.under_b] - scores[self.under_a]


class P3CMeasure(Measurer[P3CPlan]):
    def prepare(self) -> None:
        model, plan = self._model, self._plan
        self._ending = ending_ids(model.engine.tokens, plan.ending)
        self._outputs = [Site(layer, "output") for layer in range(plan.depth)]
        self._batch = lru_cache(BATCHES_KEPT[self._model.engine.kernels])(self._make_batch)
        self._residuals = cache(self._capture_residuals)
        self._library = cache(self._make_library)

    def __call__(self, request: MeasurementRequest) -> Array:
        match request:
            case Clean():
                return self._clean(request).stored()
            case Sweep():
                return self._sweep(request).stored()
            case Buckets():
                return self._buckets(request).stored()
        raise TypeError(request)

    def again(self, request: MeasurementRequest, logged: object) -> Array:
        """An auditor who lacks a backend gets its numbers from our own hooks.

        So does any auditor of format 2 on portable kernels, where every backend gave those bits.
        """
        has_modules = not self._model.engine.is_portable
        if isinstance(request, Buckets) and not (has_modules and find_spec(request.backend)):
            request = replace(request, backend="hooks")
        return self(request)

    def _clean(self, request: Clean) -> CleanTable:
        batch = self._batch(request.split, request.precision, request.part)
        answers = [self._answers_by_operation(request, index) for index in SYMBOL_INDICES]
        listed = [[own[operation] for operation in OPERATIONS] for own in answers]
        variants = [batch.variant(index, listed[index]) for index in SYMBOL_INDICES]
        exact = np.zeros(len(SYMBOL_INDICES), dtype=bool)
        scores = {operation: np.zeros(len(SYMBOL_INDICES)) for operation in OPERATIONS}
        for index, trace in enumerate(batch.run(variants)):
            tree = variants[index].tree
            exact[index] = self._says(tree, trace, answers[index][request.part.operation])
            found = _log_probabilities(tree, trace)
            for operation, answer in answers[index].items():
                scores[operation][index] = found[answer]
        return CleanTable(exact, scores)

    def _answers_by_operation(self, request: Clean, index: int) -> dict[str, Ids]:
        cell = self._cell(request.split, request.part, index)
        return {
            operation: self._ids(cell, request.part._replace(operation=operation).answer(index))
            for operation in OPERATIONS
        }

    def _sweep(self, request: Sweep) -> SweepTable:
        split: Split = "construction"
        serving = self._plan.serving
        slices = HYPOTHESES[request.candidate].directed(request.direction)
        there = recipient_index(request.state)
        cell = self._cell(split, slices.recipient_a, there)
        own = self._pair(cell, slices.recipient_a, slices.recipient_b, there)
        if self._plan.answer_transfer == "source_symbols":
            carried = self._pair(cell, slices.source_a, slices.source_b, request.state)
        else:
            carried = self._pair(cell, slices.recipient_a, slices.recipient_b, request.state)
        answers = [*own, *carried]

        under_a = self._residuals(split, serving, "hooks", slices.source_a, 0)[request.state]
        under_b = self._residuals(split, serving, "hooks", slices.source_b, 0)[request.state]
        contrast = (under_b - under_a).half().float().numpy()
        batch = self._batch(split, serving, slices.recipient_a)
        clean = batch.variant(there, answers)
        patched = [
            clean._replace(writes=[added(site, contrast[site.block])]) for site in self._outputs
        ]
        own_margins = []
        carried_margins = []
        for trace in batch.run([clean, *patched]):
            own_margins.append(own.margin(clean.tree, trace))
            carried_margins.append(carried.margin(clean.tree, trace))
        return SweepTable(
            margin_shift=np.array(own_margins[1:]) - own_margins[0],
            answer_transfer=np.array(carried_margins[1:]) - carried_margins[0],
        )

    def _buckets(self, request: Buckets) -> BucketsTable:
        slices = HYPOTHESES[request.candidate].directed(request.direction)
        there = recipient_index(request.state)
        cell = self._cell(request.split, slices.recipient_a, there)
        answers = self._pair(cell, slices.recipient_a, slices.recipient_b, there)
        contrasts = self._contrasts(request)
        batch = self._batch(request.split, request.precision, slices.recipient_a)
        library = self._library(request.backend, request.precision)
        # Stock code runs a branch at a time, and rounds their first row alike at one length only.
        longest = max(map(len, answers))
        padded = [answer + (0,) * (longest - len(answer)) for answer in answers]
        variant = batch.variant(there, [*answers, *padded])
        sites = [self._outputs[layer] for layer in request.layers]

        # A library runs the records as a batch, so each needs the same row of a clean one.
        clean = list(batch.run([variant] * (len(BUCKET) if library else 1), sites, library))
        clean_margins = [answers.margin(variant.tree, trace) for trace in clean]
        margins = []
        says_b = []
        norms = []
        for site in sites:
            payloads = _payloads(request, site, contrasts)
            writes = {
                record: added(site, each.float().numpy()) for record, each in payloads.items()
            }
            writes[BucketRecord("inline_self_replacement")] = Write(site, [0], None)
            cached = clean[-1].captured[site][:1]
            writes[BucketRecord("cached_self_replacement")] = replaced(site, cached)
            variants = [variant._replace(writes=[writes[record]]) for record in BUCKET]
            for record, trace in zip(BUCKET, batch.run(variants, (), library), strict=True):
                margins.append(answers.margin(variant.tree, trace))
                says_b.append(self._says(variant.tree, trace, answers.under_b))
                norms.append(registered(payloads[record]) if record in payloads else 0.0)
        return BucketsTable(
            patched=np.array(margins),
            clean=np.resize(clean_margins, len(margins)),
            top1=np.array(says_b, dtype=np.float64),
            norm=np.nan_to_num(np.array(norms), posinf=0),  # an overflow drops only its symbol
        )

    def _contrasts(self, request: Buckets) -> _Contrasts:
        hypothesis = HYPOTHESES[request.candidate]
        source = hypothesis.directed(request.direction).source_a
        wrong_a, wrong_b = self._plan.shuffle[f"{hypothesis.a}->{hypothesis.b}"].split("->")

        def under(operation: str, take: int = 0) -> Tensor:
            part = source._replace(operation=operation)
            where = request.split, request.precision, request.backend
            return self._residuals(*where, part, take)[request.state]

        return _Contrasts(
            real=under(hypothesis.b) - under(hypothesis.a),
            identity=under(hypothesis.a, take=1) - under(hypothesis.a),  # while A's slice is held
            shuffled=under(wrong_b) - under(wrong_a),
        )

    def _capture_residuals(
        self, split: Split, precision: Precision, backend: PatchingLibrary, part: Slice, take: int
    ) -> Tensor:
        """Each block's output at the prompt's last token: [symbol, layer, hidden].

        `take` tells captures apart in the cache, so that the identity patch compares two passes.
        """
        batch = self._batch(split, precision, part)
        variants = [batch.variant(index) for index in SYMBOL_INDICES]
        traces = batch.run(variants, self._outputs, self._library(backend, precision))
        by_symbol = [[each.captured[site][0] for site in self._outputs] for each in traces]
        return torch.from_numpy(np.array(by_symbol))

    def _make_batch(self, split: Split, precision: Precision, part: Slice) -> PromptBatch:
        cells = [self._cell(split, part, index) for index in SYMBOL_INDICES]
        prompts = [self._model.subject(cell).prompt_ids for cell in cells]
        return PromptBatch(self._model, precision, prompts)

    def _make_library(self, backend: PatchingLibrary, precision: Precision) -> Library | None:
        return None if backend == "hooks" else LIBRARIES[backend](self._model.engine, precision)

    def _cell(self, split: Split, part: Slice, index: int) -> Cell:
        return self._cells[self._plan.cell_number(split, part, index)]

    def _pair(self, cell: Cell, under_a: Slice, under_b: Slice, index: int) -> _AnswerPair:
        """Two slices' answers for one symbol, as they would follow the cell's prompt."""
        return _AnswerPair(
            self._ids(cell, under_a.answer(index)), self._ids(cell, under_b.answer(index))
        )

    def _ids(self, cell: Cell, answer: str) -> Ids:
        return self._model.subject(retargeted(cell, answer)).target_ids + self._ending

    def _says(self, tree: Tree, trace: Trace, answer: Ids) -> bool:
        """Whether greedy decoding gives the answer's tokens, and then its ending or a newline."""
        greedy = tuple(trace.logits[tree.path(answer)].argmax(axis=-1).tolist())
        if greedy == answer:
            return True
        size = len(answer) - len(self._ending)
        if greedy[:size] != answer[:size]:
            return False
        tokens, version = self._model.engine.tokens, self._model.version
        after = tokens.text_after(answer[:size], greedy[size : size + 1], version)
        return after.startswith("\n")


def retargeted(cell: Cell, target: str) -> Cell:
    return replace(cell, target=target, candidates=())


def ending_ids(tokens: Tokens, ending: str | None) -> Ids:
    text = ending or tokens.tokenizer.eos_token or ""
    ids = tokens.tokenizer.encode(text, add_special_tokens=False)
    if not ids:
        raise BadInput("the tokenizer has no end token: give the plan an `ending`")
    return tuple(ids)


def registered(payload: Tensor) -> float:
    """The paper's norm: of FP16 values, summed in FP32, and rounded to FP16."""
    return float(payload.half().float().norm().half())


def rescaled(direction: Tensor, norm: float) -> Tensor:
    """In FP16, with that registered norm if it can be had. If not, the bucket is rejected."""
    scale: Tensor = norm / direction.norm()
    for _ in range(RESCALINGS):
        payload = (direction * scale).nan_to_num(0, 0, 0).half().nan_to_num(0, 0, 0)
        if registered(payload) == norm:
            break
        scale = scale * norm / payload.float().norm()
    return payload


def _payloads(request: Buckets, site: Site, contrasts: _Contrasts) -> dict[BucketRecord, Tensor]:
    """What is added in each of a bucket's records but the two that replace: [hidden]."""
    real = contrasts.real[site.block]
    norm = registered(real)
    payloads = {
        BucketRecord("real"): real.half(),
        BucketRecord("shuffled_operation"): rescaled(contrasts.shuffled[site.block], norm),
        BucketRecord("zero_delta"): torch.zeros_like(real),
        BucketRecord("identity_patch"): contrasts.identity[site.block].half(),
    }
    patch = request.split, request.candidate, request.direction, request.state
    preimage = SEED, *patch, site.block, "output"
    for replicate in range(RANDOMS):
        direction = real.new_tensor(random_like(np.ones(len(real)), *preimage, replicate))
        payloads[BucketRecord("matched_random", replicate)] = rescaled(direction, norm)
    return payloads


def _log_probabilities(tree: Tree, trace: Trace) -> dict[Ids, float]:
    """Of each whole answer. A tree scores by the mean over tokens, and the paper by the sum."""
    means = trace.scores(tree).tolist()
    return {answer: mean * len(answer) for answer, mean in zip(tree.candidates, means, strict=True)}


MEASURER = P3CMeasure
