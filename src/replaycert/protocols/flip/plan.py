"""What the flip study seals."""

from typing import ClassVar

from msgspec.structs import replace

from replaycert.certs.protocol import Protocol
from replaycert.protocols.flip import wire
from replaycert.protocols.frame.steps import StepPlan
from replaycert.wire.v1 import Count, Positive


class FlipPlan(StepPlan, frozen=True, kw_only=True, tag="flip"):
    """A cell's target is its right answer. It plays no part in the search."""

    adds_select: ClassVar[bool] = True

    protocol: Protocol
    """Its limits are the ceiling."""
    depth: Positive
    starts: wire.Starts
    seed: Count
    scan_layers: wire.ScanLayers
    scan_cells: Count
    unlabelled: tuple[Count, ...]
    """The cells that have no right answer."""
    borrows_rivals: bool
    """Whether some cells' rivals are the targets of others."""

    def __post_init__(self) -> None:
        if self.protocol.shipped_utility != "select" or self.protocol.accept_unsteered:
            raise ValueError("a flip is judged as `select`, and always steered")
        if max(self.scan_layers, default=0) >= self.depth or self.depth < 3:
            raise ValueError(f"this model's blocks are 0 to {self.depth - 1}")

    @property
    def model_depth(self) -> int:
        return self.depth

    @property
    def judged_under(self) -> Protocol:
        return self.protocol

    @property
    def needs(self) -> str:
        return "only whole evidence, since it measures and does not judge"

    def scan_protocol(self, layer: int) -> Protocol:
        return replace(self.protocol, layers=wire.ports_around(layer, self.depth))
