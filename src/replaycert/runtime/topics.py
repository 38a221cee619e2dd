"""Which of many requests a policy's topics would flag. Nothing is logged."""

from collections.abc import Iterable, Iterator, Sequence

from replaycert.certs.cell import Cell
from replaycert.certs.topics import asked_in, require_fitted_on
from replaycert.engine.engine import Engine
from replaycert.engine.topic_scores import Scores, score_request
from replaycert.rules.topic import Topic


def score_cells(engine: Engine, topics: Sequence[Topic], cells: Iterable[Cell]) -> Iterator[Scores]:
    """For each cell, what a run of it would log."""
    require_fitted_on(engine.identity, topics)
    client, heads = engine.client(), [topic.head for topic in topics]
    for cell in cells:
        yield score_request(engine, client, heads, asked_in(cell))


def flagging(
    engine: Engine, topics: Sequence[Topic], cells: Iterable[Cell]
) -> Iterator[list[Topic]]:
    """For each cell, all the topics that flag it. A run abstains for the first."""
    for scores in score_cells(engine, topics, cells):
        scored = zip(topics, *scores, strict=True)
        yield [topic for topic, *both in scored if topic.head.flags(both)]
