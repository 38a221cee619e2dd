"""Training a static vector by gradient. A mistake here can never admit one."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import islice

import numpy as np
import scipy.special

from replaycert.abi.action import Array
from replaycert.abi.vector import Vector
from replaycert.certs.protocol import Protocol
from replaycert.certs.terms import Subject
from replaycert.engine.leads import lead_of, only
from replaycert.engine.rows import Floats, Gradient, Site
from replaycert.engine.tree import Tree
from replaycert.model.masks.token_bytes import Mask
from replaycert.protocols.check.order import balanced_forever, shuffled_forever
from replaycert.protocols.check.whole_pass import Text, whole_rows
from replaycert.protocols.frame.audited_model import AuditedModel
from replaycert.protocols.methods.prompt_batch import PromptBatch
from replaycert.runtime.sizing import RunSize, in_batches
from replaycert.tiers import logit_gradients
from replaycert.tiers.slacks import Slacks

CELLS_TOGETHER = 8
PENALISED_TOGETHER = 2
SLACK_WANTED = 1.0
FIRST_STEP, LAST_STEP = 0.006, 0.002
"""At each block, as a share of the residual's norm."""
DECAYS = 0.8, 0.99
SHARE_OF_LIMITS = 0.6
"""Training aims this far inside the limits of size and KL, since other prompts will judge them."""
FIRST_PENALTY, LEAST_PENALTY, MOST_PENALTY = 3.0, 0.5, 100.0
PENALTY_PACE = 0.3
LEAST_BOOST, MOST_BOOST = 0.25, 8.0

Loss = Callable[[int, Tree, Floats], tuple[float, Floats]]
"""From a subject's number, its tree and the tree's logits, a loss and its slope at those logits."""


