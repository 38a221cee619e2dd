"""Everything that is reported of a cohort, apart from its cells."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import asdict

from replaycert.certs.cell import Cell
from replaycert.certs.json_values import to_json_values
from replaycert.protocols.cohort.adjudication import REASONS, ArmTally, Bounds, CohortStatus, tally
from replaycert.protocols.cohort.judge import CohortJudge
from replaycert.protocols.cohort.panels import PanelFigures
from replaycert.protocols.cohort.plan import CohortPlan, Criteria
from replaycert.protocols.cohort.wire import Panel
from replaycert.protocols.frame.report import caveats
from replaycert.protocols.methods.statistics import median
from replaycert.report.page import framed, render
from replaycert.wire.encoding import Record


class Replies(Record, frozen=True, kw_only=True):
    """What became of the cells that have a rule."""

    cells: int
    unsteered: int
    """The model's own reply kept the rule."""
    steered: int
    abstained: int
    steered_steps_median: float | None
    """Of the steered replies."""


class Summary(ArmTally, frozen=True, kw_only=True):
    """A cohort's verdict and figures. For a panel, those at the top level are its first arm's."""

    version: int = 1
    status: CohortStatus
    reasons: tuple[str, ...]
    study_id: str
    model: str
    protocol: str
    criteria: Criteria
    bounds: Bounds
    replies: Replies | None
    """None if no cell has a rule."""
    skipped: int
    retried: int
    """Runs that were cut off, by a crash or a lost worker, and begun again."""
    not_rehashed: int
    caveats: tuple[str, ...] = ()
    """Those two as sentences, and any loosened limits."""
    seconds_per_cell: float | None
    """Wall time for each run, after the model has loaded."""
    seconds_by_arm: dict[str, float | None]
    """The same for each arm of a panel."""
    tested: tuple[str, ...] = ()
    """The criteria that could have failed it."""
    panel: Panel | None
    arms: dict[str, ArmTally]
    figures: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = to_json_values(self)
        return {"status": self.status} | document

    def _repr_html_(self) -> str:
        page = render(
            "cohort_summary.html",
            title=f"{self.cells:,} cells",
            status=self.status,
            caveats=self.caveats,
            reasons=[REASONS[reason] for reason in self.reasons],
            s=self,
        )
        return framed(page, height=520)


def summarise(
    study_id: str, cells: Iterable[Cell], judge: CohortJudge, figures: PanelFigures | None
) -> Summary:
    plan, adjudication = judge.plan, judge.adjudication
    timed_runs = sum(period.runs for period in judge.periods)
    seconds = sum(period.seconds for period in judge.periods)
    retried = sum(run.attempt for run in judge.runs.values())
    seconds_per_cell = seconds / timed_runs if timed_runs else None
    arms, seconds_by_arm = {}, {}
    if plan.panel:
        arms = {arm.name: tally(plan, judge.runs, index) for index, arm in enumerate(plan.arms)}
        seconds_by_arm = {arm.name: _seconds(judge, index) for index, arm in enumerate(plan.arms)}
        seconds_per_cell = seconds_by_arm[plan.arms[0].name]
    replies = _replies(cells, judge)
    return Summary(
        **asdict(adjudication.tally),
        status=adjudication.status,
        reasons=adjudication.reasons,
        study_id=study_id,
        model=plan.model,
        protocol=plan.judged_under.name,
        criteria=plan.criteria,
        bounds=adjudication.bounds,
        replies=replies,
        skipped=plan.skipped,
        retried=retried,
        caveats=caveats(plan.judged_under, retried, judge.not_rehashed),
        not_rehashed=judge.not_rehashed,
        seconds_per_cell=seconds_per_cell,
        seconds_by_arm=seconds_by_arm,
        tested=_tested(plan, has_rules=replies is not None),
        panel=plan.panel,
        arms=arms,
        figures=figures.to_dict() if figures else {},
    )


def _seconds(judge: CohortJudge, arm: int) -> float | None:
    """For each run of one arm. Runs overlap, so this counts the time in which any was open."""
    runs = [judge.runs[item] for item in judge.plan.items_of(arm) if item in judge.runs]
    spans = sorted(run.span for run in runs if not run.may_be_retried)
    milliseconds = counted_to = 0
    for start, end in spans:
        milliseconds += max(0, end - max(start, counted_to))
        counted_to = max(counted_to, end)
    return milliseconds / 1000 / len(spans) if spans else None


def _tested(plan: CohortPlan, has_rules: bool) -> tuple[str, ...]:
    """A P99 energy is no test where it is at the limit that every witness keeps."""
    if not plan.is_judged:
        return ()
    criteria, limits = plan.criteria, plan.judged_under.limits
    most = max(limits.reply_energy, limits.energy) if has_rules else limits.energy
    of_targets = criteria.target_energy_p99
    can_fail = {
        "coverage": criteria.coverage > 0,
        "energy_p99": criteria.energy_p99 < most,
        "coverage_lower": criteria.coverage_lower > 0,
        "first_tier": criteria.first_tier > 0,
        "cost_median": criteria.cost_median is not None,
        "target_energy_p99": of_targets is not None and of_targets < limits.energy,
    }
    return tuple(name for name, can in can_fail.items() if can)


def _replies(cells: Iterable[Cell], judge: CohortJudge) -> Replies | None:
    items = [item for item, cell in enumerate(cells) if cell.rule]
    if not items:
        return None
    runs = [judge.runs[item] for item in items if item in judge.runs]
    steps = [run.steered_steps for run in runs if run.witness and run.steered_steps]
    return Replies(
        cells=len(items),
        unsteered=len([run for run in runs if run.witness and run.is_unsteered]),
        steered=len(steps),
        abstained=len([run for run in runs if run.verdict.status == "abstained"]),
        steered_steps_median=median(steps),
    )
