"""What one run's probe measures: its rows, and the slacks that their logits give."""

from collections.abc import MutableMapping
from typing import NamedTuple

import torch
from torch import Tensor

from replaycert.abi.action import Array
from replaycert.certs.protocol import PRECISIONS, Precision, Protocol
from replaycert.certs.terms import Subject
from replaycert.certs.utility import Observed
from replaycert.engine.probe import Reading
from replaycert.engine.replay import ending_lead, replayed_tree, token_lead
from replaycert.engine.state import State
from replaycert.engine.tree import Tree
from replaycert.wire.v1 import Ids

TEMPERATURE = 1.5
Frames = MutableMapping[tuple[Precision, tuple[Ids, ...]], Array]
"""The K=8 frames of one state, by precision and list."""


class Graph(NamedTuple):
    """A reading that can still be differentiated."""

    actions: Tensor  # [runs read together, phase, port, hidden]
    place: int
    scores: Tensor
    slacks: Tensor


class Objective:
    """Serves one tier, so that none of a tier's work can reach the next."""

    def __init__(self, state: State, subject: Subject, protocol: Protocol, frames: Frames) -> None:
        self.state = state
        self.subject = subject
        self.utility = subject.utility(protocol)
        self.frames = frames
        self.graphs: dict[Precision, Graph] = {}
        ends = self.utility.measures_ending
        self.tree = state.tree(subject.candidate_ids, subject.target_ids if ends else None)
        replayed = replayed_tree(state, subject, self.utility)
        baselines = {precision: state.baseline(precision, replayed) for precision in PRECISIONS}
        self._unsteered = {precision: each.scores for precision, each in baselines.items()}
        self._continuers = state.pair.tokens.continuers(subject) if ends else None
        self.below = {p: state.rows_below(p, each.below) for p, each in baselines.items()}
        """What the rows hold at the first port, once that is known: [rows, hidden]."""

    def read(self, logits: Tensor, precision: Precision, actions: Tensor, place: int) -> Reading:
        """`logits` is [rows, vocabulary], and came from `actions[place]`."""
        scores = self.tree.scores(logits, self.state.pair.networks[precision])
        unsteered = torch.tensor(self._unsteered[precision], dtype=torch.float64)
        conditions = self.utility.conditions(Observed(scores, unsteered, self._steps(logits)))
        searched = [each for each in conditions if each.gate != "top1"]  # `margin` implies it
        slacks = torch.cat([each.leads - each.threshold for each in searched])
        self.graphs[precision] = Graph(actions, place, scores, slacks)
        gates = tuple(each.gate for each in searched for _ in range(len(each.leads)))
        return Reading(scores.detach().numpy().copy(), slacks.detach().numpy().copy(), gates)

    def _steps(self, logits: Tensor) -> Tensor:
        if not self.utility.decodes:
            return torch.zeros(0)
        return decoding_leads(logits, self.tree, self.subject.target_ids, self._continuers)


def decoding_leads(logits: Tensor, tree: Tree, target: Ids, continuers: Tensor | None) -> Tensor:
    """Each target token's lead, and with `continuers` the ending's, from the tree's logits."""
    leads = list(map(_smoothed_lead, logits[tree.path(target)], target))
    if continuers is not None:
        leads.append(ending_lead(logits[-1], continuers))
    return torch.stack(leads).cpu().double()


def _smoothed_lead(logits: Tensor, token: int) -> Tensor:
    """The true lead, whose gradient pushes on every close rival and not on the best alone."""
    logits = logits.float()
    is_token = torch.arange(len(logits), device=logits.device) == token
    rivals = logits.masked_fill(is_token, -torch.inf)
    smooth = logits[token] - TEMPERATURE * (rivals / TEMPERATURE).logsumexp(dim=0)
    return token_lead(logits.detach(), token) + (smooth - smooth.detach())
