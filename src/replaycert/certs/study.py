"""What every kind of study logs: its cells, its periods of work, its steps and its verdict."""

from typing import Literal, NamedTuple

from replaycert.certs.cell import Cell
from replaycert.certs.events import Measurement
from replaycert.certs.terms import Environment, ModelIdentity
from replaycert.wire.codec import Codec
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Amount, Count, Digest, InputsV1, ObservedV1
from replaycert.wire.v2 import InputsV2, ObservedV2
from replaycert.wire.v3 import InputsV3

StudyStatus = Literal["pass", "fail", "invalid", "fitted", "measured", "sealed", "unfinished"]


class StudyVerdict(NamedTuple):
    status: StudyStatus
    reasons: tuple[str, ...] = ()


class Inputs(Record, frozen=True):
    """The next stretch of a study's cells. It is salted like a subject."""

    salt: Digest
    cells: tuple[Cell, ...]


class WorkPeriod(Record, frozen=True, tag_field="kind", tag="sitting"):
    """One stretch of work, with each worker's weights as they were loaded and as they ended."""

    runs: Count
    """How many runs or steps it finished."""
    seconds: Amount
    weights: tuple[tuple[Digest, Digest], ...]

    @property
    def weights_changed(self) -> bool:
        return any(loaded != rehashed for loaded, rehashed in self.weights)

    @property
    def rehashed_runs(self) -> int:
        return self.runs if self.weights else 0


class WorkerLost(Record, frozen=True, tag_field="kind", tag="worker_lost"):
    items: tuple[Count, ...]
    """What it had been given and had not finished."""


class Isolation(Record, frozen=True):
    """What was measured around one use of a snapshot, as around a run's trial."""

    original: Digest
    before: Measurement
    after: Measurement
    rng_before: Digest
    rng_after: Digest
    misfired: Count
    """How many writes were not applied exactly once."""


class Step(Record, frozen=True, tag_field="kind", tag="step"):
    """One step of a procedure. `ask` and `found` are records of its own, encoded."""

    ask: bytes
    found: bytes | None
    """None if a number was not finite."""
    model: ModelIdentity
    environment: Environment
    passes: tuple[Isolation, ...]


StudyEvent = WorkPeriod | WorkerLost | Step

INPUTS = Codec[Inputs](Inputs, {1: InputsV1, 2: InputsV2, 3: InputsV3})
STUDY_EVENT = Codec[StudyEvent](StudyEvent, {1: ObservedV1, 2: ObservedV2})
