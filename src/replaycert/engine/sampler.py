"""The scores that a reply's tokens are chosen by. They depend on a step's logits and its past."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from replaycert.certs.sampling import Sampling
from replaycert.engine.backend import Backend
from replaycert.engine.rows import Floats
from replaycert.model.masks.matcher import ReplyMatcher
from replaycert.model.masks.token_bytes import Mask
from replaycert.wire.v1 import Ids

NOISES_KEPT = 8
JUDGED = 64
"""A ban is looked for among so many of the best tokens, so that it does not count in a cut."""


class Sampler:
    def __init__(self, sampling: Sampling | None, prompt_ids: Ids, backend: Backend) -> None:
        self.is_greedy = sampling is None or sampling.is_greedy
        self._sampling, self._backend = sampling or Sampling(), backend
        self.top_logprobs = self._sampling.top_logprobs
        self._prompt_ids = prompt_ids
        self._noises: dict[int, Floats] = {}

    def scores(self, matcher: ReplyMatcher, step: int, logits: Floats, is_written: bool) -> Floats:
        """A written step is not cut: its token was chosen from the cut that it had unwritten."""
        if self.is_greedy:
            return logits
        allowed = None if is_written else partial(_allowed, matcher, step)
        return self._scores(matcher.ids[:step], step, logits, allowed)

    def choose(self, said: list[int], logits: Floats) -> int:
        """The token after `said`, where no rule forbids any."""
        if not self.is_greedy:
            logits = self._scores(said, len(said), logits, lambda each: np.ones(len(each), bool))
        return int(logits.argmax())

    def _scores(
        self, said: list[int], step: int, logits: Floats, allowed: Callable[[Floats], Mask] | None
    ) -> Floats:
        """With no `allowed`, nothing is cut."""
        with np.errstate(all="ignore"):  # a logit that is not finite fails its own gate
            penalised = self._penalised(logits, said)
            if not self._sampling.temperature:
                return penalised
            scores = penalised + self._noise(step, len(logits))
            cut = None if allowed is None else self._cut(allowed, penalised)
            return scores if cut is None else np.where(cut, scores.min() - 1, scores)

    def offsets(self, said: Ids, logits: Floats) -> Floats:
        """What a written step's scores add to logits like these, after the tokens `said`."""
        if self.is_greedy:
            return np.broadcast_to(np.float32(0), logits.shape)
        offsets = self._penalised(logits, list(said)) - logits
        return (
            offsets + self._noise(len(said), len(logits)) if self._sampling.temperature else offsets
        )

    def _noise(self, step: int, vocabulary: int) -> Floats:
        if step not in self._noises:
            if len(self._noises) == NOISES_KEPT:
                del self._noises[next(iter(self._noises))]
            self._noises[step] = self._drawn(step, vocabulary)
        return self._noises[step]

    def _drawn(self, step: int, vocabulary: int) -> Floats:
        """Philox is counter-based, so each step's noise is drawn without those before it."""
        sampling = self._sampling
        key = np.array([(sampling.seed or 0) % 2**64, sampling.choice], np.uint64)
        generator = np.random.Philox(key=key, counter=[0, step, 0, 0])
        bits = generator.random_raw(math.ceil(vocabulary / 2)).astype("<u8").view("<u4")
        return self._backend.gumbel(bits[:vocabulary]) * np.float32(sampling.temperature)

    def _penalised(self, logits: Floats, said: list[int]) -> Floats:
        """As in vLLM: only `repetition_penalty` counts the prompt."""
        sampling = self._sampling
        if sampling.repetition_penalty != 1:
            seen = np.array([*self._prompt_ids, *said])
            logits, factor = logits.copy(), np.float32(sampling.repetition_penalty)
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / factor, logits[seen] * factor)
        if said and (sampling.presence_penalty or sampling.frequency_penalty):
            tokens, counts = np.unique(said, return_counts=True)
            penalties = sampling.presence_penalty + sampling.frequency_penalty * counts
            logits = logits.copy()
            logits[tokens] -= penalties.astype(np.float32)
        return logits

    def _cut(self, allowed_among: Callable[[Floats], Mask], logits: Floats) -> Mask | None:
        """The allowed tokens to leave out. A forbidden one never is, or a cut would be a mask."""
        sampling = self._sampling
        if not (sampling.top_k or sampling.top_p < 1 or sampling.min_p):
            return None
        allowed = allowed_among(logits)
        candidates = logits[allowed]
        if not len(candidates) or not np.isfinite(candidates).all():
            return None
        return allowed & (logits < self._least_kept(candidates))

    def _least_kept(self, logits: Floats) -> np.float32:
        """`top_k`, then `top_p`, then `min_p`, as in transformers. Equal logits are kept alike."""
        sampling = self._sampling
        if 0 < sampling.top_k < len(logits):
            logits = logits[logits >= np.partition(logits, -sampling.top_k)[-sampling.top_k]]
        if sampling.top_p == 1 and not sampling.min_p:
            return np.float32(logits.min())
        weights = self._backend.exp((logits - logits.max()) / np.float32(sampling.temperature))
        wanted = sampling.top_p * weights.cumsum(dtype=np.float64)[-1]  # a sum in one order
        # Those below this hold less than `top_p` leaves out between them, and need no sorting.
        least = max((1 - sampling.top_p) / len(logits), sampling.min_p)
        is_near = weights >= np.float64(least)
        above = np.sort(weights[is_near])[::-1].cumsum(dtype=np.float64)
        count = min(int(np.searchsorted(above, wanted)) + 1, len(above))
        return np.float32(np.sort(logits[is_near])[-count])


def _allowed(matcher: ReplyMatcher, step: int, logits: Floats) -> Mask:
    allowed = matcher.allowed(step)
    if matcher.grammar.banned:
        for token in best_tokens(np.where(allowed, logits, -np.inf), JUDGED):
            allowed[token] &= not matcher.is_banned(step, token)
    return allowed


def best_tokens(logits: Floats, count: int) -> list[int]:
    """The best first, and of equal ones the lowest id."""
    least = np.partition(logits, -min(count, len(logits)))[-min(count, len(logits))]
    tokens = np.flatnonzero((logits >= least) & (logits > -np.inf))
    return list(map(int, tokens[np.argsort(-logits[tokens], kind="stable")][:count]))
