"""Format version 1 of the offset study: its plan, its steps, and what its verdict rests on.

It is released, so nothing here may change.
"""

from collections.abc import Mapping
from typing import Annotated, Generic, TypeVar

from msgspec import Meta

from replaycert.protocols.frame.request_wire import MeasurementRequest, TableRequest
from replaycert.protocols.methods.attribution_wire import (
    Controls,
    Depth,
    StoredThresholds,
    Updates,
    downstream,
)
from replaycert.wire import v1

N = TypeVar("N", int, float)

EXHAUSTIVE_SETS = 300
"""Every set of updates of one size is measured while there are no more than this."""
WITHOUT_COMPUTATION = "direct", "output_bias", "random"
"""Explanations under which nothing downstream computes the answer."""


class ByCondition(v1.Stored, Generic[N], frozen=True):
    """The columns of `Compare`'s table."""

    bare: N
    steered: N
    natural: N
    direct: N
    output_bias: N


CONDITIONS = ByCondition.__struct_fields__


class AccountingErrors(v1.Stored, frozen=True):
    """The columns of `Account`'s table."""

    direct_path: float
    """The most that any logit differs between freezing everything and the direct path."""
    residual: float
    """How far the final residual is from the sum of its parts, as a share of its norm."""


ROUNDING = {
    "fp32": AccountingErrors(direct_path=1e-2, residual=1e-4),
    "bf16": AccountingErrors(direct_path=4.0, residual=0.1),
}
"""The most that rounding can explain."""


class OffsetPlanV1(v1.StepPlanV1, frozen=True, tag="offset"):
    layer: v1.Count
    depth: Depth
    bos: bool
    precision: v1.PrecisionV1
    prefixes: Annotated[tuple[v1.Label, ...], Meta(min_length=1, max_length=64)]
    fit: Annotated[int, Meta(ge=1)]
    cases: Annotated[int, Meta(ge=1)]
    fresh: v1.Count
    controls: Controls
    freeze: Annotated[dict[v1.Label, Updates], Meta(max_length=64)]
    rule: StoredThresholds
    seed: v1.Count

    def __post_init__(self) -> None:
        check_blocks(self.layer, self.depth, self.freeze)
        check_cells(self.cells, self.fit + self.cases + self.fresh, len(self.prefixes))


def check_blocks(layer: int, depth: int, freeze: Mapping[str, Updates]) -> None:
    if layer >= depth:
        raise ValueError(f"`layer` must be below the model's {depth} blocks")
    updates = downstream(layer, depth)
    unknown = {update for group in freeze.values() for update in group} - set(updates)
    if unknown:
        raise ValueError(f"{min(unknown)!r} is not one of {', '.join(updates)}")


def check_cells(cells: int, inputs: int, prefixes: int) -> None:
    if cells != inputs * (1 + prefixes):
        raise ValueError("the cells do not fill the plan")


class RowRequest(TableRequest, frozen=True):
    """Its table is one row of like figures."""

    def read(self, found: bytes, version: int) -> list[float]:
        row: list[float] = super().read(found, version)[0].tolist()
        return row


class Offsets(RowRequest, frozen=True, tag="offsets"):
    """The norm of each prefix's offset, and last that of the position shift's."""

    count: int

    @property
    def shape(self) -> tuple[int, int]:
        return 1, self.count


class Compare(TableRequest, frozen=True, tag="compare"):
    """The answer's lead over the vocabulary: a row for each offset, a column for each condition."""

    case: int
    offsets: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.offsets, len(CONDITIONS)

    def read(self, found: bytes, version: int) -> list[ByCondition[float]]:
        return [ByCondition(*row) for row in super().read(found, version).tolist()]


class Scatter(RowRequest, frozen=True, tag="scatter"):
    """The lead under each random direction."""

    case: int
    controls: int

    @property
    def shape(self) -> tuple[int, int]:
        return 1, self.controls


class Account(TableRequest, frozen=True, tag="account"):
    """Whether the hooks see every update, without which freezing means nothing."""

    case: int

    @property
    def shape(self) -> tuple[int, int]:
        return 1, 2

    def read(self, found: bytes, version: int) -> AccountingErrors:
        [[direct_path, residual]] = super().read(found, version).tolist()
        return AccountingErrors(direct_path, residual)


class Hold(RowRequest, frozen=True, tag="hold"):
    """The steered lead with each set of updates frozen."""

    case: int
    frozen: tuple[Updates, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return 1, len(self.frozen)


class Predict(MeasurementRequest, frozen=True, tag="predict"):
    """The share of held-out cases that will be right with all but `live` frozen."""

    live: Updates
    rate: float
    tolerance: float
