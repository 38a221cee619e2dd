"""`study_offset`: from a plan file to a report."""

from os import fspath
from pathlib import Path

from replaycert.defaults import AnyPath, model_name
from replaycert.engine.loading.source import ModelSource
from replaycert.protocols.lifecycle.session import Draft, Places, open_session, parse_plan
from replaycert.protocols.lifecycle.step_runner import OnProgress, run_steps
from replaycert.protocols.lifecycle.study_report import StudyReport, conclude_and_report
from replaycert.protocols.offset.measure import OffsetMeasure
from replaycert.protocols.offset.plan import OffsetPlan
from replaycert.protocols.offset.plan_file import load_offset_settings
from replaycert.protocols.offset.report import present
from replaycert.protocols.offset.tokens import check_tokens


def study_offset(
    plan: AnyPath,
    out: AnyPath | None = None,
    *,
    model: AnyPath | None = None,
    device: str = "cpu",
    store: AnyPath | None = None,
    key_file: AnyPath | None = None,
    on_progress: OnProgress | None = None,
) -> StudyReport:
    """Fit each prefix's mean offset, and test on other inputs what explains its effect."""
    settings, left_out = load_offset_settings(Path(plan))
    source = ModelSource(model_name(fspath(model or settings.model)), device=device)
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
    draft = Draft(offset_plan, splits, fspath(plan), left_out)
    with open_session(draft, Places(out, store, key_file)) as session:
        run_steps(session, source, OffsetMeasure, on_progress)
        return conclude_and_report(session, present)
