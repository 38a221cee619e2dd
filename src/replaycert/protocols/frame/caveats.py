"""What a reader must know beside any study's verdict."""

from replaycert.certs.laxer import laxer_settings
from replaycert.certs.protocol import Protocol


def caveats(protocol: Protocol | None, retried: int, not_rehashed: int) -> tuple[str, ...]:
    found = []
    laxer = laxer_settings(protocol) if protocol else ()
    if protocol and protocol.custom:
        found.append(f"The Utility {protocol.custom} is a user's own (`verify --utility`)")
    if protocol and laxer:
        found.append(f"The protocol {protocol.name} is laxer than standard: {'; '.join(laxer)}")
    if retried:
        found.append(f"{retried:,} run(s) were cut off, and tried again")
    if not_rehashed:
        found.append(f"The weights were not rehashed after {not_rehashed:,} run(s) or step(s)")
    return tuple(found)
