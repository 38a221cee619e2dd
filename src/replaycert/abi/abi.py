"""The ABI: where an action writes, and so what shape it has."""

from itertools import pairwise
from typing import NamedTuple, Self

from replaycert.errors import BadInput
from replaycert.wire.v1 import PHASES, PORTS, default_layers
from replaycert.wire.v3 import LATE_PORTS

Layers = tuple[int, ...]


class Abi(NamedTuple):
    """A port is the input of one block. Phase p writes to the row that predicts token p."""

    layers: Layers
    hidden: int

    @classmethod
    def of(cls, layers: Layers | None, depth: int, hidden: int) -> Self:
        return cls(layers or default_layers(depth), hidden)

    @property
    def phases(self) -> int:
        return PHASES

    @property
    def ports(self) -> int:
        return len(self.layers)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.phases, self.ports, self.hidden

    @property
    def late(self) -> "Abi":
        """With only its last ports, above which there is least of the model to run."""
        return Abi(self.layers[-LATE_PORTS:], self.hidden)

    def fits(self, depth: int) -> bool:
        return rise((-1, *self.layers, depth))

    def require_fit(self, depth: int, for_rule: bool = False) -> None:
        if self.ports != PORTS and not for_rule:
            raise BadInput(f"a target has {PORTS} ports, and `layers` names {self.ports}")
        if not self.fits(depth):
            raise BadInput(f"the port layers {self.layers} do not fit a model of {depth} layers")

    def fired(self, *passes: int) -> tuple[int, ...]:
        """How often each write fires, by phase and port, in passes that reach so many phases."""
        by_phase = [len([n for n in passes if phase < n]) for phase in range(self.phases)]
        return tuple(count for count in by_phase for _ in self.layers)


def rise(layers: Layers) -> bool:
    return all(lower < higher for lower, higher in pairwise(layers))
