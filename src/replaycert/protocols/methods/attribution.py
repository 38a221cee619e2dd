"""Weighing the rival explanations of what steering gains, for `study offset` and `explain`."""

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import UNSET, UnsetType, field

from replaycert.protocols.methods.attribution_wire import SLACK
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Share

Mechanism = Literal["no_effect", "rejected", "narrowed", "supported"]
"""What is left of the claim that the model computes something new."""


class AttributionThresholds(Record, frozen=True):
    """Each of the first three is a share of what steering gains over the bare prompt."""

    explains: Share = 0.75
    """An explanation that reaches this accounts for the gain."""
    narrows: Share = 0.5
    """One that reaches this is left standing."""
    keeps: Share = 0.8
    """A set of live updates that reaches this keeps the effect."""
    tolerance: Share = 0.2
    """How far the rate on fresh cases may be from the sealed prediction."""
    gain: Share = 0.2
    """The share of cases that an offset must gain to have an effect."""


class Weighing(Record, frozen=True, kw_only=True):
    mechanism: Mechanism = field(name="verdict")
    explained_by: str | UnsetType | None = UNSET
    """The first explanation that accounts for the gain. Unset if there is no gain."""
    shares: dict[str, float] = field(name="explanations")
    """Each explanation's share of the gain."""
    standing: list[str]
    rejected: list[str]


def weigh(
    bare: float,
    steered: float,
    rivals: Mapping[str, float],
    thresholds: AttributionThresholds,
    *,
    without_computation: Sequence[str],
    least_gain: float = 0,
) -> Weighing:
    """Under the rivals in `without_computation`, nothing downstream computes the answer."""
    gain = steered - bare
    if gain <= 0 or gain < least_gain - SLACK:
        return Weighing(mechanism="no_effect", shares={}, standing=[], rejected=[])
    shares = {name: (value - bare) / gain for name, value in rivals.items()}
    standing = [name for name, share in shares.items() if share >= thresholds.narrows]
    pushes = [name for name in without_computation if shares[name] >= thresholds.explains]
    mechanism: Mechanism
    if pushes:
        mechanism = "rejected"
    elif standing:
        mechanism = "narrowed"
    else:
        mechanism = "supported"
    return Weighing(
        mechanism=mechanism,
        explained_by=pushes[0] if pushes else None,
        shares=shares,
        standing=standing,
        rejected=[name for name in shares if name not in standing],
    )
