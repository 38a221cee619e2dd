"""Format version 3 of `explain`, which compares the action with those of arbitrary targets."""

from typing import NamedTuple

from replaycert.protocols.explain import wire_v2
from replaycert.protocols.frame.request_wire import TableRequest
from replaycert.wire import v1, v3

StoredPlan = v3.renumbered(wire_v2.StoredPlan, protocol=v3.ProtocolV3, arbitrary=v1.Count)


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
