"""Format version 1 of `explain`: its plan, its steps, and what its verdict rests on.

It is released, so nothing here may change.
"""

from typing import ClassVar, NamedTuple

import numpy as np
from msgspec import field
from msgspec.structs import replace

from replaycert.abi.action import Array
from replaycert.certs.protocol import Protocol, Tier
from replaycert.protocols.frame.request_wire import MeasurementRequest, TableRequest
from replaycert.protocols.frame.trial import StudyTrial
from replaycert.protocols.methods.attribution_wire import Controls, Depth, StoredThresholds, Updates
from replaycert.wire import v1, v2
from replaycert.wire.codec import Codec
from replaycert.wire.encoding import Record

AS_CHEAP = 1.5
"""Another target is as cheap if it needs no more than this many times the energy."""
WITHOUT_COMPUTATION = "direct", "random"
"""Explanations under which nothing downstream computes the answer."""

SEARCH_TIER = Tier(finder="short-solve", budget=32, sees="serving")
SEARCH_SHRINK = 16
SEARCH_PROPOSALS = 8
SHIPPED_NAMES = "default", "paper"


def search_protocol(protocol: Protocol) -> Protocol:
    """What each target's least energy is sought under, given the run's protocol.

    A user's own finder cannot be named, and one search must serve every target alike. Each stored
    trial must be under exactly this, so it owes nothing to `extend` or `for_least_energy`.
    """
    name = protocol.name
    if name in SHIPPED_NAMES:
        name += "-modified"
    search = replace(protocol, name=name, tiers=(SEARCH_TIER,), accept_unsteered=True)
    if search.shrink:
        return search
    return replace(
        search,
        name=f"{name[:180]}-least-energy",
        shrink=SEARCH_SHRINK,
        proposals=max(search.proposals, SEARCH_PROPOSALS),
    )


class ExplainPlanV1(v1.StepPlanV1, frozen=True, tag="explain"):
    run_id: v1.Id
    action: bytes
    protocol: v1.ProtocolV1
    layers: tuple[int, int, int]
    depth: Depth
    controls: Controls
    rule: StoredThresholds
    seed: v1.Count

    def __post_init__(self) -> None:
        check_blocks(self.layers[0], self.depth)


def check_blocks(first: int, depth: int) -> None:
    if not 0 <= first < depth:
        raise ValueError("the port layers do not fit the model")


class Varied(NamedTuple):
    """The columns of `Vary`'s table."""

    bare: float
    steered: float
    ablated: Array  # [phase, port], without that write
    random: Array  # [controls]


class Vary(TableRequest, frozen=True, tag="vary"):
    """The target's narrowest lead: bare, steered, without each write, and under each control."""

    controls: int

    @property
    def shape(self) -> tuple[int, int]:
        return 1, 2 + v1.PHASES * v1.PORTS + self.controls

    def read(self, found: bytes, version: int) -> Varied:
        [row] = super().read(found, version)
        ablated, random = np.split(row[2:], [v1.PHASES * v1.PORTS])
        return Varied(float(row[0]), float(row[1]), ablated.reshape(v1.PHASES, v1.PORTS), random)


class FreezeUpdates(TableRequest, frozen=True, tag="still"):
    """The narrowest lead when steered, with each set of updates frozen."""

    frozen: tuple[Updates, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return 1, len(self.frozen)

    def read(self, found: bytes, version: int) -> list[float]:
        leads: list[float] = super().read(found, version)[0].tolist()
        return leads


class StoredReached(v1.Stored, frozen=True):
    action: bytes
    tried: v1.StudyTrialV1


class StoredReachedV2(v1.Stored, frozen=True):
    action: bytes
    tried: v2.StudyTrialV2


class Reached(Record, frozen=True):
    """The live form of `StoredReached`."""

    action: bytes
    """The last that the search proposed, or the zero action."""
    trial: StudyTrial = field(name="tried")


REACHED = Codec[Reached](Reached, {1: StoredReached, 2: StoredReachedV2})


class Reach(MeasurementRequest, frozen=True, tag="reach"):
    """Search for a cell's least energy."""

    measures: ClassVar[bool] = True
    cell: int

    def read(self, found: bytes, version: int) -> Reached:
        return REACHED.read(found, version)

    def trials(self, read: Reached) -> list[StudyTrial]:
        return [read.trial]

    def trials_by_cell(self, read: Reached) -> dict[int, list[StudyTrial]]:
        return {self.cell: [read.trial]}
