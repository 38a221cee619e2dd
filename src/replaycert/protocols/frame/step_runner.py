"""Measuring the steps that are due."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar, cast

from replaycert.certs.study import Step
from replaycert.protocols.frame.audited_model import AuditedModel
from replaycert.protocols.frame.measurer import MakeMeasurer, date_of, stored
from replaycert.protocols.frame.request_wire import MeasurementRequest
from replaycert.protocols.frame.steps import OnProgress, StepJudge, StepPlan
from replaycert.protocols.frame.study_model import OpenStudy
from replaycert.runtime.final_replay import refusing_without_memory
from replaycert.wire.encoding import encode

P = TypeVar("P", bound=StepPlan)

ADVICE = "repeat the command to continue"


def run_steps(
    opened: OpenStudy[P],
    make_measurer: MakeMeasurer[P],
    on_progress: OnProgress | None,
    *,
    stage: str | None = None,
    guard: Callable[[Step], None] | None = None,
) -> None:
    """Go on to the end of the study, or of `stage`. `guard` may refuse a step as it is logged."""
    session = opened.session
    study, judge = session.study, cast(StepJudge, session.judge)

    def due() -> MeasurementRequest | None:
        return judge.due if stage in (None, judge.procedure.stage) else None

    if due() is None:
        return
    engine = opened.load()
    model = AuditedModel(opened.source, engine, date_of(study.sealed_at))
    # The digests are the same, but a model that came from memory had no revision.
    identity = opened.beginning.model or engine.identity
    with session.work_period(lambda: [engine.rehashed()]) as finished:
        with refusing_without_memory(engine, ADVICE):
            measure = make_measurer(model, study.plan, list(study.cells), judge.procedure)
        for request in iter(due, None):
            if on_progress:
                on_progress(*judge.procedure.progress)
            with refusing_without_memory(engine, ADVICE):
                found = stored(measure(request)) if request.measures else b""
            environment = measure.environment(request) or model.environment
            step = Step(encode(request), found, identity, environment, model.take_passes())
            session.log(step, partial(guard, step) if guard else None)
            finished.count += 1
    if judge.verdict.status == "invalid":  # so that a runtime keeps nothing that was spoilt
        engine.forget()
