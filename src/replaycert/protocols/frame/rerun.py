"""Measuring a logged study's steps again, for the verifier."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, cast

from replaycert.certs.custom_utility import custom_utilities
from replaycert.certs.protocol import Precision
from replaycert.certs.study import Step
from replaycert.errors import BadInput, EvidenceError, MissingUtility
from replaycert.protocols import registry
from replaycert.protocols.frame.agreement import Rerun, agreement, worst
from replaycert.protocols.frame.audited_model import AuditedModel
from replaycert.protocols.frame.measurer import Measurer, date_of, stored
from replaycert.protocols.frame.request_wire import MeasurementRequest
from replaycert.protocols.frame.steps import StepJudge, StepPlan
from replaycert.runtime.reproducer import MAX_THREADS, Reproducer, is_same_environment
from replaycert.verify.replays import LoggedStudy, ReplayLevel

T = TypeVar("T")
Measuring = tuple[AuditedModel, Measurer[StepPlan]]


def rerun_study(models: Reproducer, study: LoggedStudy) -> ReplayLevel:
    """One judge follows the log, and a second the numbers found here. They must end alike."""
    plan, first = cast(StepPlan, study.plan), study.steps[0]
    logged, ours = _judge_of(plan), _Shadow(plan)
    make_measurer = registry.measurer(plan.tag)
    held: dict[tuple[int, Precision | None], Measuring] = {}

    def measuring(step: Step, request: MeasurementRequest) -> Measuring:
        """Stock kernels' bits depend on the threads, and a study may be continued with others."""
        threads = min(step.environment.threads, MAX_THREADS)
        modules = None if step.environment.is_portable else plan.modules_for(request)
        if (threads, modules) not in held:
            held.clear()  # before another model is loaded
            source, engine = models.load(first.model, first.environment, plan.version, modules)
            model = AuditedModel(source, engine, date_of(study.sealed_at), plan.version, threads)
            measurer = _refusing(make_measurer, model, plan, study.cells, logged.procedure)
            held[threads, modules] = model, measurer
        return held[threads, modules]

    lacks_code = not all(each.has_code for each in custom_utilities(plan))
    levels: list[ReplayLevel] = []
    for number, step in enumerate(study.steps, start=1):
        request, found = logged.due, step.found or b""
        if request and request.measures:
            with suppress(MissingUtility):  # a table of its leads, which is listed as not checked
                rerun = _again(plan, step, request, measuring(step, request))
                levels.append(
                    agreement(plan, request, found, rerun, f"step {number} of study {study.id}")
                )
                found = found if lacks_code else rerun.found or b""
        logged.see_event(step)
        ours.follow(step, found)
    if not ours.agrees_with(logged):
        levels.append("inconclusive")
    return worst(levels)


def _again(plan: StepPlan, step: Step, request: MeasurementRequest, measuring: Measuring) -> Rerun:
    model, measurer = measuring
    logged = request.read(step.found or b"", plan.version)
    again = stored(_refusing(measurer.again, request, logged))
    model.take_passes()
    is_same = is_same_environment(step.environment, plan.version, model.engine)
    return Rerun(again, is_same, model.largest_logit)


def _judge_of(plan: StepPlan) -> StepJudge:
    return cast(StepJudge, registry.kind(plan.tag).judge(plan, None))


class _Shadow:
    """The study as it would have gone on this machine, for as long as it takes the same steps."""

    def __init__(self, plan: StepPlan) -> None:
        self._judge: StepJudge | None = _judge_of(plan)

    def follow(self, step: Step, found: bytes) -> None:
        if self._judge is None:
            return
        try:
            self._judge.see_event(Step(step.ask, found, step.model, step.environment, step.passes))
        except EvidenceError:
            self._judge = None

    def agrees_with(self, logged: StepJudge) -> bool:
        return self._judge is not None and self._judge.verdict == logged.verdict


def _refusing(measure: Callable[..., T], *arguments: object) -> T:
    """Whatever was sealed was first checked against the model, so a refusal now is a fault."""
    try:
        return measure(*arguments)
    except MissingUtility:
        raise
    except BadInput as error:
        raise EvidenceError(
            "replay", f"the model cannot run what a study sealed: {error}"
        ) from error
