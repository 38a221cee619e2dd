"""From the buckets that the study measured to the margins that it tests."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from replaycert.protocols.p3c.battery import Battery
from replaycert.protocols.p3c.effects import Margins
from replaycert.protocols.p3c.wire import (
    BUCKET,
    DIRECTION_INDICES,
    DIRECTIONS,
    HYPOTHESES,
    RANDOM,
    REAL,
    RESCALED,
    SHUFFLED,
    BucketsTable,
)


class Patch(NamedTuple):
    """Which contrast is added to which prompt."""

    hypothesis: str
    direction: int
    symbol_index: int


class Top1(NamedTuple):
    """How often the patched model says the answer under B, by what it was patched with."""

    real: float
    shuffled: float
    random: float


class BucketNotes(NamedTuple):
    """What our own buckets show besides their margins. Records from other tools lack it."""

    top1: Top1
    norm_rejections: int
    """Symbols that were dropped, because a control could not be given the real contrast's norm."""


class Measured(NamedTuple):
    margins: Margins
    notes: BucketNotes


def assemble(
    name: str, indices: Sequence[int], found: Mapping[Patch, BucketsTable], battery: Battery
) -> Measured:
    """One hypothesis's buckets at those symbols."""
    hypothesis = HYPOTHESES[name]
    tables = []
    margins_under_b = []
    for index, direction in product(indices, DIRECTION_INDICES):
        tables.append(found[Patch(name, direction, index)])
        recipient_b = hypothesis.directed(direction).recipient_b
        margins_under_b.append(battery.margin(hypothesis, recipient_b, index))

    shape = len(indices), len(DIRECTIONS), -1, len(BUCKET)
    patched = np.reshape([table.patched for table in tables], shape)
    clean_a = np.reshape([table.clean for table in tables], shape)
    clean_b = np.empty_like(patched)
    clean_b[:] = np.reshape(margins_under_b, (len(indices), len(DIRECTIONS), 1, 1))
    top1 = np.reshape([table.top1 for table in tables], shape)
    norms = np.reshape([table.norm for table in tables], shape)

    real_norms = norms[..., [REAL]]
    is_matched = (norms[..., RESCALED] == real_norms) & (real_norms > 0)
    is_kept = np.all(is_matched, axis=(1, 2, 3))
    notes = BucketNotes(
        top1=Top1(
            real=float(top1[..., REAL].mean()),
            shuffled=float(top1[..., SHUFFLED].mean()),
            random=float(top1[..., RANDOM].mean()),
        ),
        norm_rejections=int(np.count_nonzero(~is_kept)),
    )
    return Measured(Margins(patched, clean_a, clean_b).of_symbols(is_kept), notes)
