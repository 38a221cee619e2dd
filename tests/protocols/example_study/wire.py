from typing import Literal

from replaycert.protocols.lifecycle.ask_wire import TableAsk
from replaycert.wire import v1

LEAST_SCORE = -3.0


class StoredPlan(v1.StepPlan, frozen=True, tag="surprise"):
    version: Literal[2]
    revision: str | None


class Score(TableAsk, frozen=True, tag="score"):
    @property
    def shape(self):
        return 1, 1
