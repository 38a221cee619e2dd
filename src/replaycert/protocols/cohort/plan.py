"""What a study seals and what it observes."""

from typing import Annotated, Literal

from msgspec import Meta

from replaycert.certs.protocol import Protocol
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Count, Label

MAX_CELLS = 1_000_000
MAX_ARMS = 257

Share = Annotated[float, Meta(ge=0, le=1)]
Amount = Annotated[float, Meta(ge=0, le=1e12)]
Panel = Literal["restarts", "transfer", "rediscovery", "proposals", "cascade"]


class Criteria(Record, frozen=True):
    """What Pass needs."""

    coverage: Share = 0.95
    energy_p99: Amount = 0.018
    coverage_lower: Share = 0.0
    """The lower bootstrap bound of coverage."""
    first_tier: Share = 0.0
    """The share of cells that are certified without a second tier."""
    cost_median: Amount | None = None


class Arm(Record, frozen=True):
    """One run of every cell."""

    name: Label
    protocol: Protocol
    replays: Count | None = None
    """An earlier arm whose witnesses this one checks, with no search."""
    shift: Count = 0
    """Each witness comes from the same Utility, this many contexts earlier."""


class Plan(Record, frozen=True, kw_only=True, tag="cohort", tag_field="kind"):
    """A cohort, or a panel on one. Item `arm * cells + cell` is that arm's run of that cell."""

    version: Literal[1] = 1
    panel: Panel | None = None
    model: str
    cells: Annotated[int, Meta(ge=1, le=MAX_CELLS)]
    skipped: Count = 0
    """Rows of the file that were unusable and were left out."""
    utilities: Annotated[int, Meta(ge=1)] | None = None
    """If the cells are a grid, context after context, how many each context has."""
    arms: Annotated[tuple[Arm, ...], Meta(min_length=1, max_length=MAX_ARMS)]
    criteria: Criteria = Criteria()
    seed: Count = 0
    first_proposal: bytes | None = None
    """An action that every run of the first arm tries before it searches."""

    def __post_init__(self) -> None:
        if any((arm.replays or 0) >= max(1, i) for i, arm in enumerate(self.arms)):
            raise ValueError("an arm can replay only an earlier one")
        if self.arms[0].replays is not None or self.cells % (self.utilities or 1):
            raise ValueError("the first arm must search, and the cells must fill the grid")

    @property
    def items(self) -> int:
        return self.cells * len(self.arms)

    @property
    def needs(self) -> str:
        return spell(self.criteria)

    @property
    def commits(self) -> bool:
        """A panel only measures, so it releases no text."""
        return self.panel is None

    def source(self, item: int) -> int | None:
        """The item whose witness this one replays."""
        arm = self.arms[item // self.cells]
        if arm.replays is None:
            return None
        return arm.replays * self.cells + (item - arm.shift * (self.utilities or 0)) % self.cells
