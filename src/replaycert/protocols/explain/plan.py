"""Explaining a certified action: which of its writes and which of the model's updates it needs."""

from replaycert.abi.abi import Layers
from replaycert.certs.protocol import Protocol
from replaycert.protocols.explain import wire, wire_v2
from replaycert.protocols.frame.steps import StepPlan
from replaycert.protocols.methods.attribution import AttributionThresholds
from replaycert.protocols.methods.attribution_wire import (
    Controls,
    Depth,
    Updates,
    downstream,
)
from replaycert.wire.v1 import Count, Id


class ExplainPlan(StepPlan, frozen=True, kw_only=True, tag="explain"):
    """Its first cell is the run's. The others have the same prompt and another target."""

    run_id: Id
    action: bytes
    protocol: Protocol
    layers: Layers
    depth: Depth
    controls: Controls
    rule: AttributionThresholds
    seed: Count
    arbitrary: Count = 0
    """How many of the last cells have an arbitrary target, as controls."""

    def __post_init__(self) -> None:
        wire.check_blocks(self.layers[0], self.depth)
        if self.version >= 3 and not 0 < self.arbitrary < self.cells:
            raise ValueError("it needs the run's cell, and an arbitrary target to compare with")

    @property
    def named(self) -> int:
        """How many cells come before the controls."""
        return self.cells - self.arbitrary

    @property
    def updates(self) -> Updates:
        return downstream(self.layers[0], self.depth)

    @property
    def model_depth(self) -> int:
        return self.depth

    @property
    def judged_under(self) -> Protocol:
        return self.protocol

    @property
    def needs(self) -> str:
        return ""

    @property
    def search(self) -> Protocol:
        if self.version == 1:
            return wire.search_protocol(self.protocol)
        return wire_v2.search_protocol(self.protocol)
