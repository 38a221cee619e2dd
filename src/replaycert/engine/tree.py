"""Scoring a list of candidates in one pass, with one row for each distinct prefix."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from replaycert.abi.abi import Abi
from replaycert.engine.passes import Branching, Network, Site, Write
from replaycert.wire.v1 import Ids


class Tree:
    """Row 0 is the prompt's last token. Rows are sorted, because their order changes rounding."""

    def __init__(self, root: int, candidates: Sequence[Ids], ending: Ids | None = None) -> None:
        """`ending` adds a last row, for the step after that candidate. No phase writes to it."""
        prefixes = sorted({ids[:depth] for ids in candidates for depth in range(len(ids))})
        self.candidates, self.ending = tuple(candidates), ending
        self.row_of = {prefix: row for row, prefix in enumerate(prefixes)}
        if ending is not None:
            prefixes.append(ending)
        self.ids = [prefix[-1] if prefix else root for prefix in prefixes]
        self.depths = torch.tensor(list(map(len, prefixes)))
        sees = np.eye(len(prefixes), dtype=bool)
        for row, prefix in enumerate(prefixes[1:], start=1):
            sees[row] |= sees[self.row_of[prefix[:-1]]]
        self.sees = torch.from_numpy(sees)
        self._lengths = torch.tensor(list(map(len, candidates)))
        self._rows = torch.tensor([row for ids in candidates for row in self.path(ids)])
        self._tokens = torch.tensor([token for ids in candidates for token in ids])

    def after(self, seen: int) -> Branching:
        """The layout of the rows after a past of `seen` tokens."""
        whole_past = torch.ones(seen, dtype=torch.bool)
        return side_by_side(torch.arange(seen), [Placed(self.depths, self.sees, seen, whole_past)])

    def path(self, ids: Ids) -> list[int]:
        """The row that predicts each of a candidate's tokens."""
        return [self.row_of[ids[:depth]] for depth in range(len(ids))]

    def rows_at(self, depth: int) -> list[int]:
        return [row for prefix, row in self.row_of.items() if len(prefix) == depth]

    def writes(self, action: Tensor, abi: Abi) -> list[Write]:
        """An action, [phase, port, hidden], written to every branch that reaches each phase."""
        writes = []
        for phase in range(abi.phases):
            rows = self.rows_at(phase)
            if rows:
                writes += port_writes(action, abi, phase, rows)
        return writes

    def scores(self, logits: Tensor, network: Network) -> Tensor:
        """Mean log-probabilities: [rows, vocabulary] -> float64 [candidates]."""
        with network.arithmetic():
            normalisers = logits.float().logsumexp(dim=-1)
        normalisers = normalisers.cpu().double()
        picked = logits[self._rows, self._tokens].cpu().double() - normalisers[self._rows]
        return torch.segment_reduce(picked, "mean", lengths=self._lengths)


class Placed(NamedTuple):
    """One tree's rows, and where they stand after a past that may hold several prompts."""

    depths: Tensor  # [rows]
    sees: Tensor  # [rows, rows]
    position: int
    """Of its root."""
    sees_past: Tensor  # [the past's tokens]


def side_by_side(past_positions: Tensor, trees: Sequence[Placed]) -> Branching:
    """Trees in one pass, each seeing only itself and its own part of the past."""
    past = torch.cat([tree.sees_past.expand(len(tree.depths), -1) for tree in trees])
    own = torch.block_diag(*(tree.sees for tree in trees))
    positions = [tree.position + tree.depths for tree in trees]
    return Branching(torch.cat([past_positions, *positions]), torch.cat([past, own], dim=1))


def port_writes(action: Tensor, abi: Abi, phase: int, rows: Sequence[int]) -> list[Write]:
    """The writes of one phase."""
    return [Write(Site(layer), rows, action[phase, port]) for port, layer in enumerate(abi.layers)]