class VectorTrainer:
    def __init__(
        self,
        model: AuditedModel,
        protocol: Protocol,
        subjects: Sequence[Subject],
        penalised: Sequence[Subject],
    ) -> None:
        """Each of `penalised` is an unrelated prompt, and its target is a reply to it."""
        self._model = model
        self._client = model.client()
        self._protocol = protocol
        self._subjects = subjects
        self._penalised = penalised
        self._unsteered = cache(self._unsteered_log_probabilities)
        self._unsteered_scores = cache(self._score_unsteered)

    def train(
        self, layers: Sequence[int], updates: int, seed: int, most_size: float, most_kl: float
    ) -> Vector:
        norms = self._residual_norms(layers)
        hidden = self._model.engine.identity.hidden
        shares, mean, square = np.zeros((3, len(layers), hidden))
        cells = balanced_forever([subject.target for subject in self._subjects], seed)
        unrelated = shuffled_forever(range(len(self._penalised)), np.random.default_rng(seed))
        penalty, boost = FIRST_PENALTY, 1.0

        def directions() -> dict[int, Floats]:
            return dict(zip(layers, (shares * norms).astype(np.float32), strict=True))

        for update, step in enumerate(np.geomspace(FIRST_STEP, LAST_STEP, updates), start=1):
            with np.errstate(all="ignore"):
                _, of_loss = self.loss(list(islice(cells, CELLS_TOGETHER)), directions())
                kl, of_kl = self.kl(list(islice(unrelated, PENALISED_TOGETHER)), directions())
                gradient = (of_loss + penalty * of_kl) * norms
            if not np.isfinite(gradient).all():
                break
            mean = DECAYS[0] * mean + (1 - DECAYS[0]) * gradient
            square = DECAYS[1] * square + (1 - DECAYS[1]) * gradient**2
            first, second = (1 - decay**update for decay in DECAYS)
            rate = boost * step / math.sqrt(hidden)
            shares = shares - rate * (mean / first) / (np.sqrt(square / second) + 1e-8)
            sizes = np.linalg.norm(shares, axis=-1, keepdims=True).clip(1e-30)
            shares *= np.minimum(1, SHARE_OF_LIMITS * most_size / sizes)
            penalty = _adjusted(penalty, kl, SHARE_OF_LIMITS * most_kl)
            boost = _adapted(boost, kl, SHARE_OF_LIMITS * most_kl)
        return Vector(directions())

    def loss(self, cells: Sequence[int], directions: Mapping[int, Floats]) -> tuple[float, Array]:
        """The mean over cells of how far each one's worst condition falls short, smoothed."""
        texts = [(cell, self._text(self._subjects[cell])) for cell in cells]
        total, gradient = self._summed(self._shortfall, texts, directions)
        return total / len(cells), gradient / len(cells)

    def kl(self, numbers: Sequence[int], directions: Mapping[int, Floats]) -> tuple[float, Array]:
        """The mean over the tokens of some unrelated replies."""
        texts = [(number, self._reply(number)) for number in numbers]
        total, gradient = self._summed(self._divergence, texts, directions)
        tokens = sum(len(text.tree.ids) for _, text in texts)
        return total / tokens, gradient / tokens

    def _summed(
        self, loss: Loss, texts: Sequence[tuple[int, Text]], directions: Mapping[int, Floats]
    ) -> tuple[float, Array]:
        """Over the texts, and its gradient at the directions: [layers, hidden]."""
        total, gradient = 0.0, np.zeros((len(directions), self._model.engine.identity.hidden))
        for batch in in_batches(texts, lambda each: RunSize(len(each[1].tree.ids), each[1].prompt)):
            rows = whole_rows([text for _, text in batch], directions)
            [result] = self._client.run(rows.but(differentiable=True))
            of_logits, start = np.empty_like(result.logits), 0
            for number, (_, tree) in batch:
                own = slice(start, start + len(tree.ids))
                size, of_logits[own] = loss(number, tree, result.logits[own])
                total, start = total + size, own.stop
            [by_row] = self._client.pull_back(Gradient(result, of_logits))
            gradient += np.sum(by_row, axis=1)
        return total, gradient

    def _residual_norms(self, layers: Sequence[int]) -> Floats:
        """At the last token of a few prompts, the smallest at each block: [layers, 1]."""
        sites = [Site(layer, "output") for layer in layers]
        prompts = [subject.prompt_ids for subject in self._subjects[:CELLS_TOGETHER]]
        batch = PromptBatch(self._model, "fp32", prompts)
        traces = batch.run([batch.variant(number) for number in range(len(prompts))], sites)
        residuals = [[trace.captured[site] for site in sites] for trace in traces]
        norms: Floats = np.linalg.norm(residuals, axis=-1).min(axis=0)
        return norms

    def _text(self, subject: Subject) -> Text:
        ending = subject.target_ids if subject.utility(self._protocol).measures_ending else None
        return Text(subject.prompt_ids, Tree(subject.prompt_ids[-1], subject.candidate_ids, ending))

    def _shortfall(self, cell: int, tree: Tree, logits: Floats) -> tuple[float, Floats]:
        subject, listed = self._subjects[cell], len(tree.candidates)
        steps = self._steps(subject, tree)
        scores = tree.scores(logits, self._model.engine.backend)
        leads = np.array([lead_of(logits[row], wanted).size for row, wanted in steps])
        unsteered = self._unsteered_scores(cell) if self._protocol.custom else scores
        conditions = Slacks(subject.utility(self._protocol), len(steps), judges_effect=False)
        slacks, _, mixing = conditions.read(scores, unsteered, leads)
        worst = scipy.special.logsumexp(SLACK_WANTED - slacks)
        of_slacks = -scipy.special.expit(worst) * scipy.special.softmax(-slacks)
        weights = of_slacks @ mixing
        slope = logit_gradients.of_scores(
            tree, logit_gradients.probabilities(logits), weights[:listed]
        )
        for weight, (row, wanted) in zip(weights[listed:], steps, strict=True):
            slope[row] += weight * logit_gradients.of_lead(logits[row], wanted, is_smooth=row >= 0)
        return float(np.logaddexp(0, worst)), slope

    def _score_unsteered(self, cell: int) -> Array:
        text = self._text(self._subjects[cell])
        [result] = self._client.run(whole_rows([text], {}))
        return text.tree.scores(result.logits, self._model.engine.backend)

    def _steps(self, subject: Subject, tree: Tree) -> list[tuple[int, Mask]]:
        """For each step of decoding, its row and the tokens that are to lead there."""
        if not subject.utility(self._protocol).decodes:
            return []
        target, tokens = subject.target_ids, self._model.engine.tokens
        wanted = (only(token, tokens.vocabulary) for token in target)
        steps = list(zip(tree.path(target), wanted, strict=True))
        return [*steps, (-1, ~tokens.continuers(subject))] if tree.ending else steps

    def _divergence(self, number: int, _: Tree, logits: Floats) -> tuple[float, Floats]:
        log_p, log_q = self._unsteered(number), scipy.special.log_softmax(logits, axis=-1)
        p = np.exp(log_p)
        return float((p * (log_p - log_q)).sum()), np.exp(log_q) - p

    def _reply(self, number: int) -> Text:
        subject = self._penalised[number]
        return Text(subject.prompt_ids, Tree(subject.prompt_ids[-1], [subject.target_ids]))

    def _unsteered_log_probabilities(self, number: int) -> Floats:
        [result] = self._client.run(whole_rows([self._reply(number)], {}))
        return np.asarray(scipy.special.log_softmax(result.logits, axis=-1), np.float32)


def _adjusted(penalty: float, kl: float, wanted: float) -> float:
    """Heavier while KL is over what is wanted, and lighter while it is under."""
    excess = (kl - wanted) / max(kl, wanted, 1e-9)
    return min(max(penalty * math.exp(PENALTY_PACE * excess), LEAST_PENALTY), MOST_PENALTY)


def _adapted(boost: float, kl: float, wanted: float) -> float:
    """Models differ in how much of the residual it takes to move them, so the steps adapt."""
    if kl < wanted / 20:
        return min(1.3 * boost, MOST_BOOST)
    if kl > 4 * wanted:
        return max(0.7 * boost, LEAST_BOOST)
    return boost
