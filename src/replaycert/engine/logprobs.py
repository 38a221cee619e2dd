"""The log-probabilities that a reply is logged with."""

import math
from typing import NamedTuple

from replaycert.certs.reply import Alternative
from replaycert.engine.rows import Floats
from replaycert.engine.sampler import best_tokens
from replaycert.engine.state import State


class StepLogprobs(NamedTuple):
    """Of one step."""

    said: float
    best: tuple[Alternative, ...]


def logprobs_of(state: State, logits: Floats, said: int) -> StepLogprobs:
    total, count = (
        float(state.engine.backend.logsumexp(logits[None])[0]),
        state.sampler.top_logprobs,
    )
    if not math.isfinite(total):  # the step fails `finite`
        return StepLogprobs(0.0, ())
    spell = state.engine.tokens.grammars.token_bytes.token
    best = best_tokens(logits, count) if count else ()
    alternatives = (Alternative(spell(token), float(logits[token]) - total) for token in best)
    return StepLogprobs(float(logits[said]) - total, tuple(alternatives))
