"""Format version 1 of a cohort. It is released, so nothing here may change."""

from typing import Annotated, Literal

from msgspec import Meta

from replaycert.wire import v1

MAX_CELLS = 1_000_000
MAX_ARMS = 257

# What a verdict rests on
PASSES_IN_A_REPLAY = 2
"""Cost is counted in paired replays. A pass, forward or backward, is half of one."""
FRAME_SIZE = 8
"""The most directions that a frame is charged for: once for its list, and once for its steps."""
ENERGY_PER_MILLE = 990

# The panels' arms
RESTARTS = 8
RESTART_BUDGET = 97
REDISCOVERIES = 3
SHORT_BUDGET = 32
FULL_BUDGET = 388

Panel = Literal["restarts", "transfer", "rediscovery", "proposals", "cascade"]


class CriteriaV1(v1.Stored, frozen=True):
    coverage: v1.Share
    energy_p99: v1.Amount
    coverage_lower: v1.Share
    first_tier: v1.Share
    cost_median: v1.Amount | None


class ArmV1(v1.Stored, frozen=True):
    name: v1.Label
    protocol: v1.ProtocolV1
    replays: v1.Count | None
    shift: v1.Count


class CohortPlanV1(v1.PlanV1, frozen=True, tag="cohort"):
    panel: Panel | None
    model: str
    cells: Annotated[int, Meta(ge=1, le=MAX_CELLS)]
    skipped: v1.Count
    utilities: Annotated[int, Meta(ge=1)] | None
    arms: Annotated[tuple[ArmV1, ...], Meta(min_length=1, max_length=MAX_ARMS)]
    criteria: CriteriaV1
    seed: v1.Count
    first_proposal: bytes | None

    def __post_init__(self) -> None:
        for index, arm in enumerate(self.arms):
            if arm.replays and arm.replays >= index:
                raise ValueError("an arm can replay only an earlier one")
        if self.arms[0].replays is not None or self.cells % (self.utilities or 1):
            raise ValueError("the first arm must search, and the cells must fill the grid")
