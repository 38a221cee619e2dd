"""Measuring whatever, besides the state and the action, can change a bit of a replay."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING

import torch
import transformers

from replaycert.certs.terms import Environment
from replaycert.engine.switches import steady
from replaycert.errors import BadInput
from replaycert.kernels.cpu.library import VERSION

if TYPE_CHECKING:  # importing it takes a second
    from transformers import PreTrainedModel

SOFTWARE = f"torch {torch.__version__}, transformers {transformers.__version__}"
PORTABLE = Environment(
    torch="",
    transformers="",
    device="cpu",
    cpu="",
    threads=0,
    attention="portable",
    matmul=f"portable {VERSION}",
    one_pass=True,
)

# These change the instructions that torch's libraries use, without showing in its CPU capability.
INSTRUCTION_CAPS = (
    "ONEDNN_MAX_CPU_ISA",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "DNNL_MAX_CPU_ISA",
    "DNNL_DEFAULT_FPMATH_MODE",
    "MKL_ENABLE_INSTRUCTIONS",
    "MKL_CBWR",
)
CUBLAS_SETTINGS = (
    "CUBLAS_WORKSPACE_CONFIG",
    "CUBLASLT_WORKSPACE_SIZE",
    "DISABLE_ADDMM_CUDA_LT",
    "PYTORCH_TUNABLEOP_ENABLED",
)
TF32_OVERRIDES = "NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"
KERNEL_PACKAGES = frozenset({"causal_conv1d", "fla", "mamba_ssm"})
"""A hybrid's code calls these in place of torch if they are installed, and run on its device."""
# Despite their module, these switches govern the CPU's kernels too.
ATTENTION_KERNELS: dict[str, Callable[[], bool]] = {
    "flash": torch.backends.cuda.flash_sdp_enabled,
    "efficient": torch.backends.cuda.mem_efficient_sdp_enabled,
    "cudnn": torch.backends.cuda.cudnn_sdp_enabled,
}


def local_environment(model: PreTrainedModel, threads: int, packages: Set[str]) -> Environment:
    """Of a run whose bits belong to this machine, as a pass will find it.

    `packages` are those whose kernels its code calls.
    """
    device = model.device
    is_cuda = device.type == "cuda"
    cpu = [torch.cpu.get_capabilities()["cpu_name"], torch.backends.cpu.get_cpu_capability()]
    with steady(device):
        attention = [f"no {name}" for name, is_on in ATTENTION_KERNELS.items() if not is_on()]
        switches = list(_switches(is_cuda))
        if is_cuda:
            switches += _cuda_switches()
    return Environment(
        torch=str(torch.__version__),
        transformers=transformers.__version__,
        device=torch.cuda.get_device_name(device) if is_cuda else "cpu",
        cpu=", ".join([*cpu, *_set_variables(INSTRUCTION_CAPS)]),
        threads=threads,
        attention=", ".join([str(model.config._attn_implementation), *attention]),
        matmul=", ".join(["stock", *switches, *sorted(packages)]),
    )


@contextmanager
def watching_kernel_packages() -> Iterator[set[str]]:
    """The set gains the name and version of each that this thread calls, and of their compiler."""
    found: set[str] = set()
    watched = KERNEL_PACKAGES | {"triton"}

    def note(frame: FrameType, event: str, argument: object) -> None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in watched:
            found.add(package)

    earlier, named = sys.getprofile(), set[str]()
    is_needed = bool(KERNEL_PACKAGES & sys.modules.keys())
    if is_needed:
        sys.setprofile(note)
    try:
        yield named
    finally:
        if is_needed:
            sys.setprofile(earlier if callable(earlier) else None)
    for package in found:
        named.add(f"{package} {getattr(sys.modules[package], '__version__', 'unversioned')}")


def require_true_fp32(device: torch.device) -> None:
    """No switch of torch's outranks these."""
    forced = [name for name in TF32_OVERRIDES if os.environ.get(name, "0") not in ("", "0")]
    if forced and device.type == "cuda":
        raise BadInput(f"{forced[0]} computes FP32 as TF32. Unset it, since replay needs true FP32")


def _switches(is_cuda: bool) -> Iterator[str]:
    rounding = (torch.backends.cuda if is_cuda else torch.backends.mkldnn).matmul.fp32_precision
    if rounding not in ("none", "ieee"):
        yield f"FP32 as {rounding}"
    if is_cuda and not torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction:
        yield "BF16 summed in FP32"
    if not is_cuda and not torch.backends.mkldnn.enabled:
        yield "no oneDNN"


def _cuda_switches() -> Iterator[str]:
    cuda = torch.backends.cuda
    yield f"CUDA {torch.version.cuda}"
    if torch.backends.cuda.is_built():
        yield f"BLAS {cuda.preferred_blas_library()}"
    if not cuda.matmul.allow_bf16_reduced_precision_reduction_split_k:
        yield "no split-K"
    if cuda.fp16_bf16_reduction_math_sdp_allowed():
        yield "attention summed in BF16"
    if torch.are_deterministic_algorithms_enabled():
        yield "deterministic algorithms"
    if torch.backends.cudnn.benchmark:
        yield "cuDNN autotuned"
    yield from _set_variables(CUBLAS_SETTINGS)


def _set_variables(names: Iterable[str]) -> list[str]:
    return [f"{name}={os.environ[name]}" for name in names if name in os.environ]
