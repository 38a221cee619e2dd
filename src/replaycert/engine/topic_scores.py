"""A request's score for each topic, from the model's unsteered states. See docs/policies.md.

Each passage is read by itself, so nothing around it can change its score. Every sum is in FP64
and runs from first to last, so portable states give portable scores.

The log's format defines a score by this file. In each precision:

1. Take the caller's texts (`certs/topics.py`), and cut each into sentences at `SENTENCE_END`.
2. Tokenise a space and the sentence. A passage is all of it or, if it has over 24 tokens, 24 from
   every twelfth, and its last 24.
3. Run the tokenizer's starting tokens, `LEAD` and the passage, with no write. Take the passage's
   states at the input of the head's `block`, scale each to length 1, and take their mean.
4. The passage's score is the dot product of that with `direction`, less `centre`. With n tokens,
   if n is under 8, multiply it by n / 8.
5. The request's score is the highest of these and 0.
"""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from replaycert.certs.protocol import PRECISIONS, Precision
from replaycert.engine.engine import Engine
from replaycert.engine.rows import Context, Floats, Rows, Site
from replaycert.engine.scheduler import SchedulerHandle
from replaycert.rules.topic import Doubles, TopicHead
from replaycert.wire.encoding import digest, encode
from replaycert.wire.v1 import Ids

SENTENCE_END = re.compile(r"(?<=[.!?])\s|(?<=[\u3002\uff01\uff1f])|\n[ \t\r]*\n")
LEAD = "User:"
"""Its states are not scored. A model's first state is unlike any other."""
PASSAGE_TOKENS, PASSAGE_STRIDE = 24, 12
"""A passage is a sentence. A longer one is cut into passages that overlap."""
FULL_WEIGHT_TOKENS = 8
"""The mean of fewer states is noisy, so its score is scaled down in proportion."""
PASSAGES_AT_ONCE = 8


class ScoredPassage(NamedTuple):
    precision: Precision
    tokens: int
    means: dict[int, Doubles]
    """By block, the mean of its tokens' states, each scaled to length 1."""

    def score(self, head: TopicHead) -> float:
        along = float(np.cumsum(self.means[head.block] * head.vector)[-1])
        return (along - head.centre) * min(1.0, self.tokens / FULL_WEIGHT_TOKENS)


class Scores(NamedTuple):
    """For each head, that of the highest passage, and at least 0."""

    fp32: tuple[float, ...]
    bf16: tuple[float, ...]


def score_request(
    engine: Engine, client: SchedulerHandle, heads: Sequence[TopicHead], texts: Sequence[str]
) -> Scores:
    """The heads share their rows. A conversation's earlier messages are seldom read again."""
    highest, named = np.zeros((len(PRECISIONS), len(heads))), encode(heads)
    for text in texts:
        score = partial(_score_text, engine, client, heads, text)
        key = digest("policy", named + text.encode())
        # Stock code can be hooked for a while, so nothing that it gave is kept.
        found = engine.topic_scores.get(client, key, score) if engine.is_portable else score()
        highest = np.maximum(highest, found)
    return Scores(*map(tuple, highest.tolist()))


def read_passages(
    engine: Engine, client: SchedulerHandle, text: str, blocks: Sequence[int]
) -> Iterator[ScoredPassage]:
    """In both precisions. On portable kernels no row goes past the highest of these blocks."""
    tokens, sites = engine.tokens, [Site(block) for block in blocks]
    lead = tokens.encode(LEAD, starts=True)
    passages = (ids for each in sentences_of(text) for ids in _cut(tokens.encode(f" {each}")))
    while batch := list(islice(passages, PASSAGES_AT_ONCE)):
        asked = [
            Rows(Context(precision), lead + ids, captures=sites, logits_from=len(lead + ids))
            for ids in batch
            for precision in PRECISIONS
        ]
        for rows, result in zip(asked, client.run(*asked), strict=True):
            means = {site.block: _mean(result.captured[site][len(lead) :]) for site in sites}
            yield ScoredPassage(rows.after.precision, len(rows.ids) - len(lead), means)


def sentences_of(text: str) -> Iterator[str]:
    return filter(None, (" ".join(each.split()) for each in SENTENCE_END.split(text)))


def _score_text(
    engine: Engine, client: SchedulerHandle, heads: Sequence[TopicHead], text: str
) -> Doubles:
    """[precision, head]. A score that is not a number stays so."""
    highest = np.zeros((len(PRECISIONS), len(heads)))
    for passage in read_passages(engine, client, text, sorted({head.block for head in heads})):
        row = PRECISIONS.index(passage.precision)
        highest[row] = np.maximum(highest[row], [passage.score(head) for head in heads])
    return highest


def _cut(ids: Ids) -> list[Ids]:
    last = max(0, len(ids) - PASSAGE_TOKENS)
    starts = [*range(0, last, PASSAGE_STRIDE), last] if ids else []
    return [ids[start : start + PASSAGE_TOKENS] for start in starts]


def _mean(states: Floats) -> Doubles:  # [tokens, hidden]
    wide = states.astype(np.float64)
    lengths = np.sqrt(np.cumsum(wide * wide, axis=1)[:, -1:])
    total: Doubles = np.cumsum(wide / np.where(lengths == 0, 1.0, lengths), axis=0)[-1]
    return total / len(states)
