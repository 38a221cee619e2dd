"""Everything that is reported of a cohort, apart from its cells."""

from typing import Any

from msgspec.structs import asdict

from replaycert.certs.outcome import to_json_values
from replaycert.protocols.cohort.adjudication import Bounds, CohortStatus, Tally, tally
from replaycert.protocols.cohort.judge import CohortJudge
from replaycert.protocols.cohort.panels import PanelFigures
from replaycert.protocols.cohort.plan import Criteria, Panel


class Summary(Tally, frozen=True, kw_only=True):
    """A cohort's verdict and figures. For a panel, those at the top level are its first arm's."""

    version: int = 1
    status: CohortStatus
    reasons: tuple[str, ...]
    study_id: str
    model: str
    protocol: str
    criteria: Criteria
    bounds: Bounds
    skipped: int
    retried: int
    """Runs that were cut off, by a crash or a lost worker, and begun again."""
    not_rehashed: int
    seconds_per_cell: float | None
    """Wall time for each run, after the model has loaded."""
    panel: Panel | None
    arms: dict[str, Tally]
    figures: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = to_json_values(self)
        return {"status": self.status} | document


def summarise(study_id: str, judge: CohortJudge, figures: PanelFigures | None) -> Summary:
    plan, adjudication = judge.plan, judge.adjudication
    timed_runs = sum(period.runs for period in judge.periods)
    seconds = sum(period.seconds for period in judge.periods)
    arms = {}
    if plan.panel:
        arms = {arm.name: tally(plan, judge.runs, index) for index, arm in enumerate(plan.arms)}
    return Summary(
        **asdict(adjudication.tally),
        status=adjudication.status,
        reasons=adjudication.reasons,
        study_id=study_id,
        model=plan.model,
        protocol=plan.judged_under.name,
        criteria=plan.criteria,
        bounds=adjudication.bounds,
        skipped=plan.skipped,
        retried=sum(run.attempt for run in judge.runs.values()),
        not_rehashed=judge.not_rehashed,
        seconds_per_cell=seconds / timed_runs if timed_runs else None,
        panel=plan.panel,
        arms=arms,
        figures=figures.to_dict() if figures else {},
    )
