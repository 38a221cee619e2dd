"""One model in both precisions, and the measurements that show it is unchanged."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules import module as torch_module

from replaycert.certs.protocol import Precision
from replaycert.certs.terms import Environment, ModelIdentity
from replaycert.engine.environment import local_environment, name_kernels, portable_environment
from replaycert.engine.forward import Network
from replaycert.engine.hashing import hash_memory
from replaycert.engine.kernel_choice import Kernels
from replaycert.engine.packed import address
from replaycert.engine.tokens import Tokens
from replaycert.wire.encoding import hasher


class ModelPair:
    def __init__(
        self,
        networks: Mapping[Precision, Network],
        identity: ModelIdentity,
        tokens: Tokens,
        kernels: Kernels,
    ) -> None:
        self.networks = networks
        self.identity = identity
        self.tokens = tokens
        self.kernels = kernels
        self.device = networks["fp32"].model.device
        self.contents = self.contents_now = self._hash()
        """The digest of the weights in memory when they were loaded, and when last rehashed."""
        self._portability = networks["fp32"].portability
        self.one_pass = self._portability is not None and self._portability.one_pass
        self._named_kernels = name_kernels(networks)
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
            self.contents_now = self._hash()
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
        if self._portability is None:
            attention = self.networks["fp32"].family.kernel
            return local_environment(self._named_kernels, attention, self.device)
        if self._portability.inexact:
            return local_environment(self._named_kernels, "portable", self.device)
        return portable_environment(self._named_kernels, self._portability)

    def _hash(self) -> bytes:
        return hash_memory(network.model for network in self.networks.values())


def _fingerprint(module: nn.Module) -> list[object]:
    found: list[object] = [module.training, *module._modules.values()]
    for tensor in (*module._parameters.values(), *module._buffers.values()):
        if tensor is not None:
            found += address(tensor), tensor._version, tensor.requires_grad
    return found
