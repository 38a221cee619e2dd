"""Format version 2 of a cohort: the records that differ from version 1's."""

from typing import Annotated

from msgspec import Meta

from replaycert.protocols.cohort import wire
from replaycert.wire import v1, v2


class Criteria(wire.Criteria, frozen=True):
    target_energy_p99: v1.Amount | None


class Arm(wire.Arm, frozen=True):
    protocol: v2.ProtocolV2


Plan = v2.plan(
    wire.Plan,
    arms=Annotated[tuple[Arm, ...], Meta(min_length=1, max_length=wire.MAX_ARMS)],
    criteria=Criteria,
)
