"""Format version 3 of a cohort, whose plan says whether its criteria are applied.

It is released, so nothing here may change.
"""

from typing import Annotated

from msgspec import Meta

from replaycert.protocols.cohort import wire, wire_v2
from replaycert.wire import v3


class ArmV3(wire_v2.ArmV2, frozen=True):
    protocol: v3.ProtocolV3


CohortPlanV3 = v3.renumbered(
    wire_v2.CohortPlanV2,
    arms=Annotated[tuple[ArmV3, ...], Meta(min_length=1, max_length=wire.MAX_ARMS)],
    is_judged=bool,
)
