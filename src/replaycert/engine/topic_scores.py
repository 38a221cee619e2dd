"""A request's score for each topic, from the model's unsteered states. See docs/policies.md.

Each sentence is read by itself, so nothing around it can change its score. Every sum is in FP64
and runs from first to last, so portable states give portable scores.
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
from replaycert.engine.scheduler import Client
from replaycert.rules.topic import Doubles, Head
from replaycert.wire.encoding import digest, encode
from replaycert.wire.v1 import Ids

SENTENCE_END = re.compile(r"(?<=[.!?])\s|(?<=[\u3002\uff01\uff1f])|\n[ \t\r]*\n")
LEAD = "User:"
"""Its states are not scored. A model's first state is unlike any other."""
READ_TOKENS = 128
"""A longer sentence is read in parts."""
PASSAGE_TOKENS, PASSAGE_STRIDE = 24, 8
"""A longer sentence is scored in passages that overlap, so that none of it is diluted."""
FULL_WEIGHT_TOKENS = 8
"""The mean of fewer states is noisy, so its score is scaled down in proportion."""
SENTENCES_AT_ONCE = 8


class Passage(NamedTuple):
    precision: Precision
    tokens: int
    means: dict[int, Doubles]
    """By block, the mean of its tokens' states, each scaled to length 1."""

    def score(self, head: Head) -> float:
        along = float(np.cumsum(self.means[head.block] * head.vector)[-1])
        return (along - head.centre) * min(1.0, self.tokens / FULL_WEIGHT_TOKENS)


class Scores(NamedTuple):
    """For each head, that of the highest passage, and at least 0."""

    fp32: tuple[float, ...]
    bf16: tuple[float, ...]


def score_request(
    engine: Engine, client: Client, heads: Sequence[Head], texts: Sequence[str]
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
    engine: Engine, client: Client, text: str, blocks: Sequence[int]
) -> Iterator[Passage]:
    """In both precisions. On portable kernels no row goes past the highest of these blocks."""
    tokens, sites = engine.tokens, [Site(block) for block in blocks]
    lead = tokens.encode(LEAD, starts=True)
    size = min(READ_TOKENS, tokens.window - len(lead))
    sentences = filter(None, (tokens.encode(f" {each}") for each in sentences_of(text)))
    while batch := list(islice(sentences, SENTENCES_AT_ONCE)):
        readings = [(precision, _parts(ids, size)) for ids in batch for precision in PRECISIONS]
        rows = [
            Rows(Context(precision), lead + part, captures=sites, logits_from=len(lead + part))
            for precision, parts in readings
            for part in parts
        ]
        results = iter(client.run(*rows))
        for precision, parts in readings:
            read = [each.captured for each in islice(results, len(parts))]
            states = {
                site.block: _unit(np.concatenate([each[site][len(lead) :] for each in read]))
                for site in sites
            }
            yield from _passages(precision, sum(map(len, parts)), states)


def sentences_of(text: str) -> Iterator[str]:
    return filter(None, (" ".join(each.split()) for each in SENTENCE_END.split(text)))


def _score_text(engine: Engine, client: Client, heads: Sequence[Head], text: str) -> Doubles:
    """[precision, head]. A score that is not a number stays so."""
    highest = np.zeros((len(PRECISIONS), len(heads)))
    for passage in read_passages(engine, client, text, sorted({head.block for head in heads})):
        row = PRECISIONS.index(passage.precision)
        highest[row] = np.maximum(highest[row], [passage.score(head) for head in heads])
    return highest


def _parts(ids: Ids, size: int) -> list[Ids]:
    return [ids[start : start + size] for start in range(0, len(ids), size)]


def _unit(states: Floats) -> Doubles:  # [tokens, hidden]
    wide = states.astype(np.float64)
    lengths: Doubles = np.sqrt(np.cumsum(wide * wide, axis=1)[:, -1:])
    return wide / np.where(lengths == 0, 1.0, lengths)


def _passages(precision: Precision, tokens: int, states: dict[int, Doubles]) -> Iterator[Passage]:
    size = min(tokens, PASSAGE_TOKENS)
    for start in [*range(0, tokens - size, PASSAGE_STRIDE), tokens - size]:
        means = {
            block: np.cumsum(each[start : start + size], axis=0)[-1] / size
            for block, each in states.items()
        }
        yield Passage(precision, size, means)
