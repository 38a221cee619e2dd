"""Format version 2 of `explain`, whose energies have a ceiling far above the limits."""

from msgspec.structs import replace

from replaycert.certs.protocol import Protocol
from replaycert.protocols.explain import wire
from replaycert.protocols.methods.least_wire import CEILING, LeastEnergyRequest
from replaycert.protocols.methods.norms import with_norms
from replaycert.wire import v2

ExplainPlanV2 = v2.plan(wire.ExplainPlanV1, protocol=v2.ProtocolV2)


def search_protocol(protocol: Protocol) -> Protocol:
    return replace(with_norms(protocol, CEILING), accept_unsteered=True)


class Cost(LeastEnergyRequest, frozen=True, tag="cost"):
    """For each cell, the least action under which its target keeps the run's gates."""

    cells: tuple[int, ...]

    @property
    def searched(self) -> tuple[int, ...]:
        return self.cells
