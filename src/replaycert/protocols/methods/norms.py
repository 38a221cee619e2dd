"""A protocol whose limits have grown together. Stored trials rest on this, so it is frozen."""

from msgspec.structs import replace

from replaycert.certs.protocol import Protocol

LARGEST_LIMIT = 1000.0
"""No format stores a larger one."""


def with_norms(protocol: Protocol, factor: float) -> Protocol:
    """Each norm is `factor` times as large, and so each energy by its square."""
    if factor == 1:
        return protocol
    old = protocol.limits

    def grown(limit: float, power: int) -> float:
        return min(float(f"{limit * factor**power:.12g}"), LARGEST_LIMIT)

    limits = replace(
        old,
        write=grown(old.write, 1),
        prompt_energy=grown(old.prompt_energy, 2),
        answer_energy=grown(old.answer_energy, 2),
        energy=grown(old.energy, 2),
        cohort_energy=grown(old.cohort_energy, 2),
    )
    return replace(protocol, name=f"{protocol.name[:180]}-x{factor:g}", limits=limits)
