"""Format version 2 of a cohort: the records that differ from version 1's."""

from typing import Annotated

from msgspec import Meta

from replaycert.protocols.cohort import wire
from replaycert.wire import v1, v2


class CriteriaV2(wire.CriteriaV1, frozen=True):
    target_energy_p99: v1.Amount | None


class ArmV2(wire.ArmV1, frozen=True):
    protocol: v2.ProtocolV2


CohortPlanV2 = v2.plan(
    wire.CohortPlanV1,
    arms=Annotated[tuple[ArmV2, ...], Meta(min_length=1, max_length=wire.MAX_ARMS)],
    criteria=CriteriaV2,
)
