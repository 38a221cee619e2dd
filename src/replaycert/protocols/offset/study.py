"""`study_offset`: from a plan file to a report."""

from collections.abc import Sequence
from functools import partial
from os import fspath
from pathlib import Path
from typing import Annotated, Unpack

from replaycert.defaults import AnyPath
from replaycert.protocols.frame.conduct import conduct
from replaycert.protocols.frame.drafting import Draft, UnloadedModel, parse_plan
from replaycert.protocols.frame.keywords import (
    ResultsFolder,
    StudyKeywords,
)
from replaycert.protocols.frame.report import StudyReport
from replaycert.protocols.frame.reporting import write_report
from replaycert.protocols.frame.study_model import AnyModel, StudyModel
from replaycert.protocols.offset.plan import OffsetPlan
from replaycert.protocols.offset.plan_file import OffsetSettings, load_offset_settings
from replaycert.protocols.offset.report import present
from replaycert.protocols.offset.tokens import check_tokens
from replaycert.terminal import options
from replaycert.terminal.declaration import Flags, Positional, declared


@declared
def study_offset(
    plan: Annotated[AnyPath, Positional(options.FILE)],
    out: ResultsFolder = None,
    *,
    model: Annotated["AnyModel | None", Flags(options.planned_model)] = None,
    **shared: Unpack[StudyKeywords],
) -> StudyReport:
    """Fit a prefix's mean offset, and test whether it makes the model compute anything.

    Example:
      replaycert study offset examples/capitals.toml --out capitals/
    """
    settings, left_out = load_offset_settings(Path(plan))
    chosen = StudyModel.of(model or settings.model, shared)
    draft = partial(_draft, settings, fspath(plan), left_out)
    return conduct(chosen, out, shared, draft=draft, report=partial(write_report, present))


def _draft(
    settings: OffsetSettings, file: str, left_out: Sequence[tuple[int, str]], model: UnloadedModel
) -> Draft[OffsetPlan]:
    bare = settings.cells("")
    prefixed = [settings.cells(prefix) for prefix in settings.prefixes.values()]
    splits = [bare, *prefixed]
    offset_plan = parse_plan(
        OffsetPlan,
        model=model.name,
        cells=len(bare) * len(splits),
        depth=model.depth,
        prefixes=list(settings.prefixes),
        fit=len(settings.fit),
        cases=len(settings.cases),
        fresh=len(settings.fresh),
        layer=settings.layer,
        bos=settings.bos,
        precision=settings.precision,
        controls=settings.controls,
        freeze=settings.freeze,
        rule=settings.thresholds,
        seed=settings.seed,
    )
    check_tokens(model.source, offset_plan, bare, prefixed)
    return Draft(offset_plan, splits, file, left_out)
