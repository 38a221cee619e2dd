"""Measuring whatever, besides the state and the action, can change a bit of a replay."""

import os
from collections.abc import Callable, Mapping

import torch
import transformers

from replaycert.certs.protocol import Precision
from replaycert.certs.terms import Environment
from replaycert.engine.forward import Network, Portability
from replaycert.engine.packed import kernel_of
from replaycert.kernels.known_answers import VERSION

# These change the instructions that torch's libraries use, without showing in its CPU capability.
INSTRUCTION_CAPS = (
    "ONEDNN_MAX_CPU_ISA",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "DNNL_MAX_CPU_ISA",
    "DNNL_DEFAULT_FPMATH_MODE",
    "MKL_ENABLE_INSTRUCTIONS",
    "MKL_CBWR",
)
# Despite their module, these switches govern the CPU's kernels too.
ATTENTION_KERNELS: dict[str, Callable[[], bool]] = {
    "flash": torch.backends.cuda.flash_sdp_enabled,
    "efficient": torch.backends.cuda.mem_efficient_sdp_enabled,
    "cudnn": torch.backends.cuda.cudnn_sdp_enabled,
}


def name_kernels(networks: Mapping[Precision, Network]) -> str:
    portability = networks["fp32"].portability
    if portability is None:
        names = (f"{p.upper()} {kernel_of(n.model, n.model.dtype)}" for p, n in networks.items())
        return ", ".join(names)
    if portability.inexact:
        return f"portable {VERSION} but for {' and '.join(portability.inexact)}, so not portable"
    return f"portable {VERSION}"


def portable_environment(kernels: str, portability: Portability) -> Environment:
    return Environment(
        torch=str(torch.__version__).partition("+")[0],  # its builds agree on what is exact
        transformers=transformers.__version__,
        device="cpu",
        cpu="",
        threads=0,
        attention="portable",
        matmul=kernels,
        one_pass=portability.one_pass,
    )


def local_environment(kernels: str, attention_kernel: str, device: torch.device) -> Environment:
    """Of a run whose bits belong to this machine, as it is set up now."""
    cuda = device.type == "cuda"
    backend = torch.backends.cuda if cuda else torch.backends.mkldnn
    rounding = backend.matmul.fp32_precision
    cpu = [torch.cpu.get_capabilities()["cpu_name"], torch.backends.cpu.get_cpu_capability()]
    cpu += [f"{name}={os.environ[name]}" for name in INSTRUCTION_CAPS if name in os.environ]
    attention = [attention_kernel]
    attention += [f"no {name}" for name, is_on in ATTENTION_KERNELS.items() if not is_on()]
    matmul = [kernels, *([] if rounding in ("none", "ieee") else [f"FP32 as {rounding}"])]
    if cuda and not torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction:
        matmul.append("BF16 summed in FP32")
    if not cuda and not torch.backends.mkldnn.enabled:
        matmul.append("no oneDNN")
    return Environment(
        torch=str(torch.__version__),
        transformers=transformers.__version__,
        device=torch.cuda.get_device_name(device) if cuda else "cpu",
        cpu=", ".join(cpu),
        threads=torch.get_num_threads(),
        attention=", ".join(attention),
        matmul=", ".join(matmul),
    )
