"""Scoring a list of candidates in one pass, with one row for each distinct prefix."""

from collections.abc import Sequence

import numpy as np

from replaycert.abi.abi import Abi
from replaycert.abi.action import Array
from replaycert.engine.backend import Backend
from replaycert.engine.rows import Context, Floats, Rows, Site, Write
from replaycert.wire.v1 import Ids


class Tree:
    """Row 0 of the logits is the prompt's last token's. Each row comes after its parent."""

    def __init__(
        self, root: int, candidates: Sequence[Ids], ending: Ids | None = None, lead_in: Ids = ()
    ) -> None:
        """`ending` adds a last row, for the step after that candidate. No phase writes to it.

        `lead_in` is the prompt from its subject's token up to `root`. It stands first in `ids` and
        `parents`, and gets no logits.
        """
        prefixes = sorted({ids[:depth] for ids in candidates for depth in range(len(ids))})
        self.candidates, self.ending, self.lead_in = tuple(candidates), ending, lead_in
        self.row_of = {prefix: row for row, prefix in enumerate(prefixes)}
        if ending is not None:
            prefixes.append(ending)
        self.ids = [*lead_in, *(prefix[-1] if prefix else root for prefix in prefixes)]
        parents = (self.row_of[prefix[:-1]] if prefix else -1 for prefix in prefixes)
        self.parents = [*range(-1, len(lead_in) - 1), *(len(lead_in) + each for each in parents)]
        self.lengths = np.array(list(map(len, candidates)))
        self.picks = (
            np.array([row for ids in candidates for row in self.path(ids)]),
            np.array([token for ids in candidates for token in ids]),
        )
        """The row and the token of each candidate's logits, one candidate after another."""

    def path(self, ids: Ids) -> list[int]:
        """The row that predicts each of a candidate's tokens."""
        return [self.row_of[ids[:depth]] for depth in range(len(ids))]

    def rows_at(self, depth: int) -> list[int]:
        return [row for prefix, row in self.row_of.items() if len(prefix) == depth]

    def rows(self, after: Context, writes: Sequence[Write] = ()) -> Rows:
        return Rows(after, self.ids, self.parents, writes=writes, logits_from=len(self.lead_in))

    def writes(self, action: Floats, abi: Abi) -> list[Write]:
        """An action, [phase, port, hidden], written to every branch that reaches each phase."""
        reached = [[len(self.lead_in) + row for row in self.rows_at(step)] for step in abi.steps]
        if abi.has_subject:
            reached[0] = [0]
        return [
            write
            for values, rows in zip(action, reached, strict=True)
            if rows
            for write in port_writes(values, abi, rows)
        ]

    def scores(self, logits: Floats, backend: Backend) -> Array:
        """Mean log-probabilities: [rows, vocabulary] -> [candidates]."""
        normalisers = backend.logsumexp(logits)
        with np.errstate(invalid="ignore"):
            picked = logits[self.picks].astype(np.float64) - normalisers[self.picks[0]]
            padded = np.zeros((len(self.lengths), self.lengths.max()))
            padded[np.arange(padded.shape[1]) < self.lengths[:, None]] = picked
            # A running sum has one order, so every machine gets the same bits.
            scores: Array = padded.cumsum(axis=1)[:, -1] / self.lengths
        return scores


def port_writes(values: Floats, abi: Abi, rows: Sequence[int]) -> list[Write]:
    """`values` is [port, hidden], or has one of those for each row."""
    return [Write(Site(block), rows, values[..., port, :]) for port, block in enumerate(abi.layers)]
