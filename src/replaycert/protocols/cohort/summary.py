"""Everything that is reported of a study, apart from its cells."""

from typing import Any

from msgspec.structs import asdict

from replaycert.certs.outcome import to_json_values
from replaycert.certs.study import WorkPeriod
from replaycert.protocols.cohort.adjudication import (
    Bounds,
    Findings,
    Ruling,
    State,
    Tally,
    not_rehashed,
    tally,
)
from replaycert.protocols.cohort.panels import panel_figures
from replaycert.protocols.cohort.plan import Criteria, Panel, Plan
from replaycert.protocols.lifecycle.sealed_study import SealedStudy


class Summary(Tally, frozen=True, kw_only=True):
    """A cohort's verdict and figures. For a panel, those at the top level are its first arm's."""

    version: int = 1
    status: State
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


def summarise(study: SealedStudy[Plan], findings: Findings, ruling: Ruling) -> Summary:
    plan = study.plan
    sittings = [each for each in study.observed() if isinstance(each, WorkPeriod)]
    runs = sum(each.runs for each in sittings)
    is_whole = ruling.status in ("pass", "fail")
    return Summary(
        **asdict(ruling.tally),
        status=ruling.status,
        reasons=ruling.reasons,
        study_id=study.id,
        model=plan.model,
        protocol=plan.arms[0].protocol.name,
        criteria=plan.criteria,
        bounds=ruling.bounds,
        skipped=plan.skipped,
        retried=sum(each.attempt for each in findings.values()),
        not_rehashed=not_rehashed(findings, sittings),
        seconds_per_cell=sum(each.seconds for each in sittings) / runs if runs else None,
        panel=plan.panel,
        arms={a.name: tally(plan, findings, i) for i, a in enumerate(plan.arms) if plan.panel},
        figures=panel_figures(plan, findings, study.blobs.action) if is_whole else {},
    )
