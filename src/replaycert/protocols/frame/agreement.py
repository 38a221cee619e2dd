"""Whether a step, measured again, gives the numbers that it recorded."""

from collections.abc import Iterable
from typing import NamedTuple, get_args

import numpy as np
from msgspec.structs import replace

from replaycert.errors import EvidenceError
from replaycert.protocols.frame.request_wire import TABLE, MeasurementRequest, TableRequest
from replaycert.protocols.frame.steps import StepPlan
from replaycert.protocols.frame.trial import StudyTrial
from replaycert.verify.replays import ReplayLevel, drifts, require_near

SIZE_DRIFT = 1e-3


class Rerun(NamedTuple):
    found: bytes | None
    """None if a number was not finite."""
    is_same_environment: bool
    largest_logit: float


def agreement(
    plan: StepPlan, request: MeasurementRequest, logged: bytes, rerun: Rerun, where: str
) -> ReplayLevel:
    """Raises if they differ by more than rounding explains."""
    if rerun.found == logged:
        return "exact"
    if rerun.found is None:
        raise _differs(where)
    if isinstance(request, TableRequest):
        old, new = (np.array(TABLE.decode(found)) for found in (logged, rerun.found))
        drift = plan.table_drift(request, rerun.is_same_environment)
        if old.shape != new.shape or not np.allclose(old, new, drift.share, drift.absolute):
            raise _differs(where)
        return "tolerant"
    before, now = (
        request.trials(request.read(found, plan.version)) for found in (logged, rerun.found)
    )
    return worst(_of_trial(*pair, rerun, where) for pair in zip(before, now, strict=True))


def worst(levels: Iterable[ReplayLevel]) -> ReplayLevel:
    best: ReplayLevel = "exact"
    return max(levels, key=get_args(ReplayLevel).index, default=best)


def _of_trial(old: StudyTrial, new: StudyTrial, rerun: Rerun, where: str) -> ReplayLevel:
    if (old.terms.shape, old.terms.protocol) != (new.terms.shape, new.terms.protocol):
        raise EvidenceError("tokens", f"the answers of {where} are not those of its cell")
    if abs(old.size - new.size) > SIZE_DRIFT * new.size:
        raise _differs(where)
    fp32, bf16 = new.fp32.with_conditions_of(old.fp32), new.bf16.with_conditions_of(old.bf16)
    new = replace(new, fp32=fp32, bf16=bf16)
    if (old.fp32, old.bf16) == (new.fp32, new.bf16):
        return "exact"
    if rerun.is_same_environment:
        raise _differs(where)
    protocol = old.terms.protocol
    certificates = (each.certificate(protocol, None) for each in (old, new))
    for precision, name, drift in drifts(*certificates):
        require_near(where, precision, name, drift, rerun.largest_logit)
    return "tolerant"


def _differs(where: str) -> EvidenceError:
    return EvidenceError("replay", f"the model does not give the numbers of {where}")
