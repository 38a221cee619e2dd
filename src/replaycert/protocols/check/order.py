"""The order in which a fit takes its cells."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np


def balanced_forever(labels: Sequence[str], seed: int) -> Iterator[int]:
    """Indices into `labels`, each label in turn, however few cells it has."""
    rng = np.random.default_rng(seed)
    by_label = defaultdict(list)
    for index, label in enumerate(labels):
        by_label[label].append(index)
    streams = [shuffled_forever(indices, rng) for indices in by_label.values()]
    for turn in shuffled_forever(range(len(streams)), rng):
        yield next(streams[turn])


def shuffled_forever(items: Sequence[int], rng: np.random.Generator) -> Iterator[int]:
    while True:
        yield from rng.permutation(items).tolist()
