"""A libcuda that runs on the emulator, for the real `cuda-bindings` to call.

It checks what the driver's manual asks of a caller. It says nothing of what a card does with PTX.
A process can load only one libcuda, so this is for a process of its own.
"""

import ctypes
import subprocess
import threading
from ctypes import c_char_p, c_int, c_int64, c_void_p
from functools import partial
from itertools import count

import numpy as np

from replaycert.kernels.gpu import driver
from replaycert.kernels.gpu.device import Launch
from replaycert.kernels.gpu.emulator import Emulator

LOOKUP = """
void *(*find)(const char *);
int cuGetProcAddress_v2(const char *name, void **found) { *found = find(name); return 0; }
"""
OUT_OF_MEMORY, INVALID_CONTEXT, UNKNOWN = 2, 201, 999
CAPABILITY_MAJOR, CAPABILITY_MINOR, POOLS_SUPPORTED, MOST_SHARED = 75, 76, 115, 8
CARDS = [("A new card", 9, 0, 1), ("An old card", 7, 5, 1), ("A virtual card", 8, 0, 0)]
WORD = 2**32 - 1
"""The upper half of a register that holds an `int` is undefined."""


def give(address, value, kind=c_int64):
    kind.from_address(address).value = value


def array_at(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class StandInDriver:
    def __init__(self, folder):
        self.gpu, self.errors = Emulator(2**26), []
        self.kernels, self.functions, self.graphs, self.recording = {}, {}, {}, {}
        self.shared_bytes, self.handles, self.thread = {}, count(1), threading.local()
        path = folder / "libcuda.so.1"
        command = "cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", path, "-xc", "-"
        subprocess.run(command, input=LOOKUP.encode(), check=True)
        self._callbacks = [ctypes.CFUNCTYPE(c_void_p, c_char_p)(self._find)]
        find = c_void_p.in_dll(ctypes.CDLL(str(path)), "find")
        find.value = ctypes.cast(self._callbacks[0], c_void_p).value
        driver.ptx_of = partial(self._noted, driver.ptx_of)

    @property
    def depth(self):
        """Of this thread's stack of contexts."""
        return getattr(self.thread, "depth", 0)

    def _noted(self, ptx_of, kernel):
        ptx = ptx_of(kernel)
        self.kernels[ptx.encode()] = kernel
        return ptx

    def _find(self, name):
        method = getattr(self, name.decode(), None)
        if method is None:
            return None
        signature = ctypes.CFUNCTYPE(c_int, *[c_int64] * (method.__code__.co_argcount - 1))
        self._callbacks.append(signature(partial(self._answer, method)))
        return ctypes.cast(self._callbacks[-1], c_void_p).value

    def _answer(self, method, *arguments):
        if not self.depth and not method.__name__.startswith(("cuInit", "cuDevice", "cuCtxPush")):
            self.errors.append(f"{method.__name__} with no context")
            return INVALID_CONTEXT
        try:
            method(*arguments)
        except MemoryError:
            return OUT_OF_MEMORY
        except Exception as error:
            self.errors.append(f"{method.__name__}: {error!r}")
            return UNKNOWN
        return 0

    def _handle(self, out):
        give(out, handle := next(self.handles))
        return handle

    def cuInit(self, flags):
        assert flags & WORD == 0

    def cuDeviceGetCount(self, out):
        give(out, len(CARDS), c_int)

    def cuDeviceGet(self, out, index):
        give(out, index & WORD, c_int)

    def cuDeviceGetName(self, out, size, card):
        name = CARDS[card & WORD][0].encode() + b"\0\xff"
        ctypes.memmove(out, name, len(name))

    def cuDeviceGetAttribute(self, out, which, card):
        place = 1 + (CAPABILITY_MAJOR, CAPABILITY_MINOR, POOLS_SUPPORTED).index(which & WORD)
        give(out, CARDS[card & WORD][place], c_int)

    def cuDevicePrimaryCtxRetain(self, out, card):
        self.context = self._handle(out)

    def cuCtxPushCurrent(self, context):
        assert context == self.context
        self.thread.depth = self.depth + 1

    def cuCtxPopCurrent(self, out):
        self.thread.depth -= 1

    def cuStreamCreate(self, out, flags):
        self._handle(out)

    def cuStreamSynchronize(self, stream):
        assert stream not in self.recording

    def cuMemPoolCreate(self, out, wanted):
        assert array_at(wanted, 16).view(np.int32).tolist() == [1, 0, 1, 0]  # on device 0
        self.pool = self._handle(out)

    def cuMemPoolSetAttribute(self, pool, which, value):
        assert (pool, c_int64.from_address(value).value) == (self.pool, -1)

    def cuMemPoolGetAttribute(self, pool, which, out):
        give(out, self.gpu.total_bytes() - self.gpu.free_bytes())

    def cuMemPoolTrimTo(self, pool, kept):
        assert pool == self.pool

    def cuMemGetInfo(self, free, total):
        give(free, self.gpu.free_bytes())
        give(total, self.gpu.total_bytes())

    def cuMemAllocFromPoolAsync(self, out, size, pool, stream):
        assert pool == self.pool
        give(out, self.gpu.allocate(size))

    def cuMemFreeAsync(self, address, stream):
        assert stream not in self.recording
        self.gpu.free(address)

    def cuMemcpyHtoDAsync(self, address, source, size, stream):
        self.gpu.upload(address, array_at(source, size))

    def cuMemcpyDtoHAsync(self, destination, address, size, stream):
        self.gpu.download(address, array_at(destination, size))

    def cuMemsetD8Async(self, address, byte, size, stream):
        assert byte & 255 == 0
        self.gpu.clear(address, size)

    def cuModuleLoadData(self, out, ptx):
        assert not self.recording
        self.functions[self._handle(out)] = self.kernels[ctypes.string_at(ptx)]

    def cuModuleGetFunction(self, out, module, name):
        assert ctypes.string_at(name).decode() == self.functions[module].name
        give(out, module)

    def cuFuncSetAttribute(self, function, which, value):
        assert which & WORD == MOST_SHARED
        self.shared_bytes[function] = value & WORD

    def cuLaunchKernel(self, function, x, y, z, threads, ty, tz, shared, stream, given, extra):
        kernel = self.functions[function]
        shape = [each & WORD for each in (z, threads, ty, tz, shared)]
        assert shape == [1, kernel.threads, 1, 1, kernel.shared_bytes]
        assert kernel.shared_bytes <= self.shared_bytes[function]
        pointers = (c_int64 * kernel.argument_count).from_address(given)
        arguments = tuple(c_int64.from_address(each).value for each in pointers)
        launch = Launch(kernel, (x & WORD, y & WORD), arguments)
        if stream in self.recording:
            self.recording[stream].append(launch)
        else:
            self.gpu.launch(launch)

    def cuStreamBeginCapture(self, stream, mode):
        assert stream not in self.recording
        self.recording[stream] = []

    def cuStreamEndCapture(self, stream, out):
        self.graphs[self._handle(out)] = self.gpu.record(self.recording.pop(stream))

    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        self.graphs[self._handle(out)] = self.graphs[graph]

    def cuGraphLaunch(self, graph, stream):
        self.graphs[graph].replay()

    def cuGraphDestroy(self, graph):
        del self.graphs[graph]

    def cuGraphExecDestroy(self, graph):
        del self.graphs[graph]
