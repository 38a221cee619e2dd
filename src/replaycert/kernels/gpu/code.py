"""What a kernel asks of its machine. It is written for one thread of a block, as one function.

A load or a store of n bytes needs an address that is a multiple of n, or of 16 if n is more.
"""

from abc import abstractmethod
from collections.abc import Iterator

from replaycert.kernels.code import Code
from replaycert.kernels.gpu.device import Kernel
from replaycert.kernels.values import I32, I64, SIZES, Element, IrOperand, IrValue, MemoryArray


def alignment_of(array: MemoryArray, lanes: int | None) -> int:
    return min(SIZES[array.element] * (lanes or 1), 16)


class GpuCode(Code):
    kernel: Kernel
    thread: IrValue
    """Its number in the block."""
    x: IrValue
    y: IrValue
    """The block's place in the grid."""
    _shared: IrValue

    def shared(self, element: Element, offset: IrOperand = 0) -> MemoryArray:
        """The block's shared memory, from so many bytes on. It starts dirty."""
        return MemoryArray(self._shared + offset, element, is_shared=True)

    def spans(self, start: IrOperand, stop: IrValue) -> Iterator[tuple[IrValue, int | None]]:
        """The block's threads share the range out. So do they in `copy` and `clear`."""
        with self.loop(self.thread + start, stop, self.kernel.threads) as index:
            yield index, None

    def from_lane(self, value: IrValue, lane: IrOperand) -> IrValue:
        """The number that this lane of the warp holds. All 32 must ask together."""
        source = (self.integer(lane) & 31).cast("trunc", I32)
        bits = value.bits() if value.is_float else value
        if bits.element == I32:
            found = self._shuffle(bits, source)
        else:
            low, high = (
                self._shuffle(half.cast("trunc", I32), source).cast("zext", I64)
                for half in (bits, bits >> 32)
            )
            found = high << 32 | low
        return found.from_bits() if value.is_float else found

    @abstractmethod
    def barrier(self) -> None:
        """Every thread of the block waits at this very barrier, and sees what the others stored."""

    @abstractmethod
    def copy_async(self, source: MemoryArray, destination: MemoryArray, size: int = 16) -> None:
        """Begin to copy 4, 8 or 16 bytes from global memory to shared memory."""

    @abstractmethod
    def commit_copies(self) -> None:
        """Close a group of this thread's copies, which may be empty."""

    @abstractmethod
    def wait_for_copies(self, pending: int = 0) -> None:
        """Until all but this thread's latest groups have arrived. Others then need a barrier."""

    @abstractmethod
    def _shuffle(self, bits: IrValue, lane: IrValue) -> IrValue:
        """Both have 32 bits."""
