"""What a study seals and what it observes."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from replaycert.certs.cell import Cell, Label
from replaycert.certs.context import Environment, ModelIdentity
from replaycert.certs.encoding import Count, Digest, Record
from replaycert.certs.events import Measurement
from replaycert.certs.protocol import Protocol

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


def spell(criteria: Record) -> str:
    settings = msgspec.structs.asdict(criteria).items()
    return ", ".join(f"{name} {value}" for name, value in settings if value is not None)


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


class Inputs(Record, frozen=True):
    """The next stretch of a study's cells. It is salted like a subject."""

    salt: Digest
    cells: tuple[Cell, ...]


class Sitting(Record, frozen=True, tag="sitting", tag_field="kind"):
    """One stretch of work, with each worker's weights as they were loaded and as they ended."""

    runs: Count
    seconds: Amount
    weights: tuple[tuple[Digest, Digest], ...]


class WorkerLost(Record, frozen=True, tag="worker_lost", tag_field="kind"):
    items: tuple[Count, ...]
    """What it had been given and had not finished."""


class Isolation(Record, frozen=True):
    """What was measured around one use of a snapshot, as around a run's trial."""

    original: Digest
    before: Measurement
    after: Measurement
    rng_before: Digest
    rng_after: Digest
    misfired: Count
    """How many writes were not applied exactly once."""


class Step(Record, frozen=True, tag="step", tag_field="kind"):
    """One step of a procedure. `ask` and `found` are records of its own, encoded."""

    ask: bytes
    found: bytes | None
    """None if a number was not finite."""
    model: ModelIdentity
    environment: Environment
    passes: tuple[Isolation, ...]


Observed = Sitting | WorkerLost | Step

INPUTS = msgspec.msgpack.Decoder(Inputs)
OBSERVED: msgspec.msgpack.Decoder[Observed] = msgspec.msgpack.Decoder(Observed)
