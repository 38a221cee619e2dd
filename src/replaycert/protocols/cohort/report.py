"""Writing a cohort's results. All of them are made from the log, so they can be made again."""

import heapq
import json
from itertools import islice
from pathlib import Path

from replaycert.audit.stored_run import StoredRun
from replaycert.errors import BadInput
from replaycert.formats.action_file import save_action
from replaycert.protocols.cohort.adjudication import REASONS
from replaycert.protocols.cohort.judge import CohortJudge
from replaycert.protocols.cohort.panels import PanelFigures, panel_figures
from replaycert.protocols.cohort.plan import CohortPlan
from replaycert.protocols.cohort.plots import plots
from replaycert.protocols.cohort.summary import Summary, summarise
from replaycert.protocols.cohort.tables import action_path, table_rows, write_csv, write_jsonl
from replaycert.protocols.lifecycle import folder
from replaycert.protocols.lifecycle.sealed_study import SealedStudy
from replaycert.report.page import render
from replaycert.verify.study_kind import SealedCells

ROWS_ON_THE_PAGE = 1000


def write_results(out: Path, study: SealedStudy[CohortPlan], judge: CohortJudge) -> Summary:
    figures = None
    if judge.verdict.status in ("pass", "fail"):
        figures = panel_figures(study.plan, judge.runs, study.store.blobs.action)
    summary = summarise(study.id, judge, figures)
    title = Path(folder.read_pointer(out).file).name
    try:
        (out / folder.SUMMARY).write_text(json.dumps(summary.to_dict(), indent=2) + "\n")
        write_jsonl(out / "cells.jsonl", table_rows(study.cells, judge))
        write_csv(out / "cells.csv", table_rows(study.cells, judge))
        page = _page(title, study.cells, judge, summary, figures)
        (out / folder.PAGE).write_text(page, encoding="utf-8")
        (out / "actions").mkdir(exist_ok=True)
    except OSError as error:
        raise BadInput(
            f"cannot write {error.filename or out}: {error.strerror}. The log holds every "
            "result, and `cohort report` writes them again"
        ) from error
    for item, facts in judge.runs.items():
        if facts.witness:
            run = StoredRun.of(study.store, facts.run_id)
            save_action(out / action_path(item), run.last_action, run.terms.model)
    return summary


def _page(
    title: str,
    cells: SealedCells,
    judge: CohortJudge,
    summary: Summary,
    figures: PanelFigures | None,
) -> str:
    plan = judge.plan
    first_arm = [run for item, run in judge.runs.items() if item < plan.cells]
    rows = islice(table_rows(cells, judge), plan.cells)
    return render(
        "cohort.html",
        title=title,
        status=summary.status,
        s=summary,
        reasons=[REASONS[reason] for reason in summary.reasons],
        plots=plots(summary, figures, plan.judged_under, first_arm) if first_arm else (),
        rows=heapq.nsmallest(ROWS_ON_THE_PAGE, rows, key=lambda row: row.action is not None),
    )
