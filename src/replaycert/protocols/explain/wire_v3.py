"""Format version 3 of `explain`, which compares the action with those of arbitrary targets.

It is released, so nothing here may change.
"""

from typing import NamedTuple

import numpy as np

from replaycert.protocols.explain import wire, wire_v2
from replaycert.protocols.frame.request_wire import TableRequest
from replaycert.wire import v1, v3

ExplainPlanV3 = v3.renumbered(
    wire_v2.ExplainPlanV2, protocol=v3.ProtocolV3, layers=v3.LayersV3, arbitrary=v1.Count
)


class VaryWrites(wire.Vary, frozen=True, tag="vary_writes"):
    """The same for an action of any shape."""

    phases: int
    ports: int

    @property
    def shape(self) -> tuple[int, int]:
        return 1, 2 + self.phases * self.ports + self.controls

    def read(self, found: bytes, version: int) -> wire.Varied:
        [row] = TableRequest.read(self, found, version)
        ablated, random = np.split(row[2:], [self.phases * self.ports])
        by_write = ablated.reshape(self.phases, self.ports)
        return wire.Varied(float(row[0]), float(row[1]), by_write, random)


class Paths(NamedTuple):
    """A target's narrowest lead: bare, steered, and steered with every update frozen."""

    bare: float
    steered: float
    direct: float


class FreezeAll(TableRequest, frozen=True, tag="paths"):
    """The `Paths` of each cell's target, under the action that was found for it."""

    cells: tuple[int, ...]
    actions: tuple[bytes, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.cells), len(Paths._fields)

    def read(self, found: bytes, version: int) -> list[Paths]:
        return [Paths(*row) for row in super().read(found, version).tolist()]
