"""`explain`: from a certified run to a report."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from os import PathLike, fspath

from msgspec.structs import replace

from replaycert.certs.cell import Cell
from replaycert.defaults import AnyPath, model_name
from replaycert.errors import BadInput
from replaycert.model.source import BaseSource
from replaycert.protocols.explain.certified_run import CertifiedRun, find_certified_run
from replaycert.protocols.explain.measure import ExplainMeasure
from replaycert.protocols.explain.plan import ExplainPlan, ExplainProcedure
from replaycert.protocols.explain.report import present
from replaycert.protocols.frame.audited_model import AuditedModel
from replaycert.protocols.frame.report import StudyReport, conclude_and_report
from replaycert.protocols.frame.session import Draft, Places, parse_plan
from replaycert.protocols.frame.step_runner import run_steps
from replaycert.protocols.frame.steps import OnProgress
from replaycert.protocols.frame.study_model import AnyModel, StudyModel
from replaycert.protocols.methods.attribution import AttributionThresholds
from replaycert.runtime.requests import make_subject

OTHER_TARGETS = 4
ARBITRARY_TARGETS = 6
ARBITRARY_WORDS = (
    *("table", "blick", "seven", "wug", "river", "dax"),
    *("green", "toma", "north", "fep", "spoon", "kiv"),
)
"""Common words and made-up ones by turns, since the number of tokens bears on the energy."""


def explain(
    run_id: str,
    out: AnyPath | None = None,
    *,
    others: Sequence[str] = (),
    controls: int = 8,
    model: "AnyModel | None" = None,
    revision: str | None = None,
    device: str | None = None,
    store: AnyPath | None = None,
    key_file: AnyPath | None = None,
    on_progress: OnProgress | None = None,
) -> StudyReport:
    """Ask why a run's certified action works. `others` are the targets to compare its cost with."""
    if model and not isinstance(model, str | PathLike):  # a runtime, whose store holds the run
        store = StudyModel(model, revision, store).store
    return explain_run(
        find_certified_run(run_id, store),
        Places(out, store, key_file),
        others=others,
        controls=controls,
        model=model,
        revision=revision,
        device=device,
        on_progress=on_progress,
    )


def explain_run(
    run: CertifiedRun,
    places: Places,
    *,
    others: Sequence[str],
    controls: int,
    model: "AnyModel | None",
    revision: str | None,
    device: str | None,
    on_progress: OnProgress | None,
) -> StudyReport:
    """As `explain`, for a run that has been looked up."""
    logged = run.terms.model
    model = model or logged.name
    if isinstance(model, str | PathLike):
        revision = logged.revision_for(model_name(fspath(model)), revision)
    chosen = StudyModel(model, revision, places.store, places.key_file)
    chosen.attach_code(run.terms)

    def make_measure(
        loaded: AuditedModel, plan: ExplainPlan, cells: Sequence[Cell], procedure: ExplainProcedure
    ) -> ExplainMeasure:
        differences = _differences(run, loaded)
        if differences:
            raise BadInput(f"this is not the run's model: {'; '.join(differences)}")
        return ExplainMeasure(loaded, plan, cells, procedure)

    with chosen.open(partial(_draft, run, others, controls), places.out, device) as opened:
        run_steps(opened, make_measure, on_progress)
        return conclude_and_report(opened.session, present)


def _differences(run: CertifiedRun, loaded: AuditedModel) -> list[str]:
    logged, found = run.terms.model, loaded.engine.identity
    # Format version 1 knows a tokenizer by another digest, so the target's tokens speak for it.
    if run.terms.version == 1 and loaded.subject(run.cell).target_ids == run.target_ids:
        found = replace(found, tokenizer=logged.tokenizer)
    return logged.differences(found)


def _draft(
    run: CertifiedRun, others: Sequence[str], controls: int, source: BaseSource
) -> Draft[ExplainPlan]:
    cells = [run.cell]
    for target in others or _rivals(run):
        cells.append(_with_target(run.cell, target))
    for cell in cells:
        make_subject(source, cell)  # refuses a bad one before anything is sealed
    arbitrary = _arbitrary_cells(run, others, source)
    cells += arbitrary
    plan = parse_plan(
        ExplainPlan,
        model=source.name,
        cells=len(cells),
        run_id=run.id,
        action=run.witness.blob,
        protocol=run.terms.protocol,
        layers=run.terms.abi.layers,
        depth=run.terms.model.depth,
        controls=controls,
        rule=AttributionThresholds(),
        seed=0,
        arbitrary=len(arbitrary),
    )
    return Draft(plan, [cells], f"Run {run.id[:8]}")


def _rivals(run: CertifiedRun) -> list[str]:
    """From across the run's list."""
    rivals = [answer for answer in run.cell.answers if answer != run.cell.stripped_target]
    stride = max(1, len(rivals) // OTHER_TARGETS)
    return rivals[::stride][:OTHER_TARGETS]


def _arbitrary_cells(run: CertifiedRun, others: Sequence[str], source: BaseSource) -> list[Cell]:
    """A word that the run or the user names is not arbitrary."""
    named = " ".join([run.cell.prompt_text, *run.cell.answers, *others]).casefold()
    taken = set(re.findall(r"\w+", named))
    unnamed = [word for word in ARBITRARY_WORDS if word not in taken]
    unlisted = [word for word in ARBITRARY_WORDS if word not in run.cell.answers]
    cells = []
    for word in unnamed or unlisted:  # a long prompt may hold them all
        with suppress(BadInput):  # a word that this tokenizer cannot spell here
            cell = _with_target(run.cell, word)
            make_subject(source, cell)
            cells.append(cell)
    if not cells:
        raise BadInput("no arbitrary word can stand in for this run's target, to compare with")
    return cells[:ARBITRARY_TARGETS]


def _with_target(cell: Cell, target: str) -> Cell:
    """It must beat the run's whole list. A run with no rivals gives it none either."""
    candidates = cell.answers if len(cell.answers) > 1 else ()
    return replace(cell, target=target, candidates=candidates)
