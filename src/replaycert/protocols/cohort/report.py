"""Writing a cohort's results. All of them are made from the log, so they can be made again."""

from pathlib import Path

from replaycert.audit.private_file import private_folder, write_private
from replaycert.audit.stored_run import StoredRun
from replaycert.errors import BadInput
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
from replaycert.protocols.frame.extra_fields import with_fields
from replaycert.protocols.frame.sealed_study import SealedStudy
from replaycert.report.page import render
from replaycert.report.plots import Plot, save_plots
from replaycert.report.tables import write_tables


def write_results(out: Path, study: SealedStudy[CohortPlan], judge: CohortJudge) -> Summary:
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
    try:
        rows = (with_outcome(row, study.store) for row in table_rows(study.cells, judge))
        columns = (columns_of(row, summary.replies is not None) for row in rows)
        write_tables(out, with_fields(out, columns))
        page = _page(title, study, judge, summary, drawn)
        write_private(out / folder.PAGE, page.encode(errors="replace"))
        save_plots(out, drawn)
        _write_actions(out, study, judge)
        folder.write_summary(out, summary.to_dict())
    except OSError as error:
        raise BadInput(
            f"cannot write {error.filename2 or error.filename or out}: {error.strerror}. "
            "The log holds every result, and `cohort report` writes them again"
        ) from error
    return summary


def _write_actions(out: Path, study: SealedStudy[CohortPlan], judge: CohortJudge) -> None:
    private_folder(out / "actions")
    for item, facts in judge.runs.items():
        if facts.witness:
            run = StoredRun.of(study.store, facts.run_id)
            write_private(out / action_path(item), encode_action(run.last_action, run.terms.model))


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
