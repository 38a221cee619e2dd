"""Format version 2 of the flip study, its first: the plan, the steps, and what they rest on."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from replaycert.abi.abi import Layers
from replaycert.protocols.methods.least_wire import LeastEnergyRequest
from replaycert.wire import v1, v2

SCORER_GATES = "finite", "exact_zero", "permutation"
"""A miss of one of these makes the study Invalid."""

Starts = Annotated[int, Meta(ge=1, le=1000)]
ScanLayers = Annotated[tuple[v1.Count, ...], Meta(max_length=512)]


class FlipPlanV2(v1.StepPlanV1, frozen=True, tag="flip"):
    version: Literal[2]  # type: ignore[assignment]
    protocol: v2.ProtocolV2
    depth: v1.Positive
    starts: Starts
    seed: v1.Count
    scan_layers: ScanLayers
    scan_cells: v1.Count
    unlabelled: tuple[v1.Count, ...]
    borrows_rivals: bool
    revision: str | None


class Flip(LeastEnergyRequest, frozen=True, tag="flip"):
    """For each cell, the least action under which any other answer wins."""

    retargets: ClassVar[bool] = True
    cells: tuple[int, ...]

    @property
    def searched(self) -> tuple[int, ...]:
        return self.cells


class Scan(LeastEnergyRequest, frozen=True, tag="scan"):
    """For each cell, the least action at one block alone under which the given answer wins."""

    retargets: ClassVar[bool] = True
    layer: int
    cells: tuple[int, ...]
    answers: tuple[int, ...]

    @property
    def searched(self) -> tuple[int, ...]:
        return self.cells


def ports_around(layer: int, depth: int) -> Layers:
    """Format version 2 needs three ports, so a scan's has two more that it leaves at zero."""
    first = min(layer, depth - 3)
    return first, first + 1, first + 2
