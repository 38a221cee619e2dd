"""What every study goes through: it is drafted, sealed, measured, concluded and reported."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, TypeVar

from replaycert.certs.study import Step
from replaycert.defaults import AnyPath
from replaycert.protocols import registry
from replaycert.protocols.frame.drafting import MakeDraft
from replaycert.protocols.frame.keywords import RunKeywords
from replaycert.protocols.frame.measurer import date_of, stored
from replaycert.protocols.frame.request_wire import MeasurementRequest
from replaycert.protocols.frame.steps import OnProgress
from replaycert.protocols.frame.study_model import OpenStudy, StudyModel
from replaycert.verify.study_kind import Plan
from replaycert.wire.encoding import encode

if TYPE_CHECKING:
    from replaycert.engine.engine import Engine

P = TypeVar("P", bound=Plan)
R = TypeVar("R")
Measure = Callable[[OpenStudy[P], OnProgress | None], None]

ADVICE = "repeat the command to continue"


def run_steps(
    opened: OpenStudy[Any],
    on_progress: OnProgress | None,
    *,
    stage: str | None = None,
    guard: Callable[[Step], None] | None = None,
) -> None:
    """Go on to the end of the study, or of `stage`. `guard` may refuse a step as it is logged."""
    plan, judge = opened.session.study.plan, opened.step_judge

    def due() -> MeasurementRequest | None:
        return judge.due if stage in (None, judge.procedure.stage) else None

    while due() is not None:  # asked afresh, since a period's last rehash may end the study
        modules, requests = next(groupby(iter(due, None), plan.modules_for))
        _work_period(opened, opened.load(modules), requests, on_progress, guard)


def _work_period(
    opened: OpenStudy[Any],
    engine: "Engine",
    requests: Iterable[MeasurementRequest],
    on_progress: OnProgress | None,
    guard: Callable[[Step], None] | None,
) -> None:
    from replaycert.protocols.frame.audited_model import AuditedModel  # these two import torch
    from replaycert.runtime.final_replay import refusing_without_memory

    session, study, judge = opened.session, opened.session.study, opened.step_judge
    model = AuditedModel(opened.source, engine, date_of(study.sealed_at))
    make_measurer = registry.measurer(study.plan.tag)
    # The digests are the same, but a model that came from memory had no revision.
    identity = opened.beginning.model or engine.identity
    with session.work_period(lambda: [engine.rehashed()]) as finished:
        with refusing_without_memory(engine, ADVICE):
            measure = make_measurer(model, study.plan, list(study.cells), judge.procedure)
        for request in requests:
            if on_progress:
                on_progress(*judge.procedure.progress)
            with refusing_without_memory(engine, ADVICE):
                found = stored(measure(request)) if request.measures else b""
            step = Step(encode(request), found, identity, model.environment, model.take_passes())
            session.log(step, partial(guard, step) if guard else None)
            finished.count += 1
    if judge.verdict.status == "invalid":  # so that a runtime keeps nothing that was spoilt
        engine.forget()


def conduct(
    model: StudyModel,
    out: AnyPath | None,
    running: RunKeywords,
    *,
    draft: MakeDraft[P],
    measure: Measure[P] = run_steps,
    report: Callable[[OpenStudy[P]], R],
    is_remote: bool = False,
) -> R:
    """Continue the study in `out`, or seal a new one. It is held until it has been reported.

    With `is_remote`, other machines will load the model.
    """
    model.check_places(out)
    with model.open(draft, out, running.get("device"), is_remote) as opened:
        measure(opened, running.get("on_progress"))
        opened.session.conclude()
        return report(opened)
