"""Format version 2 of `check` and `fit`: what it adds to version 1."""

from typing import ClassVar

from replaycert.protocols.check import wire
from replaycert.protocols.frame.request_wire import MeasurementRequest
from replaycert.wire import v1, v2

NORMS = 1.0, 1.25, 1.5, 2.0, 2.5, 3.0, 4.0, 6.0, 10.0
"""The multiples of the protocol's norms that a fit tries in turn, when it is to find its limits."""

CheckPlanV2 = v2.plan(
    wire.CheckPlanV1,
    protocol=v2.ProtocolV2,
    optimises=bool,
    may_miss=v1.Share,
    wanted_rate=v1.Share | None,
    first_fold=v1.Count,
    has_baseline=bool,
)


class FitFold(MeasurementRequest, frozen=True, tag="fit_fold"):
    """Fit an action within some limits, on the fitting cells that are not in this fold."""

    measures: ClassVar[bool] = True
    norms: float
    fold: int

    def read(self, found: bytes, version: int) -> bytes:
        return found


class ChooseNorms(MeasurementRequest, frozen=True, tag="choose_norms"):
    """The limits go on the record before any judged cell is measured."""

    norms: float
