"""A loaded model, its scheduler and its caches, and the measurements that show it is unchanged."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from replaycert.certs.terms import Environment, ModelIdentity
from replaycert.engine.backend import Backend
from replaycert.engine.memo import Memo
from replaycert.engine.prefix_cache import PrefixCache
from replaycert.engine.scheduler import Scheduler, SchedulerHandle
from replaycert.model.architecture import Architecture
from replaycert.model.kernel_choice import Kernels
from replaycert.model.memory import free_bytes
from replaycert.model.source import BaseSource
from replaycert.wire.encoding import hasher

SHARE_OF_FREE_MEMORY = 0.5
"""The KV cache may grow to so much of what was free once the model had been loaded."""
SCORED_MESSAGES = 16_384
"""So many messages' scores for a policy's topics are kept."""


class Engine:
    """Any number of threads may use it at once. Their rows share passes."""

    def __init__(
        self,
        backend: Backend,
        source: BaseSource,
        identity: ModelIdentity,
        architecture: Architecture,
        software: str,
        cache_bytes: int,
    ) -> None:
        """`cache_bytes` bounds what is kept of prompts that no run is using."""
        self.backend, self.identity, self.architecture = backend, identity, architecture
        self.tokens, self.device, self.software = source.tokens, source.device, software
        self.is_portable = backend.is_portable
        self.kernels: Kernels = "portable" if backend.is_portable else "stock"
        self.prefixes = PrefixCache(backend, cache_bytes)
        self.derived = Memo()
        """What follows from a prompt alone, such as its unsteered scores."""
        self.topic_scores = Memo(SCORED_MESSAGES)
        capacity = max(cache_bytes, int(SHARE_OF_FREE_MEMORY * free_bytes(source.device)))
        self.scheduler = Scheduler(backend, self.tokens, capacity, self.prefixes.drop_oldest)
        self.contents = self.contents_now = backend.hash_memory()
        """The digest of the weights in memory when they were loaded, and when last rehashed."""

    def client(
        self, is_stopped: Callable[[], object] = lambda: False, threads: int = 0
    ) -> SchedulerHandle:
        """For one run. On stock kernels its bits depend on `threads`, the caller's by default."""
        return self.scheduler.client(threads or torch.get_num_threads(), is_stopped)

    def environment(self, threads: int = 0) -> Environment:
        return self.backend.environment(threads or torch.get_num_threads())

    def forget(self) -> None:
        """Whatever it keeps between runs, since one has failed or memory has run out."""
        self.prefixes.clear()
        self.derived.clear()
        self.topic_scores.clear()

    def close(self) -> None:
        self.scheduler.close()

    def count_changes(self) -> int:
        changes = self.backend.count_changes()
        return changes if self.contents_now == self.contents else changes + 1

    def rehash(self) -> bool:
        """Look for writes that a tensor's version misses. Once one is found, every run fails."""
        with self.scheduler.between_passes:
            if self.contents_now == self.contents:
                self.contents_now = self.backend.hash_memory()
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
        if self.device.type == "cuda" and not self.is_portable:
            rng.update(torch.cuda.get_rng_state(self.device).numpy().tobytes())
        return rng.digest()
