from typing import Literal

from replaycert.protocols.frame.request_wire import TableRequest
from replaycert.wire import v1

LEAST_SCORE = -3.0


class StoredPlan(v1.StepPlanV1, frozen=True, tag="surprise"):
    version: Literal[2]
    revision: str | None


class Score(TableRequest, frozen=True, tag="score"):
    @property
    def shape(self):
        return 1, 1
