"""Measuring a logged study's steps again, for the verifier."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import TypeVar, cast

from replaycert.certs.custom_utility import custom_utilities
from replaycert.certs.study import Step
from replaycert.errors import BadInput, EvidenceError, MissingUtility
from replaycert.protocols import registry
from replaycert.protocols.frame.agreement import Rerun, agreement, worst
from replaycert.protocols.frame.audited_model import AuditedModel
from replaycert.protocols.frame.measurer import Measurer, date_of, stored
from replaycert.protocols.frame.steps import StepJudge, StepPlan
from replaycert.runtime.reproducer import MAX_THREADS, Reproducer, is_same_environment
from replaycert.verify.replays import LoggedStudy, ReplayLevel

T = TypeVar("T")


def rerun_study(models: Reproducer, study: LoggedStudy) -> ReplayLevel:
    """One judge follows the log, and a second the numbers found here. They must end alike."""
    plan, first = cast(StepPlan, study.plan), study.steps[0]
    source, engine = models.load(first.model, first.environment, plan.version)
    logged, ours = StepJudge(plan), _Shadow(plan)
    make_measurer = registry.measurer(plan.tag)

    @lru_cache(1)
    def on_threads(threads: int) -> tuple[AuditedModel, Measurer[StepPlan]]:
        """Stock kernels' bits depend on the count, and a study may be continued with another."""
        model = AuditedModel(source, engine, date_of(study.sealed_at), plan.version, threads)
        return model, _refusing(make_measurer, model, plan, study.cells, logged.procedure)

    lacks_code = not all(each.has_code for each in custom_utilities(plan))
    levels: list[ReplayLevel] = []
    for number, step in enumerate(study.steps, start=1):
        request, found = logged.due, step.found or b""
        if request and request.measures:
            model, measurer = on_threads(min(step.environment.threads, MAX_THREADS))
            with suppress(MissingUtility):  # a table of its leads, which is listed as not checked
                again = stored(
                    _refusing(measurer.again, request, request.read(found, plan.version))
                )
                model.take_passes()
                is_same = is_same_environment(step.environment, plan.version, engine)
                rerun = Rerun(again, is_same, model.largest_logit)
                levels.append(
                    agreement(plan, request, found, rerun, f"step {number} of study {study.id}")
                )
                found = found if lacks_code else again or b""
        logged.see_event(step)
        ours.follow(step, found)
    if not ours.agrees_with(logged):
        levels.append("inconclusive")
    return worst(levels)


class _Shadow:
    """The study as it would have gone on this machine, for as long as it takes the same steps."""

    def __init__(self, plan: StepPlan) -> None:
        self._judge: StepJudge | None = StepJudge(plan)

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
