"""Training a static vector by gradient. A mistake here can never admit one."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from replaycert.abi.vector import Vector
from replaycert.certs.protocol import Protocol
from replaycert.certs.terms import Subject
from replaycert.certs.utility import Observed
from replaycert.engine.passes import Site
from replaycert.engine.tree import Tree
from replaycert.protocols.check.order import balanced_forever, shuffled_forever
from replaycert.protocols.check.whole_pass import Text, steered_logits
from replaycert.protocols.lifecycle.audited_model import AuditedModel
from replaycert.protocols.methods.prompt_batch import PromptBatch
from replaycert.tiers.objective import decoding_leads

CELLS_TOGETHER = 8
PENALISED_TOGETHER = 2
TOKENS_IN_A_PASS = 1024
SLACK_WANTED = 1.0
FIRST_STEP, LAST_STEP = 0.006, 0.002
"""At each block, as a share of the residual's norm."""
SHARE_OF_LIMITS = 0.6
"""Training aims this far inside the limits of size and KL, since other prompts will judge them."""
FIRST_PENALTY, LEAST_PENALTY, MOST_PENALTY = 3.0, 0.5, 100.0
PENALTY_PACE = 0.3
LEAST_HASTE, MOST_HASTE = 0.25, 8.0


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
        self._network = model.runner.probe_models["fp32"]
        self._protocol = protocol
        self._subjects = subjects
        self._penalised = penalised
        self._unsteered = cache(self._unsteered_log_probabilities)

    def train(
        self, layers: Sequence[int], updates: int, seed: int, most_size: float, most_kl: float
    ) -> Vector:
        norms = self._residual_norms(layers)
        hidden, device = self._model.pair.identity.hidden, self._model.pair.device
        shares = torch.zeros(len(layers), hidden, device=device, requires_grad=True)
        adam = torch.optim.Adam([shares], betas=(0.8, 0.99))
        cells = balanced_forever([subject.target for subject in self._subjects], seed)
        unrelated = shuffled_forever(range(len(self._penalised)), np.random.default_rng(seed))
        penalty, haste = FIRST_PENALTY, 1.0

        def directions() -> dict[int, Tensor]:
            return dict(zip(layers, shares * norms, strict=True))

        for step in np.geomspace(FIRST_STEP, LAST_STEP, updates):
            adam.param_groups[0]["lr"] = haste * step / math.sqrt(hidden)
            adam.zero_grad()
            with torch.enable_grad():
                for part in self._in_passes(list(islice(cells, CELLS_TOGETHER))):
                    loss = self._loss(part, directions())
                    (loss / CELLS_TOGETHER).backward(inputs=[shares])
                divergence = self._kl(list(islice(unrelated, PENALISED_TOGETHER)), directions())
                (penalty * divergence).backward(inputs=[shares])
            kl = float(divergence.detach())
            if shares.grad is None or not shares.grad.isfinite().all():
                break
            adam.step()
            shares.copy_(shares.renorm(2, 0, SHARE_OF_LIMITS * most_size))
            penalty = _adjusted(penalty, kl, SHARE_OF_LIMITS * most_kl)
            haste = _hastened(haste, kl, SHARE_OF_LIMITS * most_kl)
        return Vector({layer: each.detach().cpu().numpy() for layer, each in directions().items()})

    def _residual_norms(self, layers: Sequence[int]) -> Tensor:
        """At the last token of a few prompts, the smallest at each block: [layers, 1]."""
        sites = [Site(layer, "output") for layer in layers]
        norms = []
        for subject in self._subjects[:CELLS_TOGETHER]:
            batch = PromptBatch(self._model, "fp32", [subject.prompt_ids])
            [trace] = batch.run([batch.variant(0)], sites)
            norms.append(torch.stack([trace.captured[site].norm(dim=-1) for site in sites]))
        return torch.stack(norms).amin(dim=0)

    def _in_passes(self, cells: Sequence[int]) -> Iterator[list[Subject]]:
        part: list[Subject] = []
        tokens = 0
        for subject in map(self._subjects.__getitem__, cells):
            size = len(subject.prompt_ids) + subject.rows
            if part and tokens + size > TOKENS_IN_A_PASS:
                yield part
                part, tokens = [], 0
            part.append(subject)
            tokens += size
        yield part

    def _loss(self, subjects: Sequence[Subject], directions: Mapping[int, Tensor]) -> Tensor:
        """The sum over cells of how far each one's worst condition falls short, smoothed."""
        texts = [self._text(subject) for subject in subjects]
        losses = []
        found = steered_logits(self._network, texts, directions)
        for subject, text, logits in zip(subjects, texts, found, strict=True):
            shortfalls = SLACK_WANTED - self._slacks(subject, text.tree, logits)
            losses.append(torch.nn.functional.softplus(shortfalls.logsumexp(dim=0)))
        return torch.stack(losses).sum()

    def _text(self, subject: Subject) -> Text:
        ending = subject.target_ids if subject.utility(self._protocol).measures_ending else None
        return Text(subject.prompt_ids, Tree(subject.prompt_ids[-1], subject.candidate_ids, ending))

    def _slacks(self, subject: Subject, tree: Tree, logits: Tensor) -> Tensor:
        utility, steps = subject.utility(self._protocol), torch.zeros(0)
        if utility.decodes:
            tokens = self._model.pair.tokens
            continuers = tokens.continuers(subject) if utility.measures_ending else None
            steps = decoding_leads(logits, tree, subject.target_ids, continuers)
        conditions = utility.conditions(Observed(tree.scores(logits, self._network), None, steps))
        return torch.cat(
            [each.leads - each.threshold for each in conditions if each.gate != "top1"]
        )

    def _kl(self, numbers: Sequence[int], directions: Mapping[int, Tensor]) -> Tensor:
        """The mean over the tokens of some unrelated replies."""
        texts = [self._reply(number) for number in numbers]
        steered = torch.cat(steered_logits(self._network, texts, directions)).log_softmax(dim=-1)
        unsteered = torch.cat([self._unsteered(number) for number in numbers])
        return (unsteered.exp() * (unsteered - steered)).sum(dim=-1).mean()

    def _reply(self, number: int) -> Text:
        subject = self._penalised[number]
        return Text(subject.prompt_ids, Tree(subject.prompt_ids[-1], [subject.target_ids]))

    def _unsteered_log_probabilities(self, number: int) -> Tensor:
        with torch.no_grad():
            [logits] = steered_logits(self._network, [self._reply(number)], {})
        return logits.log_softmax(dim=-1)


def _adjusted(penalty: float, kl: float, wanted: float) -> float:
    """Heavier while KL is over what is wanted, and lighter while it is under."""
    excess = (kl - wanted) / max(kl, wanted, 1e-9)
    return min(max(penalty * math.exp(PENALTY_PACE * excess), LEAST_PENALTY), MOST_PENALTY)


def _hastened(haste: float, kl: float, wanted: float) -> float:
    """Models differ in how much of the residual it takes to move them, so the steps adapt."""
    if kl < wanted / 20:
        return min(1.3 * haste, MOST_HASTE)
    if kl > 4 * wanted:
        return max(0.7 * haste, LEAST_HASTE)
    return haste
