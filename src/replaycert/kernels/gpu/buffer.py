"""Memory on a device, which is freed with its last holder."""

import weakref
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from replaycert.kernels.gpu.device import Device

BYTES_AT_ONCE = 2**26


class Buffer:
    def __init__(self, device: Device, size: int) -> None:
        self.device, self.size = device, size
        self.address = device.allocate(max(size, 1))
        weakref.finalize(self, device.free, self.address).atexit = False

    def in_parts(self) -> Iterator[NDArray[np.uint8]]:
        """Its bytes, in order. Each part is overwritten by the next."""
        room = np.empty(min(self.size, BYTES_AT_ONCE), np.uint8)
        for start in range(0, self.size, BYTES_AT_ONCE):
            part = room[: self.size - start]
            self.device.download(self.address + start, part)
            yield part
