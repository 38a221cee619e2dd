"""What the offset study works out. None of it is logged, since all of it follows from the steps."""

from replaycert.protocols.methods.attribution import Weighing
from replaycert.protocols.offset.wire import AccountingErrors, ByCondition
from replaycert.wire.encoding import Record


class OffsetResult(Record, frozen=True):
    norm: float
    correct: ByCondition[int]


class RandomResult(Record, frozen=True):
    correct: list[int]
    """Under each direction."""
    mean: float


class OffsetComparison(Record, frozen=True, kw_only=True):
    """All that is measured before any update is frozen by itself."""

    cases: int
    offsets: dict[str, OffsetResult]
    """By prefix."""
    position: OffsetResult
    random: RandomResult
    accounting: AccountingErrors
    leads: list[ByCondition[float]]
    """Each case's, under the offset that is being tested."""


class Prediction(Record, frozen=True, kw_only=True):
    live: list[str]
    is_smallest: bool
    predicted: float
    correct: int
    fresh: int
    holds: bool


class OffsetFigures(Record, frozen=True, kw_only=True):
    comparison: OffsetComparison
    weighing: Weighing
    prediction: Prediction | None
    frozen: dict[str, int]
    """How many cases are right with each update or group frozen."""
