"""Making the report of a study of steps, and writing it to the study's folder."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from replaycert.certs.cell import Cell
from replaycert.protocols.frame import folder
from replaycert.protocols.frame.report import Presentation, StudyReport, caveats
from replaycert.protocols.frame.result_files import write_results
from replaycert.protocols.frame.steps import FAULTS, StepPlan
from replaycert.protocols.frame.study_model import OpenStudy
from replaycert.report.section import Section

P = TypeVar("P", bound=StepPlan)

SKIPPED_SHOWN = 10


Present = Callable[[P, Any, Sequence[Cell]], Presentation]
"""Takes the sealed plan, its procedure as far as it has come, and the cells."""


def write_report(present: Present[P], opened: OpenStudy[P]) -> StudyReport:
    session, study, judge = opened.session, opened.session.study, opened.step_judge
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
    write_results(
        session.out,
        rows=shown.rows or None,
        page=report.to_html(),
        plots=(plot for section in sections for plot in section.plots),
        summary=report.to_dict(),
    )
    return report


def _left_out(skipped: Sequence[tuple[int, str]]) -> Section:
    note = f"{len(skipped):,} row(s) of the file are in no figure. study.json lists them all."
    return Section("Left out", note, ("row", "cause"), skipped[:SKIPPED_SHOWN])
