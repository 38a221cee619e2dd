"""How large each worker may be, so that all of them fit on a cluster's nodes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from replaycert.errors import BadInput

FreeResources = Mapping[str, float]
"""What is free on it, by Ray's names: `CPU`, `GPU`, and `memory` in bytes."""


class WorkerSize(NamedTuple):
    cores: int
    gpus: int
    memory: int


def size_workers(
    nodes: Sequence[FreeResources], workers: int, gpus: int, memory: int
) -> WorkerSize:
    """The most cores that each can have. No worker spans two nodes."""
    most = max((int(node.get("CPU", 0)) for node in nodes), default=0)
    for cores in range(most, 0, -1):
        size = WorkerSize(cores, gpus, memory)
        if _room(nodes, size) >= workers:
            return size
    needs = f"a core{', a GPU' if gpus else ''} and {memory / 1e9:.1f} GB"
    free = {name: sum(node.get(name, 0) for node in nodes) for name in ("CPU", "GPU", "memory")}
    raise BadInput(
        f"the Ray cluster has room for {_room(nodes, WorkerSize(1, gpus, memory))} worker(s), "
        f"not {workers}. Each needs {needs} on one node, and its {len(nodes)} node(s) have "
        f"{free['CPU']:g} core(s), {free['GPU']:g} GPU(s) and {free['memory'] / 1e9:.1f} GB free"
    )


def _room(nodes: Sequence[FreeResources], size: WorkerSize) -> int:
    needs = {"CPU": size.cores, "GPU": size.gpus, "memory": size.memory}
    return sum(
        min(int(node.get(name, 0) // need) for name, need in needs.items() if need)
        for node in nodes
    )
