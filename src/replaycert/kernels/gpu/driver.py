"""A card as a `Device`, through NVIDIA's driver. That makes machine code of the PTX itself."""

import ctypes
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np

from replaycert.errors import BadInput
from replaycert.kernels.cpu.library import address_of
from replaycert.kernels.gpu.compiler import ptx_of
from replaycert.kernels.gpu.device import USE_STOCK, Device, DeviceFault, Graph, Kernel, Launch

OLDEST_CAPABILITY = 8, 0
SPARE_BYTES = 2**31
"""Past so much freed memory, it goes back to the system and is not kept for later allocations."""

_OPENING = threading.Lock()


def open_device(index: int) -> Device:
    """The process's one handle on the card that `cuda:index` names."""
    with _OPENING:
        return _opened(index)


@cache
def _opened(index: int) -> Device:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise BadInput(
            f"the device cuda:{index} needs the package cuda-bindings: "
            f"pip install 'replaycert[cuda]'. Or {USE_STOCK}"
        ) from error
    try:
        return Cuda(driver, index)
    except (RuntimeError, MemoryError) as error:  # the first, too, if there is no driver
        raise BadInput(f"the device cuda:{index} is not available: {error}") from error


class Cuda:
    """All its work is on one stream, in the card's primary context, which torch shares."""

    def __init__(self, driver: Any, index: int) -> None:
        self._driver = driver
        self._call("cuInit", 0)
        count = self._call("cuDeviceGetCount")
        if index >= count:
            raise BadInput(f"the device cuda:{index} is not available: there are {count} GPU(s)")
        card = self._call("cuDeviceGet", index)
        self.name: str = self._call("cuDeviceGetName", 256, card).partition(b"\0")[0].decode()
        self._require_supported(card)
        self._context = self._call("cuDevicePrimaryCtxRetain", card)
        with self._current():
            apart = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self._stream = self._call("cuStreamCreate", apart)
            self._recording = self._call("cuStreamCreate", apart)
            self._pool = self._make_pool(index)
        self._functions: dict[Kernel, Any] = {}
        self._lock = threading.RLock()

    def total_bytes(self) -> int:
        with self._current():
            return int(self._call("cuMemGetInfo")[1])

    def free_bytes(self) -> int:
        with self._current():
            return int(self._call("cuMemGetInfo")[0]) + self._spare_bytes()

    def allocate(self, size: int) -> int:
        with self._current():
            return int(self._call("cuMemAllocFromPoolAsync", size, self._pool, self._stream))

    def free(self, address: int) -> None:
        # The collector calls this. After a fault every call fails, and the run has been told why.
        with suppress(DeviceFault), self._current():
            self._call("cuMemFreeAsync", address, self._stream)
            if self._spare_bytes() > SPARE_BYTES:
                self._call("cuStreamSynchronize", self._stream)
                self._call("cuMemPoolTrimTo", self._pool, 0)

    def upload(self, address: int, array: np.ndarray) -> None:
        self._transfer("cuMemcpyHtoDAsync", int(address), address_of(array), array)

    def download(self, address: int, array: np.ndarray) -> None:
        self._transfer("cuMemcpyDtoHAsync", address_of(array), int(address), array)

    def clear(self, address: int, size: int) -> None:
        with self._current():
            self._call("cuMemsetD8Async", int(address), 0, size, self._stream)

    def launch(self, launch: Launch) -> None:
        with self._current():
            self._launch(launch, self._stream)

    def record(self, launches: Sequence[Launch]) -> Graph:
        """On a stream of its own, so that no other thread's copy or free is recorded with them."""
        relaxed = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self._lock, self._current():
            for launch in launches:
                self._function(launch.kernel)  # which may load a module, so not while it records
            self._call("cuStreamBeginCapture", self._recording, relaxed)
            try:
                for launch in launches:
                    self._launch(launch, self._recording)
            except BaseException:
                self._driver.cuStreamEndCapture(self._recording)
                raise
            graph = self._call("cuStreamEndCapture", self._recording)
            try:
                ready = self._call("cuGraphInstantiate", graph, 0)
            finally:
                self._call("cuGraphDestroy", graph)
        recorded = _CudaGraph(lambda: self._replay(ready))
        weakref.finalize(recorded, self._destroy, ready).atexit = False
        return recorded

    def _replay(self, graph: Any) -> None:
        with self._current():
            self._call("cuGraphLaunch", graph, self._stream)

    def _destroy(self, graph: Any) -> None:
        with suppress(DeviceFault), self._current():
            self._call("cuGraphExecDestroy", graph)

    def _transfer(self, name: str, destination: int, source: int, array: np.ndarray) -> None:
        if not array.flags.c_contiguous:
            raise DeviceFault("an array that is not contiguous")
        with self._current():
            self._call(name, destination, source, array.nbytes, self._stream)
            self._call("cuStreamSynchronize", self._stream)

    def _launch(self, launch: Launch, stream: Any) -> None:
        kernel, grid, arguments = launch
        given = tuple(map(int, arguments)), (ctypes.c_int64,) * len(arguments)
        shape = *grid, 1, kernel.threads, 1, 1, kernel.shared_bytes
        self._call("cuLaunchKernel", self._function(kernel), *shape, stream, given, 0)

    def _function(self, kernel: Kernel) -> Any:
        with self._lock:
            if kernel not in self._functions:
                module = self._call("cuModuleLoadData", ptx_of(kernel).encode() + b"\0")
                function = self._call("cuModuleGetFunction", module, kernel.name.encode())
                attributes = self._driver.CUfunction_attribute
                most_shared = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                self._call("cuFuncSetAttribute", function, most_shared, kernel.shared_bytes)
                self._functions[kernel] = function
            return self._functions[kernel]

    def _require_supported(self, card: Any) -> None:
        def attribute(name: str) -> int:
            which = getattr(self._driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(self._call("cuDeviceGetAttribute", which, card))

        major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        if (major, minor) < OLDEST_CAPABILITY:
            raise BadInput(
                f"the device {self.name} has compute capability {major}.{minor}, and the "
                f"portable kernels need 8.0 or later. {USE_STOCK}"
            )
        if not attribute("MEMORY_POOLS_SUPPORTED"):
            raise BadInput(
                f"the device {self.name} has no memory pools, which the portable kernels need. "
                f"{USE_STOCK}"
            )

    def _make_pool(self, index: int) -> Any:
        """The driver's own allocator, which is quick enough for each block of the KV cache."""
        driver, wanted = self._driver, self._driver.CUmemPoolProps()
        wanted.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        wanted.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        wanted.location.id = index
        pool = self._call("cuMemPoolCreate", wanted)
        # By default it would give all its spare memory back at each wait.
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        self._call("cuMemPoolSetAttribute", pool, threshold, driver.cuuint64_t(2**64 - 1))
        return pool

    def _spare_bytes(self) -> int:
        attributes = self._driver.CUmemPool_attribute
        reserved, used = (
            int(self._call("cuMemPoolGetAttribute", self._pool, attribute))
            for attribute in (
                attributes.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
                attributes.CU_MEMPOOL_ATTR_USED_MEM_CURRENT,
            )
        )
        return reserved - used

    @contextmanager
    def _current(self) -> Iterator[None]:
        """A context is current for one thread. Any may call, and each is left as it was."""
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()

    def _call(self, name: str, *arguments: object) -> Any:
        status, *results = getattr(self._driver, name)(*arguments)
        if status == self._driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError(f"the GPU is out of memory, in {name}")
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise DeviceFault(f"{name} gave {status.name}")
        return results[0] if len(results) == 1 else results


class _CudaGraph:
    def __init__(self, replay: Callable[[], None]) -> None:
        self._replay = replay

    def replay(self) -> None:
        self._replay()
