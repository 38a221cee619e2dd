"""The compiled kernels of this process, and what a call to one needs."""

import ctypes
import os
import struct
import threading
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from replaycert.kernels.native import compiler
from replaycert.kernels.native.program import STANDARD_FLAGS
from replaycert.kernels.native.target import Target, chosen_target

ELEMENTS = {torch.float32: "fp32", torch.bfloat16: "bf16"}
KEPT_SCRATCH_BYTES = 2**25

_LOADING = threading.Lock()


class _Scratch(threading.local):
    memory: torch.Tensor
    words = 0
    address = 0


class Library:
    """Its kernels keep no state and let go of the GIL, so any threads may call them at once."""

    def __init__(self, target: Target) -> None:
        self.target = target
        openmp = _openmp()
        self._has_threads = all(openmp.values())
        # With one thread they are never called, but the linker wants some address.
        self._engine = compiler.load(target, {name: found or 1 for name, found in openmp.items()})
        os.register_at_fork(after_in_child=self._lose_threads)
        self._kernels: dict[str, Callable[..., None]] = {}
        self._scratch = _Scratch()

    def __deepcopy__(self, _: object) -> "Library":
        return self

    def threads(self) -> int:
        return torch.get_num_threads() if self._has_threads else 1

    def call(self, name: str, *arguments: int) -> None:
        """Every argument is a whole number or an address."""
        if name not in self._kernels:
            signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))
            address = self._engine.get_function_address(name)
            if not address:
                raise KeyError(f"no kernel is named {name}")
            self._kernels[name] = signature(address)
        self._kernels[name](*arguments)

    def scratch(self, words: int) -> int:
        """The address of so many 32-bit words, which are this thread's until it next asks."""
        scratch = self._scratch
        if not words <= scratch.words <= max(words, KEPT_SCRATCH_BYTES // 4):
            scratch.memory = torch.empty(words, dtype=torch.int32, device="cpu")
            scratch.words, scratch.address = words, scratch.memory.data_ptr()
        return scratch.address

    @contextmanager
    def standard_rounding(self) -> Iterator[None]:
        """Undo `torch.set_flush_denormal` and its like on every thread, for a while."""
        threads = self.threads()
        slots = array("q", [STANDARD_FLAGS[self.target.architecture]] * threads)
        self.call("swap_flags", threads, slots.buffer_info()[0])
        try:
            yield
        finally:
            self.call("swap_flags", threads, slots.buffer_info()[0])

    def _lose_threads(self) -> None:
        """A forked child would wait for ever on its parent's pool."""
        self._has_threads = False


def library() -> Library:
    with _LOADING:
        return _library_for(chosen_target())


def fp32_bits(number: float) -> int:
    return int.from_bytes(struct.pack("<f", number), "little")


@cache
def _library_for(target: Target) -> Library:
    return Library(target)


def _openmp() -> dict[str, int | None]:
    """Torch's own threads spin between operators, so a second pool would fight them for cores."""
    loaded = ctypes.CDLL(torch._C.__file__)
    names = "GOMP_parallel", "omp_get_thread_num"
    found = {name: getattr(loaded, name, None) for name in names}
    return {name: each and ctypes.cast(each, ctypes.c_void_p).value for name, each in found.items()}
