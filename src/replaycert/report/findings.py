"""The report of a study of steps: sections that both the terminal and the page can show."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from replaycert.certs.cell import Cell
from replaycert.certs.outcome import to_json_values
from replaycert.errors import BadInput
from replaycert.report.page import render
from replaycert.verdicts.procedure import FAULTS, Course, Figures, Procedural
from replaycert.verdicts.study import Study

if TYPE_CHECKING:
    from replaycert.report.plots import Plot

P = TypeVar("P", bound=Procedural)

SKIPPED_SHOWN = 10


class Section(NamedTuple):
    title: str
    note: str = ""
    header: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()
    plots: Sequence["Plot"] = ()
    is_brief: bool = True
    """Whether the terminal shows it too."""


class Presentation(NamedTuple):
    reasons: dict[str, str]
    sections: Iterable[Section]
    extra: Figures | None = None
    """Figures that name the cells' text, which a procedure never sees."""


Presenter = Callable[[P, Figures, Sequence[Cell]], Presentation]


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
    figures: Figures = field(repr=False)
    sections: list[Section] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        names = "status", "reasons", "detail", "study_id", "kind", "model"
        head = {"version": 1} | {name: getattr(self, name) for name in names}
        document: dict[str, Any] = to_json_values(head | {"report": str(self.page)} | self.figures)
        return document


def write_report(
    out: Path,
    title: str,
    study: Study[P],
    course: Course,
    present: Presenter[P],
    skipped: Sequence[tuple[int, str]],
) -> StudyReport:
    status, reasons = course.result or ("unfinished", ())
    figures = {} if status == "invalid" else course.notebook.figures
    shown = present(study.plan, figures, list(study.cells()))
    sentences = [(FAULTS if status == "invalid" else shown.reasons)[name] for name in reasons]
    report = StudyReport(
        status,
        reasons,
        "; ".join(sentences) if course.result else f"{course.notebook.stage} is next",
        study.id,
        study.plan.kind,
        study.plan.model,
        out / "report.html",
        figures | (shown.extra or {}) | ({"skipped": len(skipped)} if skipped else {}),
        [*shown.sections, *([_left_out(skipped)] if skipped else [])],
    )
    try:
        report.page.write_text(render("study.html", title=title, status=status, r=report), "utf-8")
        (out / "summary.json").write_text(json.dumps(report.to_dict(), indent=2) + "\n")
    except OSError as error:
        raise BadInput(
            f"cannot write to {out}: {error.strerror}. The log holds the study"
        ) from error
    return report


def _left_out(skipped: Sequence[tuple[int, str]]) -> Section:
    note = f"{len(skipped):,} row(s) of the file are in no figure. study.json lists them all."
    return Section("Left out", note, ("row", "cause"), skipped[:SKIPPED_SHOWN])
