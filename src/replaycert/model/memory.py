"""How much memory a model needs, and how much this process can still have."""

import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import nn

from replaycert.certs.protocol import Precision
from replaycert.errors import BadInput
from replaycert.kernels.gpu import driver
from replaycert.kernels.gpu.device import Device
from replaycert.model.building import DTYPES, matrices_of
from replaycert.model.kernel_choice import Kernels

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")
ALLOCATION_FAILED = re.compile(
    "can.t allocate memory|not enough memory|out of memory|bad_alloc|ALLOC_FAILED"
)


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


class Sizes(NamedTuple):
    """How many numbers a model has."""

    in_matrices: int
    in_all: int


def sizes_of(skeleton: nn.Module) -> Sizes:
    matrices = {skeleton.get_parameter(name) for name in matrices_of(skeleton)}
    return Sizes(
        *(sum(each.numel() for each in part) for part in (matrices, skeleton.parameters()))
    )


def needed_bytes(
    sizes: Sizes, kernels: Kernels, is_bf16: bool, precisions: Sequence[Precision]
) -> int:
    """For the weights. `is_bf16` is of the checkpoint."""
    shared = sizes.in_matrices if kernels == "portable" and is_bf16 else 0
    each_weight = sum(DTYPES[precision].itemsize for precision in precisions)
    return 2 * shared + each_weight * (sizes.in_all - shared)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        gpu = _gpu(device)
        free = gpu.free_bytes() if gpu else torch.cuda.mem_get_info(device)[0]
        if torch.cuda.is_initialized():
            free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return free
    rooms = [room for _, room in _limits()]
    return min((psutil.virtual_memory().available, *rooms))


def most_bytes(device: torch.device) -> int:
    """If nothing else were running."""
    if device.type == "cuda":
        gpu = _gpu(device)
        return gpu.total_bytes() if gpu else torch.cuda.mem_get_info(device)[1]
    limits = [limit for limit, _ in _limits()]
    return min((psutil.virtual_memory().total, *limits))


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU torch raises a plain RuntimeError, which only its message tells from others."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(ALLOCATION_FAILED.search(str(error)))


def _gpu(device: torch.device) -> Device | None:
    """None for a card that only torch can use."""
    try:
        return driver.open_device(device.index or 0)
    except BadInput:
        return None


def _limits() -> Iterator[tuple[int, int]]:
    """Each limit and the room under it: of address space, and from this process's group up."""
    if sys.platform == "linux":
        process = psutil.Process()
        limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if limit != psutil.RLIM_INFINITY:
            yield limit, max(0, limit - process.memory_info().vms)
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        accounting, own = V1 if controllers else V2, Path(path.lstrip("/"))
        for group in (own, *own.parents):
            found = _limit_of(CGROUPS / accounting.folder / group, accounting)
            if found:  # a container may show only the top one
                yield found


def _limit_of(group: Path, accounting: _Accounting) -> tuple[int, int] | None:
    try:
        limit = int((group / accounting.limit).read_text())
        used = int((group / accounting.usage).read_text())
        counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
    except (OSError, ValueError):  # no such group, or a limit of "max"
        return None
    cached = sum(int(counts.get(name, 0)) for name in accounting.cache)
    return limit, max(0, limit - used + cached)
