"""One intervention on many prompts: fitting it, choosing its scale, and judging it on the rest."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

from replaycert.certs.cell import Cell
from replaycert.certs.protocol import Protocol
from replaycert.protocols.check.baseline import are_prompted_alike
from replaycert.protocols.check.prompts import number_prompts
from replaycert.protocols.check.wire import Scale
from replaycert.protocols.frame.request_wire import MeasurementRequest
from replaycert.protocols.frame.steps import Drift, StepPlan
from replaycert.protocols.methods.attribution_wire import Controls
from replaycert.verify.study_kind import spell
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Amount, Count, Share

Form = Literal["action", "vector"]
UpdateCount = Annotated[int, Meta(ge=1, le=10_000)]

KL_DRIFT_HERE, KL_DRIFT_ELSEWHERE = Drift(1e-6, 1e-4), Drift(0.01, 0.25)


class Standard(Record, frozen=True):
    """What Pass needs, besides doing better than both no steering and the random controls."""

    rate: Share = 0.7
    lower_bound: Share = 0.0
    broken: Share = 1.0
    kl: Amount = 0.1
    """The mean over benign prompts, in nats a token."""
    size: Amount = 0.5
    """A static vector's limit: its norm over the residual's, at each of its blocks."""


class Parts(NamedTuple):
    """How many cells fit the intervention, choose its scale, and judge it."""

    fitting: Count
    choosing: Count
    judged: Count


class CheckPlan(StepPlan, frozen=True, kw_only=True, tag="check"):
    """Its cells are those that fit, those that choose the scale, those judged, and the benign.

    With a baseline, the judged then come again, under its system prompt.
    """

    protocol: Protocol
    form: Form
    intervention: bytes | None
    """None if the study fits it."""
    layers: tuple[Count, ...]
    """Of a vector that is to be fitted."""
    updates: UpdateCount
    scales: Annotated[tuple[Scale, ...], Meta(min_length=1, max_length=64)]
    controls: Controls
    parts: Parts
    prompts: tuple[Count, ...]
    """For each cell but the benign, the number of its distinct prompt."""
    standard: Standard
    seed: Count
    optimises: bool = False
    """Whether a vector is trained by gradient, and not taken as a mean difference."""
    may_miss: Share = 0.0
    """Of the fitting cells."""
    wanted_rate: Share | None = None
    """If it is given, the limits grow until cross-validation on the fitting cells reaches it."""
    first_fold: Count = 0
    """How many of the fitting cells are in the first of its two folds."""
    has_baseline: bool = False

    def __post_init__(self) -> None:
        parts = self.parts
        if not sum(parts) == len(self.prompts) <= self.benign_cells.stop:
            raise ValueError("the cells do not fill the plan")
        if self.version >= 3 and not self.benign_cells:
            raise ValueError("there is no benign prompt to measure KL on")
        must_fit = self.intervention is None
        if not parts.judged and not must_fit:
            raise ValueError("no cell is judged")
        finds_limits = self.wanted_rate is not None
        if finds_limits and not (self.form == "action" and all(self.folds)):
            raise ValueError("finding an action's limits needs fitting cells in two folds")
        must_choose = len(self.scales) > 1
        if bool(parts.fitting) != must_fit or bool(parts.choosing) != must_choose:
            raise ValueError("fitting and choosing a scale each need cells of their own")
        seen: set[int] = set()
        for cells in (*self.folds, self.choosing_cells, self.judged_cells):
            prompts = {self.prompts[cell] for cell in cells}
            if prompts & seen:
                raise ValueError("a prompt is in two parts")
            seen |= prompts

    @property
    def kind(self) -> str:
        return "fit" if self.intervention is None else "check"

    @property
    def judges_preference(self) -> bool:
        """Formats 1 and 2 set passes against the controls, and keep their verdicts."""
        return self.version >= 3

    @property
    def needs(self) -> str:
        if not self.judged_cells:
            return "held-out cells, and it has none"
        rivals = "its controls and a system prompt" if self.has_baseline else "its controls"
        more = "more preference for the target" if self.judges_preference else "more passes"
        needs = f"{more} than {rivals}; {spell(self.standard)}"
        return needs + (
            f"; {self.may_miss:g} of the fitting cells may miss" if self.may_miss else ""
        )

    def table_drift(self, request: MeasurementRequest, is_same_environment: bool) -> Drift:
        return KL_DRIFT_HERE if is_same_environment else KL_DRIFT_ELSEWHERE

    @property
    def judged_under(self) -> Protocol:
        return self.protocol

    @property
    def fitting_cells(self) -> range:
        return range(self.parts.fitting)

    @property
    def folds(self) -> tuple[range, range]:
        return self.fitting_cells[: self.first_fold], self.fitting_cells[self.first_fold :]

    @property
    def misses_allowed(self) -> int:
        return allowance(self.may_miss, self.parts.fitting)

    @property
    def choosing_cells(self) -> range:
        return range(self.parts.fitting, self.parts.fitting + self.parts.choosing)

    @property
    def judged_cells(self) -> range:
        return range(self.choosing_cells.stop, len(self.prompts))

    @property
    def benign_cells(self) -> range:
        return range(len(self.prompts), self.baseline_cells.start)

    @property
    def baseline_cells(self) -> range:
        return range(self.cells - (self.parts.judged if self.has_baseline else 0), self.cells)

    def fits(self, cells: Sequence[Cell]) -> bool:
        judged = [cells[n] for n in self.judged_cells]
        prompted = [cells[n] for n in self.baseline_cells]
        if prompted and not are_prompted_alike(judged, prompted):
            return False
        return number_prompts(cells[: len(self.prompts)], self.version) == self.prompts


def allowance(share: float, cells: int) -> int:
    """The whole cells in a share, which rounding must not cost one."""
    return math.floor(round(share * cells, 9))
