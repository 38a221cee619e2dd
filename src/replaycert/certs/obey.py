"""The Utility of a rule: the model's own greedy reply keeps it, by the margin at every step."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from msgspec import field
from numpy.typing import NDArray

from replaycert.abi.abi import PAPER_POSITIONS
from replaycert.abi.action import Action, Array
from replaycert.certs.protocol import Protocol
from replaycert.certs.reply import Ending, Reply
from replaycert.certs.utility import Utility
from replaycert.errors import BadInput
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Amount, Count, Digest, Finite, Ids, Label, Limit, Positive

NUMBERS_AT_ONCE = 2**20


class RuleTerms(Record, frozen=True):
    """What is public of a run's rule. The rule itself stays in the subject."""

    masks: Label
    """The library that made the masks, and its version."""
    eos_ids: Ids = field(name="ends")
    max_tokens: Positive
    max_energy: Limit | None
    may_be_cut: bool
    """Whether it has no form, so that a reply may be cut off at `max_tokens`."""
    max_push: Amount | None = None
    """None before format version 3, which has the gate."""
    thinks: bool = False
    """Whether the reply may begin with reasoning, which has segments even under a form."""

    @property
    def has_segments(self) -> bool:
        return self.may_be_cut or self.thinks


class ReplyFacts(Record, frozen=True):
    """What is public of one trial's reply and action. Their bytes are checked against it."""

    digest: Digest
    ending: Ending
    steered: Count
    """How many steps of the reply were written to."""
    energy: Finite
    largest_write: Finite
    push: float = 0.0
    """The largest at any step, with what a step that missed would need."""

    @classmethod
    def of(cls, reply: Reply, action: Action) -> Self:
        """An action that is not finite has no size. It is given no leads, and fails `finite`."""
        values = action.values if action.is_finite else action.values[:0]
        energies = exact_energies(values)
        steered = [step for step in action.steps or () if step < len(reply.tokens)]
        largest = math.sqrt(energies.max(initial=0))
        push = max(reply.needed_push, reply.carried_push or 0.0, *reply.pushes)
        return cls(
            reply.digest, reply.ending, len(steered), math.fsum(energies.flat), largest, push
        )


def exact_energies(values: NDArray[np.float32]) -> Array:
    """Of each write. A running sum has one order, so every verifier gets the same bits."""
    parts = np.array_split(values, 1 + values.size // NUMBERS_AT_ONCE)
    sums = (np.square(part, dtype=np.float64).cumsum(axis=-1) for part in parts)
    return np.concatenate([each[..., -1:].copy() for each in sums])


class Obey:
    def __init__(self, protocol: Protocol, rule: RuleTerms) -> None:
        self.protocol = protocol
        self.rule = rule
        self.margin = protocol.gates.margin

    @staticmethod
    def require_valid(protocol: Protocol) -> None:
        if protocol.custom:
            raise BadInput(
                f"the Utility {protocol.custom.name} judges the scores of a target and its "
                "candidates, and takes no rule"
            )
        if not Utility.kind_of(protocol).decodes:
            raise BadInput(
                f"the protocol {protocol.name!r} selects from a list, and takes no rule. "
                "Use `default`"
            )
        if protocol.positions != PAPER_POSITIONS:
            raise BadInput(
                f"the protocol {protocol.name!r} sets `positions`, and takes no rule, whose writes "
                "go to the steps of its reply. Give a target"
            )

    @staticmethod
    def require_no_more(tokens: int) -> None:
        if tokens:
            raise BadInput("under a rule the whole reply is certified, so there is no `more`")

    def counted(self, tokens: int) -> int:
        """Of a reply's tokens, those that earn it energy. Before format version 3, none did."""
        return 0 if self.rule.max_push is None else tokens

    def most_energy(self, tokens: int) -> float:
        """For a reply of so many."""
        allowance = self.protocol.limits.energy_of_reply(self.counted(tokens))
        return min(allowance, self.rule.max_energy or math.inf)

    def is_within_limits(self, facts: ReplyFacts, tokens: int) -> bool:
        limits = self.protocol.limits
        allowance = limits.energy_of_reply(self.counted(tokens))
        return facts.largest_write <= limits.write and facts.energy <= allowance

    def is_clear(self, lead: float) -> bool:
        return lead >= self.margin and lead > 0

    def has_ended(self, ending: Ending) -> bool:
        is_cut = ending in ("stop", "limit")
        return ending in ("token", "newline") or (is_cut and self.rule.may_be_cut)

    def is_silenced(self, reply: Reply, action: Action) -> bool:
        """Whether a lone `never` was met by steering the reply to its end, which keeps any."""
        if not self.rule.may_be_cut or reply.ending in ("limit", "miss", "open"):
            return False
        if len(reply.tokens) - 1 not in (action.steps or ()):
            return False
        unwritten = reply.instead[-1]
        if unwritten == reply.tokens[-1]:
            return False
        ends_its_line = reply.ending == "newline" and b"\n" in unwritten.spelling
        return not (unwritten.id in self.rule.eos_ids or ends_its_line)

    def holds(self, facts: ReplyFacts, leads: Sequence[float]) -> bool:
        """The gate `obeys`, in one precision. The run audit certifies no reply that is open."""
        is_cheap = self.rule.max_energy is None or facts.energy <= self.rule.max_energy
        is_whole = self.has_ended(facts.ending) or facts.ending == "open"
        return is_cheap and is_whole and all(map(self.is_clear, leads))
