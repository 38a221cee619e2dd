"""The P3C study's measurements: the clean battery, the layer sweep and the buckets."""

from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from replaycert.abi.action import Array
from replaycert.certs.cell import Cell
from replaycert.certs.protocol import Precision
from replaycert.engine.forward import Site, Write
from replaycert.engine.tokens import Tokens
from replaycert.engine.tree import Tree
from replaycert.errors import BadInput
from replaycert.protocols.lifecycle.audited_model import AuditedModel, retargeted
from replaycert.protocols.lifecycle.steps import Ask, StudyState
from replaycert.protocols.methods.controls import random_like
from replaycert.protocols.methods.prompt_batch import PromptBatch, Trace, Variant, added, replaced
from replaycert.protocols.p3c.backends import through
from replaycert.protocols.p3c.family import (
    BUCKET,
    CANDIDATES,
    OPERATIONS,
    RANDOMS,
    SEED,
    SLICES,
    SPLIT_SIZE,
    STATES,
    Slice,
    mapped,
)
from replaycert.protocols.p3c.plan import P3CPlan
from replaycert.protocols.p3c.wire import Backend, Buckets, Clean, Split, Sweep
from replaycert.wire.v1 import Ids

RESCALINGS = 8
BENCHES_KEPT = 4


class P3CApparatus:
    def __init__(
        self, model: AuditedModel, plan: P3CPlan, cells: Sequence[Cell], _: StudyState
    ) -> None:
        self._model, self._plan, self._cells = model, plan, cells
        self._ending = ending_ids(model.pair.tokens, plan.ending)
        self._outputs = [Site(layer, "output") for layer in range(plan.depth)]
        self._batch = lru_cache(BENCHES_KEPT)(self._make_bench)
        self._boundaries = cache(self._capture_boundaries)
        self._through = cache(lambda backend, p: through(backend, model.pair.networks[p]))

    def __call__(self, ask: Ask) -> Array:
        match ask:
            case Clean():
                return self._clean(ask)
            case Sweep():
                return self._sweep(ask)
            case Buckets():
                return self._buckets(ask)
        raise TypeError(ask)

    def _clean(self, ask: Clean) -> Array:
        part, rows = ask.part, []
        batch = self._batch(ask.split, ask.precision, part)
        answers = [
            [
                self._ids(ask.split, part, s, part._replace(operation=op).answer(s))
                for op in OPERATIONS
            ]
            for s in STATES
        ]
        variants = [batch.variant(state, answers[state]) for state in STATES]
        for variant, own, trace in zip(variants, answers, batch.run(variants), strict=True):
            answer = own[list(OPERATIONS).index(part.operation)]
            rows.append([self._says(variant.tree, trace, answer), *_sums(variant.tree, trace, own)])
        return np.array(rows)

    def _sweep(self, ask: Sweep) -> Array:
        split: Split = "construction"
        serving, there = self._plan.serving, mapped(ask.state)
        source_a, source_b, under_a, under_b = CANDIDATES[ask.candidate].oriented(ask.direction)
        in_source = self._plan.answer_transfer == "source_symbols"
        carried = (source_a, source_b) if in_source else (under_a, under_b)
        texts = (
            under_a.answer(there),
            under_b.answer(there),
            *(p.answer(ask.state) for p in carried),
        )
        answers = [self._ids(split, under_a, there, text) for text in texts]
        a, b = (
            self._boundaries(split, serving, "hooks", p, 0)[ask.state] for p in (source_a, source_b)
        )
        batch = self._batch(split, serving, under_a)
        clean = batch.variant(there, answers)
        patches = map(added, self._outputs, (b - a).half().float())
        variants = [clean, *(clean._replace(writes=[patch]) for patch in patches)]
        sums = np.array([_sums(clean.tree, trace, answers) for trace in batch.run(variants)])
        margins = sums[:, 1::2] - sums[:, ::2]
        shifts: Array = margins[1:] - margins[0]
        return shifts

    def _buckets(self, ask: Buckets) -> Array:
        there, rows = mapped(ask.state), []
        *_, under_a, under_b = CANDIDATES[ask.candidate].oriented(ask.direction)
        answers = [
            self._ids(ask.split, under_a, there, p.answer(there)) for p in (under_a, under_b)
        ]
        contrasts = self._contrasts(ask)
        batch, back_end = (
            self._batch(ask.split, ask.precision, under_a),
            self._through(ask.backend, ask.precision),
        )
        variant, sites = batch.variant(there, answers), [self._outputs[n] for n in ask.layers]

        def margin(trace: Trace) -> float:
            under_a, under_b = _sums(variant.tree, trace, answers)
            return under_b - under_a

        # Each record is compared with the same row of a clean pass of the same shape.
        clean = list(batch.run([variant] * len(BUCKET), sites, back_end))
        unpatched = list(map(margin, clean))
        for site in sites:
            payloads = _payloads(ask, site, *(each[site.layer] for each in contrasts))
            writes = [added(site, payload.float()) for payload in payloads]
            writes += [Write(site, [0], None), replaced(site, clean[-1].captured[site][:1])]
            variants = [Variant(there, variant.tree, [write]) for write in writes]
            norms = [*(np.nan_to_num(registered(p), posinf=0) for p in payloads), 0, 0]
            for trace, before, norm in zip(
                batch.run(variants, (), back_end), unpatched, norms, strict=True
            ):
                rows.append(
                    [margin(trace), before, self._says(variant.tree, trace, answers[1]), norm]
                )
        return np.array(rows)

    def _contrasts(self, ask: Buckets) -> list[Tensor]:
        """The real one, the shuffled one, and that of A with itself: each [layer, hidden]."""
        candidate = CANDIDATES[ask.candidate]
        source = candidate.oriented(ask.direction)[0]
        shuffled = self._plan.shuffle[f"{candidate.a}->{candidate.b}"].split("->")

        def hidden(operation: str, take: int = 0) -> Tensor:
            part = source._replace(operation=operation)
            return self._boundaries(ask.split, ask.precision, ask.backend, part, take)[ask.state]

        changes = [hidden(b) - hidden(a) for a, b in ((candidate.a, candidate.b), shuffled)]
        return [*changes, hidden(candidate.a, take=1) - hidden(candidate.a)]

    def _capture_boundaries(
        self, split: Split, precision: Precision, backend: Backend, part: Slice, take: int
    ) -> Tensor:
        """Each block's output at the prompt's last token: [state, layer, hidden].

        `take` tells captures apart in the cache, so that the identity patch compares two passes.
        """
        batch = self._batch(split, precision, part)
        variants = list(map(batch.variant, STATES))
        traces = batch.run(variants, self._outputs, self._through(backend, precision))
        return torch.stack([torch.cat([t.captured[s] for s in self._outputs]) for t in traces])

    def _make_bench(self, split: Split, precision: Precision, part: Slice) -> PromptBatch:
        prompts = [
            self._model.subject(self._cell(split, part, state)).prompt_ids for state in STATES
        ]
        return PromptBatch(self._model, precision, prompts)

    def _cell(self, split: Split, part: Slice, state: int) -> Cell:
        first = self._plan.splits.index(split) * SPLIT_SIZE + SLICES.index(part) * len(STATES)
        return self._cells[first + state]

    def _ids(self, split: Split, part: Slice, state: int, answer: str) -> Ids:
        cell = retargeted(self._cell(split, part, state), answer)
        return self._model.subject(cell).target_ids + self._ending

    def _says(self, tree: Tree, trace: Trace, answer: Ids) -> bool:
        """Whether greedy decoding gives the answer's tokens, and then its ending or a newline."""
        greedy = tuple(trace.logits[tree.path(answer)].argmax(dim=-1).tolist())
        size = len(answer) - len(self._ending)
        after = self._model.pair.tokens.text_after(answer[:size], greedy[size : size + 1])
        return greedy == answer or (greedy[:size] == answer[:size] and after.startswith("\n"))


def ending_ids(tokens: Tokens, ending: str | None) -> Ids:
    ids = tokens.tokenizer.encode(
        ending or tokens.tokenizer.eos_token or "", add_special_tokens=False
    )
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


def _payloads(
    ask: Buckets, site: Site, real: Tensor, shuffled: Tensor, identity: Tensor
) -> list[Tensor]:
    """What is added in each of a bucket's records but the two that replace."""
    preimage = SEED, ask.split, ask.candidate, ask.direction, ask.state, *site
    ones = np.ones(len(real))
    randoms = [real.new_tensor(random_like(ones, *preimage, n)) for n in range(RANDOMS)]
    controls = [rescaled(direction, registered(real)) for direction in (shuffled, *randoms)]
    return [real.half(), *controls, torch.zeros_like(real), identity.half()]


def _sums(tree: Tree, trace: Trace, answers: Sequence[Ids]) -> list[float]:
    means = tree.scores(trace.logits).tolist()
    return [mean * len(ids) for mean, ids in zip(means, answers, strict=True)]
