"""The offset study: whether a prefix's mean offset makes the model compute, or only pushes it."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from replaycert.certs.cell import Cell
from replaycert.certs.protocol import Precision
from replaycert.protocols.frame.request_wire import MeasurementRequest
from replaycert.protocols.frame.steps import TABLE_DRIFT, Drift, StepPlan
from replaycert.protocols.methods.attribution import AttributionThresholds
from replaycert.protocols.methods.attribution_wire import (
    Controls,
    Depth,
    Updates,
    downstream,
)
from replaycert.protocols.offset import wire
from replaycert.verify.study_kind import spell
from replaycert.wire.v1 import Count, Label


class OffsetPlan(StepPlan, frozen=True, kw_only=True, tag="offset"):
    """Its cells are the fitting, testing and fresh inputs: bare, and then after each prefix."""

    layer: Count
    depth: Depth
    bos: bool
    precision: Precision
    prefixes: Annotated[tuple[Label, ...], Meta(min_length=1, max_length=64)]
    """Their names. The first is being tested, and the rest are its controls."""
    fit: Annotated[int, Meta(ge=1)]
    cases: Annotated[int, Meta(ge=1)]
    fresh: Count
    controls: Controls
    freeze: Annotated[dict[Label, Updates], Meta(max_length=64)]
    rule: AttributionThresholds
    seed: Count

    def __post_init__(self) -> None:
        wire.check_blocks(self.layer, self.depth, self.freeze)
        wire.check_cells(self.cells, self.inputs, len(self.prefixes))

    @property
    def inputs(self) -> int:
        return self.fit + self.cases + self.fresh

    @property
    def updates(self) -> Updates:
        return downstream(self.layer, self.depth)

    def table_drift(self, request: MeasurementRequest, is_same_environment: bool) -> Drift:
        return TABLE_DRIFT[self.precision]

    @property
    def model_depth(self) -> int:
        return self.depth

    @property
    def needs(self) -> str:
        return f"a gain that needs downstream computation; {spell(self.rule)}"

    def fits(self, cells: Sequence[Cell]) -> bool:
        return len({cell.prompt for cell in cells[: self.inputs]}) == self.inputs
