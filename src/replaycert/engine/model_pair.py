"""One model in both precisions, and the measurements that show it is unchanged."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from replaycert.certs.protocol import Precision
from replaycert.certs.terms import Environment, ModelIdentity
from replaycert.engine.environment import local_environment, name_kernels, portable_environment
from replaycert.engine.hashing import hash_memory
from replaycert.engine.kernel_choice import Kernels
from replaycert.engine.module_watch import ModuleWatch
from replaycert.engine.passes import Network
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
        self.anatomy = networks["fp32"].anatomy
        self.device = networks["fp32"].model.device
        self.contents = self.contents_now = self._hash()
        """The digest of the weights in memory when they were loaded, and when last rehashed."""
        self._portability = networks["fp32"].portability
        self.one_pass = self._portability is not None and self._portability.one_pass
        self._named_kernels = name_kernels(networks)
        self._watch = ModuleWatch(network.model for network in networks.values())

    def count_hooks(self) -> int:
        return self._watch.count_hooks()

    def count_changes(self) -> int:
        changes = self._watch.count_changes()
        return changes if self.contents_now == self.contents else changes + 1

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
        if self._portability is None or self._portability.inexact:
            return local_environment(self._named_kernels, self.networks["fp32"])
        return portable_environment(self._named_kernels, self._portability)

    def _hash(self) -> bytes:
        return hash_memory(network.model for network in self.networks.values())
