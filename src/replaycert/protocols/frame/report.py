"""The report of a study of steps: sections that both the terminal and the page can show."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from replaycert.audit.private_file import write_private
from replaycert.certs.cell import Cell
from replaycert.certs.json_values import to_json_values
from replaycert.errors import BadInput
from replaycert.protocols.frame import folder
from replaycert.protocols.frame.caveats import caveats
from replaycert.protocols.frame.extra_fields import with_fields
from replaycert.protocols.frame.session import Session
from replaycert.protocols.frame.steps import FAULTS, StepJudge, StepPlan
from replaycert.report.page import framed, render
from replaycert.report.plots import save_plots
from replaycert.report.section import Section
from replaycert.report.tables import write_tables

P = TypeVar("P", bound=StepPlan)

SKIPPED_SHOWN = 10


class Presentation(NamedTuple):
    reasons: Mapping[str, str]
    """Each reason that the verdict may give, as a sentence."""
    sections: Iterable[Section] = ()
    figures: Mapping[str, Any] = {}
    """For summary.json and `StudyReport.figures`."""
    remarks: Sequence[str] = ()
    """What else the headline says, after the reasons."""
    rows: Sequence[Mapping[str, Any]] = ()
    """For cells.jsonl and cells.csv. Each has the `index` of its sealed cell."""


Present = Callable[[P, Any, Sequence[Cell]], Presentation]
"""Takes the sealed plan, its procedure as far as it has come, and the cells."""


@dataclass(frozen=True)
class StudyReport:
    """`status` is `pass`, `fail`, `invalid` or `unfinished`.

    Where nothing is tested it is `measured`, or for a fit `fitted`.
    """

    status: str
    reasons: tuple[str, ...]
    detail: str
    study_id: str
    kind: str
    model: str
    page: Path
    figures: dict[str, Any] = field(repr=False)
    sections: list[Section] = field(repr=False)
    caveats: tuple[str, ...] = ()
    """Loosened limits, and weights that were not rehashed."""
    title: str = field(default="", repr=False)
    prompt: str = field(default="", repr=False)
    """That of its first cell."""

    def to_dict(self) -> dict[str, Any]:
        names = "status", "reasons", "detail", "study_id", "kind", "model", "caveats"
        head = {"version": 1} | {name: getattr(self, name) for name in names}
        document: dict[str, Any] = to_json_values(head | {"report": str(self.page)} | self.figures)
        return document

    def to_html(self) -> str:
        return render(
            "study.html", title=self.title, status=self.status, caveats=self.caveats, r=self
        )

    def _repr_html_(self) -> str:
        return framed(self.to_html(), height=720)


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
        detail = "; ".join([*(shown.reasons[name] for name in reasons), *shown.remarks])
    else:
        detail = f"{judge.procedure.stage} is next"
    protocol = judge.chosen_protocol or study.plan.judged_under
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
        caveats=caveats(protocol, judge.retried, judge.not_rehashed),
        title=Path(pointer.file).name,
        prompt=next(iter(study.cells)).prompt_text,
    )
    _write(session.out, report, shown.rows)
    return report


def _write(out: Path, report: StudyReport, rows: Sequence[Mapping[str, Any]]) -> None:
    try:
        write_private(report.page, report.to_html().encode(errors="replace"))
        save_plots(out, (plot for section in report.sections for plot in section.plots))
        if rows:
            write_tables(out, with_fields(out, rows))
        folder.write_summary(out, report.to_dict())
    except OSError as error:
        message = f"cannot write to {out}: {error.strerror}. The log holds the study"
        raise BadInput(message) from error


def _left_out(skipped: Sequence[tuple[int, str]]) -> Section:
    note = f"{len(skipped):,} row(s) of the file are in no figure. study.json lists them all."
    return Section("Left out", note, ("row", "cause"), skipped[:SKIPPED_SHOWN])
