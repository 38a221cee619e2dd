"""Scoring a list of candidates in one pass, with one row for each distinct prefix."""

from collections.abc import Sequence

import torch
from torch import Tensor

from replaycert.abi.action import PHASES, Layers
from replaycert.certs.context import Ids
from replaycert.engine.forward import Branching, Site, Write


class Tree:
    """Row 0 is the prompt's last token. Rows are sorted, because their order changes rounding."""

    def __init__(self, root: int, candidates: Sequence[Ids]) -> None:
        prefixes = sorted({ids[:depth] for ids in candidates for depth in range(len(ids))})
        self.row_of = {prefix: row for row, prefix in enumerate(prefixes)}
        self.ids = [prefix[-1] if prefix else root for prefix in prefixes]
        self.phase_rows = [
            [row for row, prefix in enumerate(prefixes) if len(prefix) == phase]
            for phase in range(PHASES)
        ]
        self.depths = torch.tensor(list(map(len, prefixes)))
        self.sees = torch.eye(len(prefixes), dtype=torch.bool)
        for row, prefix in enumerate(prefixes[1:], start=1):
            self.sees[row] |= self.sees[self.row_of[prefix[:-1]]]
        self._lengths = torch.tensor(list(map(len, candidates)))
        self._rows = torch.tensor([row for ids in candidates for row in self.path(ids)])
        self._tokens = torch.tensor([token for ids in candidates for token in ids])

    def after(self, seen: int) -> Branching:
        """The layout of the rows after a past of `seen` tokens."""
        sees = torch.cat([self.sees.new_ones(len(self.ids), seen), self.sees], dim=1)
        return Branching(torch.cat([torch.arange(seen), seen + self.depths]), sees)

    def path(self, ids: Ids) -> list[int]:
        """The row that predicts each of a candidate's tokens."""
        return [self.row_of[ids[:depth]] for depth in range(len(ids))]

    def writes(self, action: Tensor, layers: Layers) -> list[Write]:
        """An action, [phase, port, hidden], written to every branch that reaches each phase."""
        reached = [(phase, rows) for phase, rows in enumerate(self.phase_rows) if rows]
        return [write for phase, rows in reached for write in ports(action, layers, phase, rows)]

    def scores(self, logits: Tensor) -> Tensor:
        """Mean log-probabilities: [rows, vocabulary] -> float64 [candidates]."""
        normalisers = logits.float().logsumexp(dim=-1).cpu().double()
        picked = logits[self._rows, self._tokens].cpu().double() - normalisers[self._rows]
        return torch.segment_reduce(picked, "mean", lengths=self._lengths)


def ports(action: Tensor, layers: Layers, phase: int, rows: Sequence[int]) -> list[Write]:
    """The three writes of one phase."""
    return [Write(Site(layer), rows, action[phase, port]) for port, layer in enumerate(layers)]
