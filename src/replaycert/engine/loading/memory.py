"""How much memory a model needs, and how much this process can still have."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import nn

from replaycert.engine.kernel_choice import Kernels
from replaycert.engine.portable.weights import matrices_of

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


class _Accounting(NamedTuple):
    folder: str
    limit: str
    usage: str
    cache: tuple[str, str]
    """The lines of `memory.stat` that count cached files, which the kernel can take back."""


V1 = _Accounting(
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
V2 = _Accounting("", "memory.max", "memory.current", ("active_file", "inactive_file"))


def needed_bytes(skeleton: nn.Module, kernels: Kernels, is_bf16: bool) -> int:
    """For the weights in both precisions. `is_bf16` is of the checkpoint."""
    sizes = [parameter.numel() for parameter in skeleton.parameters()]
    if kernels == "portable" and is_bf16:
        matrices = {skeleton.get_parameter(name) for name in matrices_of(skeleton)}
        in_panels = sum(matrix.numel() for matrix in matrices)
        return 2 * in_panels + 6 * (sum(sizes) - in_panels)
    if kernels == "packed":  # a tied head is packed apart, and the probe transposes each matrix
        return 8 * sum(sizes) + 6 * max(sizes)
    return 6 * sum(sizes)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return min((psutil.virtual_memory().available, *_room_in_cgroups()))


def _room_in_cgroups() -> Iterator[int]:
    """Under each limit from this process's group up. A container may show only the top one."""
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        accounting, own = V1 if controllers else V2, Path(path.lstrip("/"))
        for group in (own, *own.parents):
            room = _room(CGROUPS / accounting.folder / group, accounting)
            if room is not None:
                yield room


def _room(group: Path, accounting: _Accounting) -> int | None:
    try:
        limit = int((group / accounting.limit).read_text())
        used = int((group / accounting.usage).read_text())
        counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
    except (OSError, ValueError):  # no such group, or a limit of "max"
        return None
    cached = sum(int(counts.get(name, 0)) for name in accounting.cache)
    return max(0, limit - used + cached)
