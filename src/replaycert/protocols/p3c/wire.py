"""The steps of the P3C study, as the log has them."""

from typing import Literal

from replaycert.certs.protocol import Precision
from replaycert.protocols.lifecycle.steps import Ask, TableAsk
from replaycert.protocols.p3c.battery import COLUMNS
from replaycert.protocols.p3c.family import BUCKET, STATES, Slice

Split = Literal["design", "construction", "confirmation"]
Backend = Literal["hooks", "nnsight", "pyvene"]


class Clean(TableAsk, frozen=True):
    """One slice of the battery."""

    split: Split
    precision: Precision
    part: Slice

    @property
    def shape(self) -> tuple[int, int]:
        return len(STATES), len(COLUMNS)


class Sweep(TableAsk, frozen=True):
    """The real contrast at each layer in turn: its shift of the margin, and answer transfer."""

    candidate: str
    direction: int
    state: int
    depth: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.depth, 2


class Buckets(TableAsk, frozen=True):
    """For each layer and record: the margin, that of a clean row, top-1, and the FP16 norm."""

    split: Split
    precision: Precision
    backend: Backend
    candidate: str
    direction: int
    state: int
    layers: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.layers) * len(BUCKET), 4


class Freeze(Ask, frozen=True):
    """Construction ends."""

    passed: tuple[str, ...]
    layers: tuple[int, ...]


class Open(Ask, frozen=True):
    """Confirmation begins. No earlier step may name its split."""


class Select(Ask, frozen=True):
    """The candidates that passed in both splits, the one to replicate first."""

    passed: tuple[str, ...]
