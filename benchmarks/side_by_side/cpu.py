"""What CPU this is."""

import platform
from pathlib import Path

from llvmlite import binding


def cpu_name():
    """A virtual machine's brand name can be vague, so LLVM's name for the design follows it."""
    brand = platform.machine()
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            brand = line.partition(":")[2].strip()
    return f"{brand} ({binding.get_host_cpu_name()})"


def has_bf16_instructions():
    """Torch's own test also accepts AVX-512 without them, where it emulates them."""
    features = binding.get_host_cpu_features()
    return any(features.get(name) for name in ("avx512bf16", "amx-bf16", "bf16"))
