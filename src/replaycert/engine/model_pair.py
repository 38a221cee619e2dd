"""One model in both precisions, and the measurements that show it is unchanged."""

import os
import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
import transformers
from blake3 import blake3
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from replaycert.certs.protocol import Precision
from replaycert.certs.terms import Environment, ModelIdentity
from replaycert.engine.forward import Network
from replaycert.engine.kernels import address, kernel_of, packed_bytes
from replaycert.engine.tokens import Tokens
from replaycert.wire.encoding import hasher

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


class ModelPair:
    def __init__(
        self, networks: Mapping[Precision, Network], identity: ModelIdentity, tokens: Tokens
    ) -> None:
        self.networks = networks
        self.identity = identity
        self.tokens = tokens
        self.device = networks["fp32"].model.device
        self.contents = self.contents_now = hash_weights(networks)
        """The digest of the weights in memory when they were loaded, and when last rehashed."""
        kernels = (f"{p.upper()} {kernel_of(m, m.dtype)}" for p, (m, _) in networks.items())
        self._kernel = ", ".join(kernels)
        self._modules = [m for network in networks.values() for m in network.model.modules()]
        self._as_loaded = list(map(_fingerprint, self._modules))

    def count_hooks(self) -> int:
        """Ours never outlive a pass, so any hook that is here is foreign."""
        everywhere = torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks
        return sum(map(len, everywhere)) + sum(
            len(m._forward_hooks) + len(m._forward_pre_hooks) + ("forward" in vars(m))
            for m in self._modules
        )

    def count_changes(self) -> int:
        now = map(_fingerprint, self._modules)
        changed = sum(a != b for a, b in zip(now, self._as_loaded, strict=True))
        return changed + (self.contents_now != self.contents)

    def rehash(self) -> bool:
        """Look for writes that a tensor's version misses. Once one is found, every run fails."""
        if self.contents_now == self.contents:
            self.contents_now = hash_weights(self.networks)
        return self.contents_now == self.contents

    def rehashed(self) -> tuple[bytes, bytes]:
        """The digest of the weights in memory as they were loaded, and as they are now."""
        self.rehash()
        return self.contents, self.contents_now

    def hash_rng(self, beyond_torch: bool) -> bytes:
        """The global generators. The model can draw only from torch's, but a finder from any."""
        rng = hasher("rng").update(torch.get_rng_state().numpy().tobytes())
        if beyond_torch:
            state: Any = np.random.get_state(legacy=True)
            rng.update(state[1].tobytes() + repr((state[2:], hash(random.getstate()[1]))).encode())
        if self.device.type == "cuda":
            rng.update(torch.cuda.get_rng_state(self.device).numpy().tobytes())
        return rng.digest()

    def environment(self) -> Environment:
        cuda = self.device.type == "cuda"
        backend = torch.backends.cuda if cuda else torch.backends.mkldnn
        rounding = backend.matmul.fp32_precision
        cpu = [torch.cpu.get_capabilities()["cpu_name"], torch.backends.cpu.get_cpu_capability()]
        cpu += [f"{name}={os.environ[name]}" for name in INSTRUCTION_CAPS if name in os.environ]
        attention: list[str] = [self.networks["fp32"].family.kernel]
        attention += [f"no {name}" for name, is_on in ATTENTION_KERNELS.items() if not is_on()]
        matmul = [self._kernel, *([] if rounding in ("none", "ieee") else [f"FP32 as {rounding}"])]
        if cuda and not torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction:
            matmul.append("BF16 summed in FP32")
        if not cuda and not torch.backends.mkldnn.enabled:
            matmul.append("no oneDNN")
        return Environment(
            torch=str(torch.__version__),
            transformers=transformers.__version__,
            device=torch.cuda.get_device_name(self.device) if cuda else "cpu",
            cpu=", ".join(cpu),
            threads=torch.get_num_threads(),
            attention=", ".join(attention),
            matmul=", ".join(matmul),
        )


def hash_weights(networks: Mapping[Precision, Network]) -> bytes:
    """The weights in memory. Derived buffers are left out, since their last bit varies by CPU."""
    contents = hasher("weights", max_threads=blake3.AUTO)
    for network in networks.values():
        for name, tensor in sorted(network.model.state_dict().items()):
            hash_tensors(contents.update(name.encode()), [tensor])
    return contents.digest()


def hash_tensors(contents: blake3, tensors: Iterable[Tensor]) -> blake3:
    for tensor in tensors:
        contents.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
        if tensor.is_mkldnn:
            contents.update(packed_bytes(tensor))
        else:
            contents.update(tensor.contiguous().view(-1).view(torch.uint8).cpu().numpy().data)
    return contents


def _fingerprint(module: nn.Module) -> list[object]:
    found: list[object] = [module.training, *module._modules.values()]
    for tensor in (*module._parameters.values(), *module._buffers.values()):
        if tensor is not None:
            found += address(tensor), tensor._version, tensor.requires_grad
    return found
