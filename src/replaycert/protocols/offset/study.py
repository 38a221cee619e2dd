"""`study_offset`: from a plan file to a report."""

from collections.abc import Sequence
from functools import partial
from os import fspath
from pathlib import Path

from replaycert.defaults import AnyPath
from replaycert.model.source import BaseSource
from replaycert.protocols.frame.report import StudyReport, conclude_and_report
from replaycert.protocols.frame.session import Draft, parse_plan
from replaycert.protocols.frame.step_runner import run_steps
from replaycert.protocols.frame.steps import OnProgress
from replaycert.protocols.frame.study_model import AnyModel, StudyModel
from replaycert.protocols.offset.measure import OffsetMeasure
from replaycert.protocols.offset.plan import OffsetPlan
from replaycert.protocols.offset.plan_file import OffsetSettings, load_offset_settings
from replaycert.protocols.offset.report import present
from replaycert.protocols.offset.tokens import check_tokens


def study_offset(
    plan: AnyPath,
    out: AnyPath | None = None,
    *,
    model: "AnyModel | None" = None,
    revision: str | None = None,
    device: str | None = None,
    store: AnyPath | None = None,
    key_file: AnyPath | None = None,
    on_progress: OnProgress | None = None,
) -> StudyReport:
    """Fit each prefix's mean offset, and test on other inputs what explains its effect."""
    settings, left_out = load_offset_settings(Path(plan))
    chosen = StudyModel(model or settings.model, revision, store, key_file)
    with chosen.open(partial(_draft, settings, fspath(plan), left_out), out, device) as opened:
        run_steps(opened, OffsetMeasure, on_progress)
        return conclude_and_report(opened.session, present)


def _draft(
    settings: OffsetSettings, file: str, left_out: Sequence[tuple[int, str]], source: BaseSource
) -> Draft[OffsetPlan]:
    bare = settings.cells("")
    prefixed = [settings.cells(prefix) for prefix in settings.prefixes.values()]
    splits = [bare, *prefixed]
    offset_plan = parse_plan(
        OffsetPlan,
        model=source.name,
        cells=len(bare) * len(splits),
        depth=source.config.num_hidden_layers,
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
    check_tokens(source, offset_plan, bare, prefixed)
    return Draft(offset_plan, splits, file, left_out)
