"""The CPU that the kernels are compiled for. It decides their speed, and never a bit."""

import os
import platform
from typing import NamedTuple

from llvmlite import binding

from replaycert.errors import BadInput

ARCHITECTURES = {"x86_64": "x86", "amd64": "x86", "aarch64": "arm", "arm64": "arm"}
BASELINES = {"x86": "x86-64", "arm": "generic"}
STANDARD_FLAGS = {"x86": 0x1F80, "arm": 0}
"""Round to nearest, and keep subnormal numbers."""


class Target(NamedTuple):
    architecture: str
    cpu: str
    features: str
    lanes: int
    """FP32 numbers in one of the kernels' vectors."""
    tile_rows: int
    """Rows that a matmul takes at once. Each needs two vectors of registers."""

    @property
    def tile_queries(self) -> int:
        """Queries that attention takes at once."""
        return 6 if self.lanes == 16 else 3

    @property
    def panel(self) -> int:
        """Outputs that a matmul takes at once."""
        return 2 * self.lanes


def is_supported() -> bool:
    return platform.machine().lower() in ARCHITECTURES


def chosen_target() -> Target:
    """This CPU, or as much of it as `REPLAYCERT_CPU` allows."""
    wanted = os.environ.get("REPLAYCERT_CPU") or "native"
    if wanted not in ("native", "avx2", "generic"):
        raise BadInput(f"REPLAYCERT_CPU is `native`, `avx2` or `generic`, not {wanted!r}")
    if not is_supported():
        raise BadInput(f"the portable kernels need x86-64 or AArch64, not {platform.machine()}")
    architecture = ARCHITECTURES[platform.machine().lower()]
    baseline = BASELINES[architecture]
    has = binding.get_host_cpu_features()
    has_avx2 = has.get("avx2") and has.get("fma")
    if wanted == "avx2":
        if not has_avx2:
            raise BadInput("REPLAYCERT_CPU is `avx2`, and this CPU lacks AVX2 or FMA")
        return Target(architecture, "haswell", "", lanes=8, tile_rows=6)
    if wanted == "generic":
        return Target(architecture, baseline, "", lanes=4, tile_rows=3)
    cpu, features = binding.get_host_cpu_name(), has.flatten()
    if architecture == "arm":
        return Target(architecture, cpu, features, lanes=8, tile_rows=5)  # two NEON registers
    if has.get("avx512f") and has.get("avx512bw"):
        return Target(architecture, cpu, features, lanes=16, tile_rows=13)
    if has_avx2:
        return Target(architecture, cpu, features, lanes=8, tile_rows=6)
    return Target(architecture, cpu, features, lanes=4, tile_rows=3)
