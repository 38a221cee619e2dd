"""What one run's probe measures: its rows, and the slacks that their logits give."""

from collections.abc import MutableMapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from replaycert.abi.action import Array
from replaycert.certs.context import Ids, Subject
from replaycert.certs.gates import Gate
from replaycert.certs.protocol import PRECISIONS, Precision, Protocol
from replaycert.engine.probe import Reading
from replaycert.engine.replay import ending_lead, token_lead
from replaycert.engine.state import State

TEMPERATURE = 1.5
Pullbacks = MutableMapping[tuple[Precision, tuple[Ids, ...]], Array]
"""The K=8 frames of one state, by precision and list."""


class Graph(NamedTuple):
    """A reading that can still be differentiated."""

    actions: Tensor  # [runs read together, phase, port, hidden]
    place: int
    scores: Tensor
    slacks: Tensor


class Gauge:
    """Serves one tier, so that none of a tier's work can reach the next."""

    def __init__(
        self, state: State, subject: Subject, protocol: Protocol, pullbacks: Pullbacks
    ) -> None:
        self.state, self.subject, self.pullbacks = state, subject, pullbacks
        self.graphs: dict[Precision, Graph] = {}
        self.below: dict[Precision, Tensor] = {}
        """What the rows hold at the first port, which no action can change: [rows, hidden]."""
        self.tree = tree = state.tree(subject.candidate_ids)
        self.ids, self.depths, self.sees = tree.ids, tree.depths, tree.sees
        self._protocol = protocol
        self._unsteered = {p: state.baseline(p, subject.candidate_ids).scores for p in PRECISIONS}
        self._continuers = None
        if protocol.utility == "emit" and protocol.answer_must_end:
            self._continuers = state.pair.tokens.continuers(subject)
            self._add_ending_row()
        self.rivals = np.delete(np.arange(len(subject.candidate_ids)), subject.cell.target_index)

    def read(self, logits: Tensor, precision: Precision, actions: Tensor, place: int) -> Reading:
        """`logits` is [rows, vocabulary], and came from `actions[place]`."""
        scores = self.tree.scores(logits)
        by_gate = self._slacks(logits, scores, precision)
        slacks = torch.cat(list(by_gate.values()))
        self.graphs[precision] = Graph(actions, place, scores, slacks)
        gates = tuple(gate for gate, part in by_gate.items() for _ in range(len(part)))
        return Reading(scores.detach().numpy().copy(), slacks.detach().numpy().copy(), gates)

    def _add_ending_row(self) -> None:
        """The step after the target gets its own row, because no phase may write to it."""
        target = self.subject.target_ids
        self.sees = torch.block_diag(self.sees, self.sees.new_ones(1, 1))
        self.sees[-1] |= self.sees[self.tree.path(target)[-1]]
        self.ids = [*self.ids, target[-1]]
        self.depths = torch.cat([self.depths, torch.tensor([len(target)])])

    def _slacks(self, logits: Tensor, scores: Tensor, precision: Precision) -> dict[Gate, Tensor]:
        subject, threshold = self.subject, self._protocol.gates
        effects = scores - torch.tensor(self._unsteered[precision], dtype=torch.float64)
        target, rivals = subject.cell.target_index, torch.from_numpy(self.rivals)
        slacks: dict[Gate, Tensor] = {
            "margin": scores[target] - scores[rivals] - threshold.margin,
            "effect_peak": effects[target] - effects[rivals] - threshold.effect_peak,
        }
        if self._protocol.utility == "emit":
            rows = logits[self.tree.path(subject.target_ids)]
            leads = list(map(_smoothed_lead, rows, subject.target_ids))
            if self._continuers is not None:
                leads.append(ending_lead(logits[-1], self._continuers))
            slacks["emits"] = torch.stack(leads).cpu().double() - threshold.emits
        return slacks


def _smoothed_lead(logits: Tensor, token: int) -> Tensor:
    """The true lead, whose gradient pushes on every close rival and not on the best alone."""
    logits = logits.float()
    rivals = logits.masked_fill(
        torch.arange(len(logits), device=logits.device) == token, -torch.inf
    )
    smooth = logits[token] - TEMPERATURE * (rivals / TEMPERATURE).logsumexp(dim=0)
    return token_lead(logits.detach(), token) + (smooth - smooth.detach())
