"""Writing a cohort's results. All of them are made from the log, so they can be made again."""

import heapq
import json
from itertools import islice
from pathlib import Path

from replaycert.audit.stored_run import StoredRun
from replaycert.errors import BadInput
from replaycert.formats.action_file import save_action
from replaycert.protocols.cohort.adjudication import REASONS, Findings
from replaycert.protocols.cohort.plan import Plan
from replaycert.protocols.cohort.plots import plots
from replaycert.protocols.cohort.summary import Summary
from replaycert.protocols.cohort.tables import action_path, table_rows, write_csv, write_jsonl
from replaycert.protocols.lifecycle.sealed_study import SealedStudy
from replaycert.report.page import render

ROWS_ON_THE_PAGE = 1000


def write_results(
    out: Path, title: str, study: SealedStudy[Plan], findings: Findings, summary: Summary
) -> None:
    try:
        (out / "summary.json").write_text(json.dumps(summary.to_dict(), indent=2) + "\n")
        write_jsonl(out / "cells.jsonl", table_rows(study, findings))
        write_csv(out / "cells.csv", table_rows(study, findings))
        (out / "report.html").write_text(_page(title, study, findings, summary), encoding="utf-8")
        (out / "actions").mkdir(exist_ok=True)
    except OSError as error:
        raise BadInput(
            f"cannot write {error.filename or out}: {error.strerror}. The log holds every "
            "result, and `cohort report` writes them again"
        ) from error
    for item, found in findings.items():
        if found.verdict.action:
            run = StoredRun.of(study.store, found.run_id)
            save_action(out / action_path(item), run.last_action, run.terms.model)


def _page(title: str, study: SealedStudy[Plan], findings: Findings, summary: Summary) -> str:
    plan = study.plan
    first_arm = [found for item, found in findings.items() if item < plan.cells]
    rows = islice(table_rows(study, findings), plan.cells)
    return render(
        "cohort.html",
        title=title,
        status=summary.status,
        s=summary,
        reasons=[REASONS[reason] for reason in summary.reasons],
        plots=plots(summary, plan.arms[0].protocol, first_arm) if first_arm else (),
        rows=heapq.nsmallest(ROWS_ON_THE_PAGE, rows, key=lambda row: row["action"] is not None),
    )
