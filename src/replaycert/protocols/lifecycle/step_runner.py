"""Measuring the steps that are due."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np

from replaycert.abi.action import Array
from replaycert.certs.cell import Cell
from replaycert.certs.study import Step
from replaycert.engine.kernel_choice import kernels_to_resume
from replaycert.engine.loading.source import Source
from replaycert.errors import BadInput
from replaycert.protocols.lifecycle.ask_wire import Ask
from replaycert.protocols.lifecycle.audited_model import AuditedModel
from replaycert.protocols.lifecycle.session import Session
from replaycert.protocols.lifecycle.steps import StepJudge, StepPlan
from replaycert.wire.encoding import encode

P = TypeVar("P", bound=StepPlan)
OnProgress = Callable[[int, int, str], None]
Measure = Callable[[Ask], Array | bytes]
"""Gives what an ask found: a table, or the bytes to store."""
MakeMeasure = Callable[[AuditedModel, P, Sequence[Cell], Any], Measure]
"""Takes the model, the sealed plan and cells, and the plan's procedure."""


def run_steps(
    session: Session[P],
    source: Source,
    make_measure: MakeMeasure[P],
    on_progress: OnProgress | None,
    *,
    stage: str | None = None,
    guard: Callable[[Step], None] | None = None,
) -> None:
    """Go on to the end of the study, or of `stage`. `guard` may refuse a step as it is logged."""
    study, judge = session.study, cast(StepJudge, session.judge)

    def due() -> Ask | None:
        return judge.due if stage in (None, judge.procedure.stage) else None

    if due() is None:
        return
    date = datetime.fromtimestamp(study.sealed_at / 1000, UTC).date().isoformat()
    kernels = kernels_to_resume(study.version, judge.first.environment if judge.first else None)
    model = AuditedModel(source, date, study.version, kernels)
    pair = model.pair
    if judge.first and judge.first.model != pair.identity:
        raise BadInput(f"the model has changed since the study in {session.out} began")
    with session.work_period(lambda: [pair.rehashed()]) as finished, model.runner.turn():
        measure = make_measure(model, study.plan, list(study.cells), judge.procedure)
        for ask in iter(due, None):
            if on_progress:
                on_progress(*judge.procedure.progress)
            found = _stored(measure(ask)) if ask.measures else b""
            step = Step(encode(ask), found, pair.identity, pair.environment(), model.take_passes())
            session.log(step, partial(guard, step) if guard else None)
            model.runner.states.trim()
            finished.count += 1


def _stored(found: Array | bytes) -> bytes | None:
    if isinstance(found, bytes):
        return found
    return encode(found.astype(np.float64).tolist()) if np.isfinite(found).all() else None
