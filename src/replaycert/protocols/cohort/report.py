"""Writing a cohort's results. All of them are made from the log, so they can be made again."""

from collections.abc import Iterator
from pathlib import Path

from replaycert.audit.stored_run import StoredRun
from replaycert.formats.action_file import encode_action
from replaycert.protocols.cohort.adjudication import REASONS
from replaycert.protocols.cohort.judge import CohortJudge
from replaycert.protocols.cohort.page_rows import page_rows, shared_rule
from replaycert.protocols.cohort.panels import panel_figures
from replaycert.protocols.cohort.plan import CohortPlan
from replaycert.protocols.cohort.plots import plots
from replaycert.protocols.cohort.summary import Summary, summarise
from replaycert.protocols.cohort.tables import action_path, columns_of, table_rows, with_outcome
from replaycert.protocols.frame import folder
from replaycert.protocols.frame.result_files import write_results
from replaycert.protocols.frame.sealed_study import SealedStudy
from replaycert.report.page import render
from replaycert.report.plots import Plot


def write_cohort_report(out: Path, study: SealedStudy[CohortPlan], judge: CohortJudge) -> Summary:
    figures = None
    if judge.verdict.status in ("pass", "fail", "measured"):
        run_of = {run.witness: run.run_id for run in judge.runs.values()}
        figures = panel_figures(
            study.plan, judge.runs, lambda name: StoredRun.of(study.store, run_of[name]).last_action
        )
    summary = summarise(study.id, study.cells, judge, figures)
    title = Path(folder.read_pointer(out).file).name
    first_arm = [run for item, run in judge.runs.items() if item < study.plan.cells]
    drawn = list(plots(summary, figures, study.plan.judged_under, first_arm)) if first_arm else []
    rows = (with_outcome(row, study.store) for row in table_rows(study.cells, judge))
    write_results(
        out,
        rows=(columns_of(row, summary.replies is not None) for row in rows),
        page=_page(title, study, judge, summary, drawn),
        plots=drawn,
        files=_action_files(study, judge),
        summary=summary.to_dict(),
    )
    return summary


def _action_files(
    study: SealedStudy[CohortPlan], judge: CohortJudge
) -> Iterator[tuple[str, bytes]]:
    for item, facts in judge.runs.items():
        if facts.witness:
            run = StoredRun.of(study.store, facts.run_id)
            yield action_path(item), encode_action(run.last_action, run.terms.model)


def _page(
    title: str,
    study: SealedStudy[CohortPlan],
    judge: CohortJudge,
    summary: Summary,
    drawn: list[Plot],
) -> str:
    return render(
        "cohort.html",
        title=title,
        status=summary.status,
        s=summary,
        reasons=[REASONS[reason] for reason in summary.reasons],
        plots=drawn,
        caveats=summary.caveats,
        rule=shared_rule(study.cells),
        rows=page_rows(study, judge),
    )
