"""What `study offset` and `explain` share of format version 1. Nothing here may change."""

from typing import Annotated

from msgspec import Meta

from replaycert.wire import v1

COMPONENTS = "attention", "mlp"
EVERYTHING = "everything"
"""The name of the group that holds every update."""
SLACK = 1e-9
"""Keeps rounding from deciding a comparison between counts and their shares."""

Depth = Annotated[int, Meta(ge=1, le=512)]
Controls = Annotated[int, Meta(ge=1, le=256)]
Updates = tuple[str, ...]
"""Names such as `attention.8` and `mlp.11`."""


class StoredThresholds(v1.Stored, frozen=True):
    explains: v1.Share
    narrows: v1.Share
    keeps: v1.Share
    tolerance: v1.Share
    gain: v1.Share


def update_name(component: str, layer: int) -> str:
    return f"{component}.{layer}"


def downstream(first: int, depth: int) -> Updates:
    """Every update from the block `first` on, in the model's order."""
    return tuple(
        update_name(component, layer) for layer in range(first, depth) for component in COMPONENTS
    )


def groups(updates: Updates) -> dict[str, Updates]:
    """Each update alone, each component's together, and all of them."""
    named: dict[str, Updates] = {update: (update,) for update in updates}
    for component in COMPONENTS:
        named[f"every {component}"] = tuple(u for u in updates if u.startswith(component))
    named[EVERYTHING] = updates
    return named
