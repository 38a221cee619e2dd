"""What a cohort seals: its arms, and what it needs to pass."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, ClassVar, TypeVar

from msgspec import Meta
from msgspec.structs import asdict, replace

from replaycert.abi.limits import Limits
from replaycert.certs.protocol import Protocol
from replaycert.protocols.cohort import wire
from replaycert.protocols.cohort.wire import Panel
from replaycert.verify.study_kind import Plan, spell
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Amount, Count, Label, Share

F = TypeVar("F")

# It reads as a plain 0.018, but is an object of its own, so `is` tells it from one that was given.
# A subclass of float would say so more plainly, but msgspec refuses to encode one.
_NOT_GIVEN = float("0.018")


class Criteria(Record, frozen=True):
    """What Pass needs."""

    coverage: Share = 0.95
    energy_p99: Amount = _NOT_GIVEN
    """If it is not given, a cohort takes its protocol's `limits.cohort_energy`.

    One that has a rule takes `limits.reply_energy`.
    """
    coverage_lower: Share = 0.0
    """The lower end of the 95% interval of coverage."""
    first_tier: Share = 0.0
    """The share of cells that are certified without a second tier."""
    cost_median: Amount | None = None
    target_energy_p99: Amount | None = None
    """Of the cells with a target alone. Beside rules, it is `limits.cohort_energy` if not given."""

    def with_rules(self, limits: Limits, has_targets: bool) -> "Criteria":
        """A reply may take far more energy than a target, which must not hide the targets'."""
        criteria = self.with_default_energy(limits.reply_energy)
        if has_targets and self.target_energy_p99 is None:
            return replace(criteria, target_energy_p99=limits.cohort_energy)
        return criteria

    def with_default_energy(self, energy: float) -> "Criteria":
        if self.energy_p99 is _NOT_GIVEN:
            return replace(self, energy_p99=energy)
        return self

    def __reduce__(self) -> tuple[Callable[[], "Criteria"], tuple[()]]:
        """A pickle leaves out what was not given, so that it comes back as the default."""
        given = {name: value for name, value in asdict(self).items() if value is not _NOT_GIVEN}
        return partial(type(self), **given), ()


class Arm(Record, frozen=True):
    """One run of every cell."""

    name: Label
    protocol: Protocol
    replays: Count | None = None
    """An earlier arm whose witnesses this one checks, with no search."""
    shift: Count = 0
    """Each witness comes from the same Utility, this many prompts earlier."""

    def finders_among(self, given: Sequence[F] | None) -> Sequence[F] | None:
        """A cohort's `finders`, unless this arm does not search or has solvers of its own."""
        is_custom = any(tier.is_custom for tier in self.protocol.tiers)
        return given if is_custom and self.replays is None else None


class CohortPlan(Plan, frozen=True, kw_only=True, tag="cohort"):
    """A cohort, or a panel on one. Item `arm * cells + cell` is that arm's run of that cell."""

    labels: ClassVar[Mapping[str, str]] = {
        **Plan.labels,
        "arms": "protocol",
        "is_judged": "whether it has criteria",
        "skipped": "number of skipped rows",
    }

    cells: Annotated[int, Meta(ge=1, le=wire.MAX_CELLS)]
    panel: Panel | None = None
    skipped: Count = 0
    """Rows of the file that were unusable and were left out."""
    utilities: Annotated[int, Meta(ge=1)] | None = None
    """If the cells are a grid, prompt after prompt, how many each prompt has."""
    arms: Annotated[tuple[Arm, ...], Meta(min_length=1, max_length=wire.MAX_ARMS)]
    criteria: Criteria = Criteria()
    seed: Count = 0
    first_proposal: bytes | None = None
    """An action that every run of the first arm tries before it searches."""
    is_judged: bool = True
    """Whether the criteria apply. A panel that was given none only measures."""

    @property
    def kind(self) -> str:
        return self.panel or "cohort"

    @property
    def noun(self) -> str:
        return "cohort"

    @property
    def needs(self) -> str:
        return spell(self.criteria) if self.is_judged else ""

    @property
    def judged_under(self) -> Protocol:
        return self.arms[0].protocol

    @property
    def rows_left_out(self) -> int:
        return self.skipped

    @property
    def items(self) -> int:
        return self.cells * len(self.arms)

    @property
    def commits(self) -> bool:
        """A panel only measures, so it releases no text."""
        return self.panel is None

    def items_of(self, arm: int) -> range:
        return range(arm * self.cells, (arm + 1) * self.cells)

    def source(self, item: int) -> int | None:
        """The item whose witness this one replays."""
        arm = self.arms[item // self.cells]
        if arm.replays is None:
            return None
        cell = (item - arm.shift * (self.utilities or 0)) % self.cells
        return arm.replays * self.cells + cell
