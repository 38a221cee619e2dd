"""The KV cache: blocks of slots, taken as tokens come and shared by reference.

A slot is written once. A block goes back to its pool when the last context that holds it is gone.
"""

from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaycert.engine.platform import Memory, Platform
from replaycert.engine.rows import Integers
from replaycert.kernels.records import SLOTS
from replaycert.wire.encoding import hasher

SPARE_BYTES = 2**27
"""A pool keeps so much for later blocks, and gives the rest back to the system."""


class Pool:
    """Of one precision's blocks. Only the scheduler's thread takes any."""

    def __init__(self, block_bytes: int, platform: Platform) -> None:
        self.block_bytes, self.platform = block_bytes, platform
        self.spare: deque[Memory] = deque()
        self._made = 0

    @property
    def used_bytes(self) -> int:
        return (self._made - len(self.spare)) * self.block_bytes

    def take(self, owner: object) -> "Block":
        while len(self.spare) > 1 and len(self.spare) * self.block_bytes > SPARE_BYTES:
            self.spare.popleft()
            self._made -= 1
        if not self.spare:
            self.spare.append(self.platform.allocate(self.block_bytes))
            self._made += 1
        return Block(self, self.spare.pop(), owner)


class Block:
    def __init__(self, pool: Pool, memory: Memory, owner: object) -> None:
        self._pool, self._memory = pool, memory
        self._is_array = pool.platform.is_host
        """An array is closed to writing once it is sealed. Only a kernel can write to a GPU's."""
        self.memory = memory.view() if self._is_array else memory
        self.address = pool.platform.address(memory)
        self.owner = owner
        """Only this one's rows may fill its other slots."""
        self.filled = 0
        self._sealed: tuple[bytes, int] | None = None

    @property
    def is_sealed(self) -> bool:
        return self._sealed is not None

    def has_room_for(self, owner: object) -> bool:
        return self._sealed is None and self.owner is owner and self.filled < SLOTS

    def seal(self) -> bytes:
        """Its digest when it was first sealed."""
        if self._sealed is None:
            if self._is_array:
                self.memory.flags.writeable = False
            self._sealed = self._hash(), self.filled
        return self._sealed[0]

    def inspect(self, rehashes: bool) -> bytes:
        """That digest, unless it has since been added to, opened to writing, or written."""
        digest = self.seal()
        is_open = self._is_array and self.memory.flags.writeable
        if self._sealed != (digest, self.filled) or is_open:
            return b""
        return self._hash() if rehashes else digest

    def read(self) -> NDArray[np.uint8]:
        """Its layout is the same on every machine, and so is its digest."""
        return self._pool.platform.read(self.memory)

    def _hash(self) -> bytes:
        return hasher("snapshot").update(self.read().data).digest()

    def __del__(self) -> None:
        self._pool.spare.append(self._memory)


class Slots(NamedTuple):
    """Where some tokens' keys and values are, in order."""

    blocks: tuple[Block, ...] = ()
    addresses: Integers = np.zeros(0, np.int64)
    slots: Integers = np.zeros(0, np.int64)
    """For each token, counted through the blocks."""

    def cut(self, size: int) -> "Slots":
        used = int(self.slots[size - 1]) // SLOTS + 1 if size else 0
        return Slots(self.blocks[:used], self.addresses[:used], self.slots[:size])

    @property
    def dead(self) -> int:
        """How many slots among its own hold rows that were cut off."""
        return int(self.slots[-1]) + 1 - len(self.slots) if len(self.slots) else 0

    def room_for(self, owner: object) -> int:
        """In its last block."""
        if self.blocks and self.blocks[-1].has_room_for(owner):
            return SLOTS - self.blocks[-1].filled
        return 0

    def extended(self, count: int, owner: object, pool: Pool) -> "Slots":
        room = self.room_for(owner)
        taken = [pool.take(owner) for _ in range(blocks_for(count - room))]
        if taken and owner is None:  # a prompt's last block is sealed with its empty slots
            pool.platform.clear(taken[-1].memory)
        blocks, first = (*self.blocks, *taken), len(self.blocks) * SLOTS - room
        for index in range(first // SLOTS, len(blocks)):
            blocks[index].filled = min(first + count - index * SLOTS, SLOTS)
        addresses = self.addresses
        if taken:
            addresses = np.append(addresses, [block.address for block in taken])
        return Slots(blocks, addresses, np.append(self.slots, np.arange(first, first + count)))


def blocks_for(tokens: int) -> int:
    return max(0, -(-tokens // SLOTS))
