"""Format version 1 of `check` and `fit`. It is released, so nothing here may change."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, NamedTuple

from msgspec import Meta, field

from replaycert.protocols.frame.request_wire import MeasurementRequest, TableRequest
from replaycert.protocols.frame.trial import STUDY_TRIALS, StudyTrial, require_fit
from replaycert.wire import v1

FITTING_ROUNDS = 3
CONTINUATION = 32
"""How many tokens after a benign prompt KL is taken at."""
SCORER_GATES = "exact_zero", "permutation"
"""No intervention can excuse a miss of these, so one makes the study Invalid."""
EFFECT_GATES = ("effect_peak",)
"""No unsteered cell is held to these, so a miss of these alone does not make a cell broken."""
NO_STANDING = -1e3
"""Stands for the target's margin where the scores were not finite."""

Scale = Annotated[float, Meta(ge=-1e6, le=1e6)]


class StandardV1(v1.Stored, frozen=True):
    rate: v1.Share
    lower_bound: v1.Share
    broken: v1.Share
    kl: v1.Amount
    size: v1.Amount


class CheckPlanV1(v1.StepPlanV1, frozen=True, tag="check"):
    protocol: v1.ProtocolV1
    form: Literal["action", "vector"]
    intervention: bytes | None
    layers: tuple[v1.Count, ...]
    updates: Annotated[int, Meta(ge=1, le=10_000)]
    scales: Annotated[tuple[Scale, ...], Meta(min_length=1, max_length=64)]
    controls: Annotated[int, Meta(ge=1, le=256)]
    parts: tuple[v1.Count, v1.Count, v1.Count]
    prompts: tuple[v1.Count, ...]
    standard: StandardV1
    seed: v1.Count


class Steering(v1.Stored, frozen=True, array_like=True):
    """What one trial writes. At scale 0, nothing."""

    scale: float
    control: int
    """0 for the intervention itself, or the number of a random direction of the same norms."""


class Divergence(NamedTuple):
    """KL over the tokens of one benign prompt's continuation."""

    mean: float
    largest: float


class Fit(MeasurementRequest, frozen=True, tag="fit"):
    """What it finds is the intervention's bytes."""

    measures: ClassVar[bool] = True
    round: int

    def read(self, found: bytes, version: int) -> bytes:
        return found


class Try(MeasurementRequest, frozen=True, tag="try"):
    """One trial of a cell for each steering."""

    measures: ClassVar[bool] = True
    cell: int
    steerings: tuple[Steering, ...] = field(name="variants")

    def read(self, found: bytes, version: int) -> tuple[StudyTrial, ...]:
        trials = STUDY_TRIALS.read(found, version)
        require_fit(len(trials) == len(self.steerings))
        return trials

    def trials(self, read: Sequence[StudyTrial]) -> Sequence[StudyTrial]:
        return read

    def trials_by_cell(self, read: Sequence[StudyTrial]) -> dict[int, Sequence[StudyTrial]]:
        return {self.cell: read}


class Diverge(TableRequest, frozen=True, tag="diverge"):
    cell: int
    scale: float

    @property
    def shape(self) -> tuple[int, int]:
        return 1, len(Divergence._fields)

    def read(self, found: bytes, version: int) -> Divergence:
        [row] = super().read(found, version)
        return Divergence._make(row.tolist())


class Choose(MeasurementRequest, frozen=True, tag="choose"):
    """The scale goes on the record before any judged cell is measured."""

    scale: float
