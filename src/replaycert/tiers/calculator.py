"""Answers to probe queries: scores, slacks and their gradients from one pass over a tree."""

from collections.abc import Mapping, MutableMapping
from typing import NamedTuple

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from replaycert.abi.action import Array
from replaycert.certs.context import Ids, Subject
from replaycert.certs.gates import Gate
from replaycert.certs.protocol import Precision, Protocol
from replaycert.engine.forward import Branching, Network, forward
from replaycert.engine.probe import Frame, Query, Reading
from replaycert.engine.replay import ending_lead, token_lead
from replaycert.engine.state import LISTS_KEPT, State
from replaycert.errors import BadInput

FRAME_SIZE = 8

Pullbacks = MutableMapping[tuple[Precision, tuple[Ids, ...]], Array]
"""The K=8 frames of one state, by precision and list."""


class _Graph(NamedTuple):
    action: Tensor
    scores: Tensor
    slacks: Tensor


class Calculator:
    """Serves one tier, so that none of a tier's work can reach the next."""

    def __init__(
        self,
        state: State,
        subject: Subject,
        protocol: Protocol,
        shadows: Mapping[Precision, Network],
        pullbacks: Pullbacks,
    ) -> None:
        self._state, self._subject, self._protocol = state, subject, protocol
        self._shadows, self._pullbacks = shadows, pullbacks
        self._graphs: dict[Precision, _Graph] = {}
        self._tree = state.tree(subject.candidate_ids)
        self._ids, self._branching = self._tree.ids, self._tree.branching
        self._emits = protocol.utility == "emit"
        self._continuers = None
        if self._emits and protocol.answer_must_end:
            self._continuers = state.pair.tokens.continuers(subject)
            self._add_ending_row()
        listed = np.eye(len(subject.candidate_ids))
        target = subject.cell.target_index
        self._contrasts = listed[target] - np.delete(listed, target, axis=0)  # [rivals, candidates]

    def answer(self, query: Query) -> Reading | Frame | Array:
        with torch.enable_grad():
            match query.call:
                case "read":
                    return self._read(query.argument, query.precision)
                case "gradient":
                    return self._gradient(query.argument, query.precision)
                case "frame":
                    return self._frame(query.argument, query.precision)

    def _add_ending_row(self) -> None:
        """The step after the target gets its own row, because no phase may write to it."""
        target, (depths, sees) = self._subject.target_ids, self._branching
        sees = torch.block_diag(sees, sees.new_ones(1, 1))
        sees[-1] |= sees[self._tree.path(target)[-1]]
        self._ids = [*self._ids, target[-1]]
        self._branching = Branching(torch.cat([depths, torch.tensor([len(target)])]), sees)

    def _read(self, values: Array, precision: Precision) -> Reading:
        state = self._state
        self._graphs.pop(precision, None)
        action = torch.tensor(values, dtype=torch.float32, device=state.pair.device)
        logits = forward(
            self._shadows[precision],
            [self._ids],
            past=state.snapshots[precision],
            branching=self._branching,
            writes=self._tree.writes(action.requires_grad_(), state.layers),
        ).logits[0]
        scores = self._tree.scores(logits)
        by_gate = self._slacks(logits, scores, precision)
        slacks = torch.cat(list(by_gate.values()))
        self._graphs[precision] = _Graph(action, scores, slacks)
        gates = tuple(gate for gate, part in by_gate.items() for _ in range(len(part)))
        return Reading(scores.detach().numpy().copy(), slacks.detach().numpy().copy(), gates)

    def _slacks(self, logits: Tensor, scores: Tensor, precision: Precision) -> dict[Gate, Tensor]:
        threshold, target = self._protocol.gates, self._subject.target_ids
        baseline = self._state.baseline(precision, self._subject.candidate_ids)
        effects = scores - torch.tensor(baseline.scores, dtype=torch.float64)
        contrasts = torch.from_numpy(self._contrasts)
        slacks: dict[Gate, Tensor] = {
            "margin": contrasts @ scores - threshold.margin,
            "effect_peak": contrasts @ effects - threshold.effect_peak,
        }
        if self._emits:
            rows = logits[self._tree.path(target)]
            leads = [token_lead(row, token) for row, token in zip(rows, target, strict=True)]
            if self._continuers is not None:
                leads.append(ending_lead(logits[-1], self._continuers))
            slacks["emits"] = torch.stack(leads).cpu().double() - threshold.emits
        return slacks

    def _gradient(self, weights: Array, precision: Precision) -> Array:
        graph = self._graphs.get(precision)
        if graph is None or weights.shape[-1] != len(graph.slacks):
            raise BadInput(
                f"a gradient needs a reading in {precision}, and a weight for each slack"
            )
        gradients = _pull_back(graph.slacks, graph.action, np.atleast_2d(weights))
        return gradients if weights.ndim == 2 else gradients[0]

    def _frame(self, zero: Array, precision: Precision) -> Frame:
        reading = self._read(zero, precision)
        graph = self._graphs[precision]
        rivals, listed = self._contrasts.shape
        basis = hadamard_basis(listed)
        key = precision, self._subject.candidate_ids
        if key not in self._pullbacks:
            if len(self._pullbacks) == LISTS_KEPT:
                del self._pullbacks[next(iter(self._pullbacks))]
            self._pullbacks[key] = _pull_back(graph.scores, graph.action, basis)
        # The narrowest `emits` steps join the frame with their exact gradients.
        steps = 2 * rivals + np.argsort(reading.slacks[2 * rivals :])[:FRAME_SIZE]
        picks = (steps[:, None] == np.arange(len(reading.slacks))).astype(np.float64)
        list_mixing = np.zeros((len(reading.slacks), len(basis)))
        list_mixing[: 2 * rivals] = np.tile(self._contrasts @ basis.T, (2, 1))
        directions = self._pullbacks[key], _pull_back(graph.slacks, graph.action, picks)
        return Frame(reading, np.concatenate(directions), np.hstack([list_mixing, picks.T]))


def hadamard_basis(size: int) -> Array:
    """min(8, size - 1) orthonormal zero-mean rows, from the first of a Hadamard matrix."""
    order = 1 << (size - 1).bit_length()
    columns = scipy.linalg.hadamard(order)[:size, : min(FRAME_SIZE + 1, size)]
    orthonormal, _ = np.linalg.qr(columns.astype(np.float64))
    return orthonormal.T[1:]  # the first is constant, so the rest sum to zero


def _pull_back(outputs: Tensor, action: Tensor, weights: Array) -> Array:
    """[k, outputs] -> [k, phase, port, hidden]"""
    gradients = np.empty((len(weights), *action.shape))
    for row, cotangent in enumerate(torch.from_numpy(np.ascontiguousarray(weights))):
        [gradient] = torch.autograd.grad(outputs, action, cotangent, retain_graph=True)
        gradients[row] = gradient.cpu().numpy()
    return gradients
