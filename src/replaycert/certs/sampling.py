"""How a reply is drawn: greedy decoding of each logit plus `temperature` times Gumbel noise."""

from typing import Annotated

from blake3 import blake3
from msgspec import Meta
from msgspec.structs import replace

from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Count, Share
from replaycert.wire.v3 import (
    MAX_TOP_LOGPROBS,
    Penalty,
    RepetitionPenalty,
    SamplingSeed,
    Temperature,
)

SEED_BITS = 53
"""Of a seed that is drawn, so that JavaScript reads it whole."""


class Sampling(Record, frozen=True, kw_only=True):
    temperature: Temperature = 0.0
    """At 0 nothing is drawn, and the three cuts do nothing."""
    top_k: Count = 0
    """0 keeps every token."""
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Share = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    seed: SamplingSeed | None = None
    """A run that draws and has none is given one, which the log holds."""
    choice: Count = 0
    """Replies that differ only in this are drawn independently."""
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    """So many of each step's best tokens are logged with the reply."""

    @property
    def is_greedy(self) -> bool:
        """Whether a token's score is just its logit."""
        penalties = self.presence_penalty, self.frequency_penalty, self.repetition_penalty
        return self.temperature == 0 and penalties == (0, 0, 1)

    def seeded(self, salt: bytes) -> "Sampling":
        """The seed follows from the run's salt, so that a retry under one key draws the same."""
        if self.seed is not None or self.temperature == 0:
            return self
        drawn = int.from_bytes(blake3(salt, derive_key_context="replaycert seed").digest(8))
        return replace(self, seed=drawn % 2**SEED_BITS)
