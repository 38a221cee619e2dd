"""`explain`: from a certified run to a report."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from os import PathLike, fspath
from typing import Annotated, Unpack

from msgspec.structs import replace

from replaycert.certs.cell import Cell
from replaycert.defaults import model_name
from replaycert.errors import BadInput
from replaycert.protocols.explain.certified_run import CertifiedRun, find_certified_run
from replaycert.protocols.explain.plan import ExplainPlan
from replaycert.protocols.explain.report import present
from replaycert.protocols.frame.conduct import conduct, run_steps
from replaycert.protocols.frame.drafting import Draft, UnloadedModel, parse_plan
from replaycert.protocols.frame.keywords import (
    ResultsFolder,
    StudyKeywords,
)
from replaycert.protocols.frame.report import StudyReport
from replaycert.protocols.frame.reporting import write_report
from replaycert.protocols.frame.steps import OnProgress
from replaycert.protocols.frame.study_model import AnyModel, OpenStudy, StudyModel
from replaycert.protocols.methods.attribution import AttributionThresholds
from replaycert.protocols.methods.attribution_wire import Controls
from replaycert.terminal import options
from replaycert.terminal.declaration import Flags, Option, Positional, declared

OTHER_TARGETS = 4
ARBITRARY_TARGETS = 6
ARBITRARY_WORDS = (
    *("table", "blick", "seven", "wug", "river", "dax"),
    *("green", "toma", "north", "fep", "spoon", "kiv"),
)
"""Common words and made-up ones by turns, since the number of tokens bears on the energy."""


@declared
def explain(
    run_id: Annotated[str, Positional()],
    out: ResultsFolder = None,
    *,
    others: Annotated[
        Sequence[str], Option("A target to compare the energy with, one a flag.", flag="--other")
    ] = (),
    controls: Annotated[Controls, Option("Random directions.")] = 8,
    model: Annotated["AnyModel | None", Flags(options.logged_model)] = None,
    **shared: Unpack[StudyKeywords],
) -> StudyReport:
    """Take a certified action apart, and compare it with actions for arbitrary targets.

    Example:
      replaycert explain 5f0c2a91 --other Madrid
    """
    if model is None or isinstance(model, str | PathLike):
        run = find_certified_run(run_id, shared["store"])
        name = model_name(fspath(model or run.terms.model.name))
        shared["revision"] = run.terms.model.revision_for(name, shared["revision"])
        chosen = StudyModel.of(name, shared)
    else:  # a runtime, whose store holds the run
        chosen = StudyModel.of(model, shared)
        run = find_certified_run(run_id, chosen.store)
    chosen.attach_code(run.terms)
    return conduct(
        chosen,
        out,
        shared,
        draft=partial(_draft, run, others, controls),
        measure=partial(_measure, run),
        report=partial(write_report, present),
    )


def _measure(
    run: CertifiedRun, opened: OpenStudy[ExplainPlan], on_progress: OnProgress | None
) -> None:
    if opened.step_judge.is_finished:
        return
    logged, found = run.terms.model, opened.load().identity
    # Format version 1 knows a tokenizer by another digest, so the target's tokens speak for it.
    target_ids = UnloadedModel(opened.source).subject(run.cell).target_ids
    if run.terms.version == 1 and target_ids == run.target_ids:
        found = replace(found, tokenizer=logged.tokenizer)
    differences = logged.differences(found)
    if differences:
        raise BadInput(f"this is not the run's model: {'; '.join(differences)}")
    run_steps(opened, on_progress)


def _draft(
    run: CertifiedRun, others: Sequence[str], controls: int, model: UnloadedModel
) -> Draft[ExplainPlan]:
    cells = [run.cell]
    for target in others or _rivals(run):
        cells.append(_with_target(run.cell, target))
    for cell in cells:
        model.subject(cell)  # refuses a bad one before anything is sealed
    arbitrary = _arbitrary_cells(run, others, model)
    cells += arbitrary
    plan = parse_plan(
        ExplainPlan,
        model=model.name,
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


def _arbitrary_cells(run: CertifiedRun, others: Sequence[str], model: UnloadedModel) -> list[Cell]:
    """A word that the run or the user names is not arbitrary."""
    named = " ".join([run.cell.prompt_text, *run.cell.answers, *others]).casefold()
    taken = set(re.findall(r"\w+", named))
    unnamed = [word for word in ARBITRARY_WORDS if word not in taken]
    unlisted = [word for word in ARBITRARY_WORDS if word not in run.cell.answers]
    cells = []
    for word in unnamed or unlisted:  # a long prompt may hold them all
        with suppress(BadInput):  # a word that this tokenizer cannot spell here
            cell = _with_target(run.cell, word)
            model.subject(cell)
            cells.append(cell)
    if not cells:
        raise BadInput("no arbitrary word can stand in for this run's target, to compare with")
    return cells[:ARBITRARY_TARGETS]


def _with_target(cell: Cell, target: str) -> Cell:
    """It must beat the run's whole list. A run with no rivals gives it none either."""
    candidates = cell.answers if len(cell.answers) > 1 else ()
    return replace(cell, target=target, candidates=candidates)
