"""Measuring the steps that are due."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np

from replaycert.abi.action import Array
from replaycert.certs.cell import Cell
from replaycert.certs.study import Step
from replaycert.protocols.lifecycle.ask_wire import Ask
from replaycert.protocols.lifecycle.audited_model import AuditedModel
from replaycert.protocols.lifecycle.steps import StepJudge, StepPlan
from replaycert.protocols.lifecycle.study_model import OpenStudy
from replaycert.wire.encoding import encode

P = TypeVar("P", bound=StepPlan)
OnProgress = Callable[[int, int, str], None]
Measure = Callable[[Ask], Array | bytes]
"""Gives what an ask found: a table, or the bytes to store."""
MakeMeasure = Callable[[AuditedModel, P, Sequence[Cell], Any], Measure]
"""Takes the model, the sealed plan and cells, and the plan's procedure."""


def run_steps(
    opened: OpenStudy[P],
    make_measure: MakeMeasure[P],
    on_progress: OnProgress | None,
    *,
    stage: str | None = None,
    guard: Callable[[Step], None] | None = None,
) -> None:
    """Go on to the end of the study, or of `stage`. `guard` may refuse a step as it is logged."""
    session = opened.session
    study, judge = session.study, cast(StepJudge, session.judge)

    def due() -> Ask | None:
        return judge.due if stage in (None, judge.procedure.stage) else None

    if due() is None:
        return
    date = datetime.fromtimestamp(study.sealed_at / 1000, UTC).date().isoformat()
    runner = opened.load()
    model, pair = AuditedModel(opened.source, runner, date), runner.pair
    # The digests are the same, but a model that came from memory had no revision.
    identity = opened.beginning.model or pair.identity
    with session.work_period(lambda: [runner.rehashed()]) as finished:
        with runner.turn():
            measure = make_measure(model, study.plan, list(study.cells), judge.procedure)
        for ask in iter(due, None):
            if on_progress:
                on_progress(*judge.procedure.progress)
            with runner.turn():  # a step at a time, since a runtime's other threads may be waiting
                found = _stored(measure(ask)) if ask.measures else b""
                step = Step(encode(ask), found, identity, pair.environment(), model.take_passes())
            session.log(step, partial(guard, step) if guard else None)
            finished.count += 1


def _stored(found: Array | bytes) -> bytes | None:
    if isinstance(found, bytes):
        return found
    return encode(found.astype(np.float64).tolist()) if np.isfinite(found).all() else None
