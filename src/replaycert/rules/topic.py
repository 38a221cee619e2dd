"""A topic: a linear head on one model's states, which flags the requests that it scores highly."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Amount, Count, Digest, Finite, Name

Doubles = NDArray[np.float64]


class TopicHead(Record, frozen=True, kw_only=True):
    weights: Digest
    tokenizer: Digest
    """These two digests are those of the model that it was fitted on."""
    block: Count
    """It reads this block's input."""
    direction: bytes
    """One little-endian FP32 number for each of the model's hidden units."""
    centre: Finite
    """Where requests off the topic lie along the direction."""
    threshold: Amount

    @property
    def vector(self) -> Doubles:
        return np.frombuffer(self.direction, "<f4").astype(np.float64)

    def flags(self, scores: Sequence[float]) -> bool:
        """From one request's score in each precision. Either is enough."""
        return not all(score <= self.threshold for score in scores)


class Topic(Record, frozen=True, kw_only=True):
    name: Name
    fallback: str | None = None
    """What the chat route says to a request that it flags. With none, the policy's."""
    head: TopicHead


def first_flagged(
    topics: Sequence[Topic], fp32: Sequence[float], bf16: Sequence[float]
) -> Topic | None:
    """The scores are one request's, for each topic in turn."""
    scored = zip(topics, fp32, bf16, strict=True)
    return next((topic for topic, *scores in scored if topic.head.flags(scores)), None)
