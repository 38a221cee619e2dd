"""Where a protocol admits more than the shipped one."""

import msgspec

from replaycert.certs.protocol import Protocol, editions
from replaycert.certs.utility import Utility
from replaycert.wire.v1 import PORTS


def laxer_settings(protocol: Protocol) -> tuple[str, ...]:
    """Beside the edition of its standard protocol that it is closest to."""
    standards = editions(Utility.kind_of(protocol).standard)
    return min((_laxer_than(standard, protocol) for standard in standards), key=len)


def _laxer_than(standard: Protocol, protocol: Protocol) -> tuple[str, ...]:
    found = []
    for table in ("gates", "limits"):
        ours = msgspec.structs.asdict(getattr(standard, table))
        for name, value in msgspec.structs.asdict(getattr(protocol, table)).items():
            is_floor = table == "gates" and name != "permutation"
            is_laxer = value < ours[name] if is_floor else value > ours[name]
            if is_laxer:
                found.append(f"{table}.{name} is {value:g}, not {ours[name]:g}")
    if protocol.layers and len(protocol.layers) > PORTS:  # more ports do more with one energy
        found.append(f"layers gives a target {len(protocol.layers)} ports, not {PORTS}")
    if "subject" in protocol.positions:
        found.append("positions has subject")
    found += Utility.kind_of(protocol).laxer_settings(protocol)
    if protocol.accept_unsteered and not standard.accept_unsteered:
        found.append("accept_unsteered is true")
    return tuple(found)
