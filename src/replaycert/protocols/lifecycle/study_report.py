"""The report of a study of steps: sections that both the terminal and the page can show."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from replaycert.certs.cell import Cell
from replaycert.certs.outcome import to_json_values
from replaycert.errors import BadInput
from replaycert.protocols.lifecycle import folder
from replaycert.protocols.lifecycle.session import Session
from replaycert.protocols.lifecycle.steps import FAULTS, StepJudge, StepPlan
from replaycert.report.page import render
from replaycert.report.section import Section

P = TypeVar("P", bound=StepPlan)

SKIPPED_SHOWN = 10


class Presentation(NamedTuple):
    reasons: Mapping[str, str]
    """Each reason that the verdict may give, as a sentence."""
    sections: Iterable[Section] = ()
    figures: Mapping[str, Any] = {}
    """For summary.json and `StudyReport.figures`."""


Present = Callable[[P, Any, Sequence[Cell]], Presentation]
"""Takes the sealed plan, its procedure as far as it has come, and the cells."""


@dataclass(frozen=True)
class StudyReport:
    """`status` is `pass`, `fail`, `invalid`, or `unfinished` if a stage has yet to run."""

    status: str
    reasons: tuple[str, ...]
    detail: str
    study_id: str
    kind: str
    model: str
    page: Path
    figures: dict[str, Any] = field(repr=False)
    sections: list[Section] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        names = "status", "reasons", "detail", "study_id", "kind", "model"
        head = {"version": 1} | {name: getattr(self, name) for name in names}
        document: dict[str, Any] = to_json_values(head | {"report": str(self.page)} | self.figures)
        return document


def conclude_and_report(session: Session[P], present: Present[P]) -> StudyReport:
    session.conclude()
    study, judge = session.study, cast(StepJudge, session.judge)
    pointer = folder.read_pointer(session.out)
    status, reasons = judge.verdict
    if status == "invalid":
        shown = Presentation(FAULTS)
    else:
        shown = present(study.plan, judge.procedure, list(study.cells))
    figures, sections = dict(shown.figures), list(shown.sections)
    if pointer.skipped:
        figures["skipped"] = len(pointer.skipped)
        sections.append(_left_out(pointer.skipped))
    if judge.is_finished:
        detail = "; ".join(shown.reasons[name] for name in reasons)
    else:
        detail = f"{judge.procedure.stage} is next"
    report = StudyReport(
        status=status,
        reasons=reasons,
        detail=detail,
        study_id=study.id,
        kind=study.plan.kind,
        model=study.plan.model,
        page=session.out / folder.PAGE,
        figures=figures,
        sections=sections,
    )
    _write(session.out, Path(pointer.file).name, report)
    return report


def _write(out: Path, title: str, report: StudyReport) -> None:
    page = render("study.html", title=title, status=report.status, r=report)
    try:
        report.page.write_text(page, "utf-8")
        (out / folder.SUMMARY).write_text(json.dumps(report.to_dict(), indent=2) + "\n")
    except OSError as error:
        message = f"cannot write to {out}: {error.strerror}. The log holds the study"
        raise BadInput(message) from error


def _left_out(skipped: Sequence[tuple[int, str]]) -> Section:
    note = f"{len(skipped):,} row(s) of the file are in no figure. study.json lists them all."
    return Section("Left out", note, ("row", "cause"), skipped[:SKIPPED_SHOWN])
