"""What `study offset` and `explain` share: freezing updates, and weighing explanations."""

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated

from msgspec import Meta

from replaycert.protocols.lifecycle.steps import Figures
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Share

COMPONENTS = "attention", "mlp"
WITHOUT_COMPUTATION = "direct", "output_bias", "random"
"""Explanations under which nothing downstream computes the answer."""

Depth = Annotated[int, Meta(ge=1, le=512)]
Controls = Annotated[int, Meta(ge=1, le=256)]
Updates = tuple[str, ...]
"""Names such as `attention.8` and `mlp.11`."""


class Rule(Record, frozen=True):
    """Each of the first three is a share of what steering gains over the bare prompt."""

    explains: Share = 0.75
    """An explanation that reaches this accounts for the gain."""
    narrows: Share = 0.5
    """One that reaches this is left standing."""
    keeps: Share = 0.8
    """A set of live updates that reaches this keeps the effect."""
    tolerance: Share = 0.2
    """How far the rate on fresh cases may be from the sealed prediction."""
    gain: Share = 0.2
    """The share of cases that an offset must gain to have an effect."""


def downstream(first: int, depth: int) -> Updates:
    return tuple(f"{kind}.{layer}" for layer in range(first, depth) for kind in COMPONENTS)


def groups(updates: Updates) -> dict[str, Updates]:
    """Each update alone, each kind together, and all of them."""
    kinds = {f"every {k}": tuple(u for u in updates if u.startswith(k)) for k in COMPONENTS}
    return {update: (update,) for update in updates} | kinds | {"everything": updates}


def without(updates: Updates, live: Collection[str]) -> Updates:
    return tuple(update for update in updates if update not in live)


def weigh(
    bare: float, steered: float, rivals: Mapping[str, float], rule: Rule, least: float = 0
) -> Figures:
    """Each rival explanation's share of the gain, and what that leaves of the mechanism."""
    if steered <= bare or steered - bare < least - 1e-9:
        return {"verdict": "no_effect", "explanations": {}, "standing": [], "rejected": []}
    shares = {name: float((value - bare) / (steered - bare)) for name, value in rivals.items()}
    standing = [name for name, share in shares.items() if share >= rule.narrows]
    pushes = [n for n in WITHOUT_COMPUTATION if n in shares and shares[n] >= rule.explains]
    return {
        "verdict": "rejected" if pushes else "narrowed" if standing else "supported",
        "explained_by": pushes[0] if pushes else None,
        "explanations": shares,
        "standing": standing,
        "rejected": [name for name in shares if name not in standing],
    }


def named(names: Sequence[str] | Mapping[str, object], values: Sequence[float]) -> Figures:
    return dict(zip(names, values, strict=True))
