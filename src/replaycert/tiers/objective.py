"""What a target's probe measures: its rows, the slacks that their logits give, and gradients."""

from collections.abc import Sequence

import numpy as np
import scipy

from replaycert.abi.action import Array
from replaycert.certs.protocol import Precision, Protocol
from replaycert.certs.terms import Subject
from replaycert.engine.leads import lead_of, only
from replaycert.engine.probe import FRAME_SIZE, Frame, Query, Reading
from replaycert.engine.replay import replayed_tree
from replaycert.engine.rows import Floats, Gradient, Result
from replaycert.engine.state import State
from replaycert.errors import BadInput
from replaycert.lazy import cached_property
from replaycert.model.masks.token_bytes import Mask
from replaycert.tiers import logit_gradients
from replaycert.tiers.slacks import Slacks


class Objective:
    """Serves one tier, so that none of a tier's work can reach the next."""

    def __init__(self, state: State, subject: Subject, protocol: Protocol) -> None:
        self.state, self.subject, self.utility = state, subject, subject.utility(protocol)
        ends = self.utility.measures_ending
        self.tree = state.tree(subject.candidate_ids, subject.target_ids if ends else None)
        self._baselines = state.baselines(replayed_tree(state, subject, self.utility))
        self._last: dict[Precision, Result] = {}
        self._mixing: dict[Precision, Array] = {}
        """The slopes of the last reading's slacks: [slacks, candidates + steps]."""

    def answer(self, query: Query) -> Reading | Frame | Array:
        with np.errstate(all="ignore"):  # a finder may ask about any action
            match query.call:
                case "read":
                    return self._read(query.argument, query.precision)
                case "frame":
                    return self._frame(query.argument, query.precision)
                case "gradient":
                    return self._gradient(query.argument, query.precision)

    @cached_property
    def _steps(self) -> list[tuple[int, Mask]]:
        """For each step of decoding, its row and the tokens that are to lead there."""
        if not self.utility.decodes:
            return []
        target, tokens = self.subject.target_ids, self.state.engine.tokens
        steps = list(
            zip(self.tree.path(target), (only(t, tokens.vocabulary) for t in target), strict=True)
        )
        return [*steps, (-1, ~tokens.continuers(self.subject))] if self.tree.ending else steps

    @cached_property
    def _slacks(self) -> Slacks:
        return Slacks(self.utility, len(self._steps))

    def _read(self, action: Array, precision: Precision) -> Reading:
        self._last.pop(precision, None)
        baseline = self._baselines[precision]
        rows = self.state.rows(precision, self.tree, action.astype(np.float32), baseline.below)
        [self._last[precision]] = self.state.run(rows.but(differentiable=True))
        logits = self._last[precision].logits
        scores = self.state.scores(self.tree, logits)
        leads = np.array([lead_of(logits[row], wanted).size for row, wanted in self._steps])
        unsteered = np.array(baseline.scores)
        slacks, gates, self._mixing[precision] = self._slacks.read(scores, unsteered, leads)
        return Reading(scores, slacks, gates)

    def _gradient(self, weights: Array, precision: Precision) -> Array:
        if precision not in self._last or weights.shape[-1] != len(self._mixing[precision]):
            raise BadInput(
                f"a gradient needs a reading in {precision}, and a weight for each slack"
            )
        found = self._pull_back(np.atleast_2d(weights) @ self._mixing[precision], precision)
        return found if weights.ndim == 2 else found[0]

    def _pull_back(self, weights: Array, precision: Precision) -> Array:
        """For each row of weights on the scores and then the leads, [phase, port, hidden]."""
        result, listed, abi = self._last[precision], len(self.tree.candidates), self.state.abi
        chances, asked = logit_gradients.probabilities(result.logits), []
        for row in weights:
            of_logits = logit_gradients.of_scores(self.tree, chances, row[:listed])
            for weight, (at, wanted) in zip(row[listed:], self._steps, strict=False):
                if weight:
                    of_logits[at] += weight * logit_gradients.of_lead(
                        result.logits[at], wanted, at >= 0
                    )
            asked.append(Gradient(result, of_logits))
        found = np.zeros((len(weights), abi.phases * abi.ports, abi.hidden))
        for action, writes in zip(found, self.state.client.pull_back(*asked), strict=True):
            _sum_rows(writes, action)
        return found.reshape(len(weights), *abi.shape)

    def _frame(self, zero: Array, precision: Precision) -> Frame:
        state, reading, rivals = self.state, self._read(zero, precision), self.utility.shape.rivals
        basis = hadamard_basis(len(rivals) + 1)
        key = "frame", state.key, self.tree.candidates, precision
        of_list = state.memo.get(state.client, key, lambda: self._pull_back(basis, precision))
        # The narrowest `emits` steps join the frame with their own gradients.
        emits = np.flatnonzero(np.equal(reading.gates, "emits"))
        steps = emits[np.argsort(reading.slacks[emits])[:FRAME_SIZE]]
        picks = (steps[:, None] == np.arange(len(reading.slacks))).astype(np.float64)
        directions = np.concatenate([of_list, self._gradient(picks, precision)])
        list_mixing = self._mixing[precision][:, : basis.shape[1]] @ basis.T
        return Frame(reading, directions, np.hstack([list_mixing, picks.T]))


def hadamard_basis(size: int) -> Array:
    """min(8, size - 1) orthonormal zero-mean rows, from the first of a Hadamard matrix."""
    order = 1 << (size - 1).bit_length()
    columns = scipy.linalg.hadamard(order)[:size, : min(FRAME_SIZE + 1, size)]
    orthonormal, _ = np.linalg.qr(columns.astype(np.float64))
    return orthonormal.T[1:]  # the first is constant, so the rest sum to zero


def _sum_rows(writes: Sequence[Floats], action: Array) -> None:
    """A phase writes one value to every branch that reaches it. Later phases may reach none."""
    for value, rows in zip(action, writes, strict=False):
        value += rows.sum(axis=0)
