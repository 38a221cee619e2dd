"""The portable back end: a traced program, run on rows of any sequences in both precisions."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray
from torch import Tensor

from replaycert.certs.protocol import PRECISIONS, Precision
from replaycert.certs.terms import Environment
from replaycert.engine.environment import PORTABLE
from replaycert.engine.gpu_platform import GpuPlatform
from replaycert.engine.head_part import HeadPart
from replaycert.engine.kv_cache import Block, Pool, Slots, blocks_for
from replaycert.engine.platform import CpuPlatform, Platform, Staging
from replaycert.engine.row_tables import BackwardTables, ForwardTables, Tapes, tail_owner
from replaycert.engine.rows import Context, Floats, Gradient, Integers, Rows
from replaycert.kernels.cpu.library import CpuLibrary
from replaycert.kernels.gpu.buffer import Buffer
from replaycert.kernels.gpu.device import Device
from replaycert.kernels.program import Program
from replaycert.kernels.records import Space
from replaycert.kernels.tape import Weights, numbers_in_block
from replaycert.model.architecture import Architecture
from replaycert.model.hashing import hash_tensors
from replaycert.model.packed_weights import PackedWeights
from replaycert.wire.encoding import hasher

BYTES: dict[Precision, int] = {"fp32": 4, "bf16": 2}
HASHING_THREADS = 8
FEWEST_BLOCKS_FOR_THREADS = 8


class PortableBackend:
    is_portable = True

    def __init__(
        self,
        programs: Mapping[Precision, Program],
        panels: Sequence[PackedWeights],
        architecture: Architecture,
        library: CpuLibrary,
        gpu: Device | None = None,
    ) -> None:
        """With a `gpu`, that holds the panels and runs the passes. Logits are scored on the CPU."""
        self.panels = panels
        self._architecture, self._library = architecture, library
        platform: Platform = GpuPlatform(gpu) if gpu else CpuPlatform(library)
        self._platform, self.pass_scale = platform, platform.pass_scale
        narrow = [Weights(_address(each.bf16), True) for each in panels]
        wide = [Weights(_address(each.fp32), each.fp32 is each.bf16) for each in panels]
        self._shares_weights = wide == narrow
        self.tapes: dict[Precision, Tapes] = {
            "fp32": Tapes(programs["fp32"], wide, narrow, is_bf16=False, platform=platform),
            "bf16": Tapes(programs["bf16"], narrow, narrow, is_bf16=True, platform=platform),
        }
        numbers = sum(map(numbers_in_block, programs["fp32"].caches))
        self._pools = {each: Pool(numbers * BYTES[each], platform) for each in PRECISIONS}
        self.resumes = all(map(_can_resume, programs.values()))
        self._as_loaded = self._fingerprints()

    def cache_bytes(self) -> int:
        return sum(pool.used_bytes for pool in self._pools.values())

    def bytes_for(self, rows: Rows) -> int:
        room = (rows.after.cache or Slots()).room_for(tail_owner(rows))
        return blocks_for(len(rows.ids) - room) * self._pools[rows.after.precision].block_bytes

    def begin(self, asked: Rows | Gradient) -> ForwardTables | BackwardTables:
        if isinstance(asked, Gradient):
            return BackwardTables(asked)
        tapes, pool = self.tapes[asked.after.precision], self._pools[asked.after.precision]
        part = None
        if asked.logits_of is not None and tapes.may_split_head:
            head = self.panels[tapes.plain.program.ops[tapes.head].index]
            if isinstance(head.bf16, Tensor):  # a GPU reads it all sooner than it could gather it
                part = HeadPart(head.bf16, asked.logits_of)
        with self._library.standard_rounding():  # NumPy scales the writes
            return ForwardTables(asked, tapes, pool, self._architecture, part)

    def run(
        self, shares: Sequence[tuple[ForwardTables | BackwardTables, int]], threads: int
    ) -> None:
        """Both precisions share each read of the weights, unless those are wider than BF16.

        Rows with a part of the head run by themselves.
        """
        groups: dict[object, list[tuple[ForwardTables | BackwardTables, int]]] = {}
        for work, count in shares:
            is_apart = not self._shares_weights and isinstance(work, ForwardTables)
            matrices = work.head_part, work.precision if is_apart else None
            groups.setdefault(matrices, []).append((work, count))
        for group in groups.values():
            self._platform.run(partial(_table_of, group), group[0][0].tape, threads)
            for work, count in group:
                work.left -= count

    def parts_of(self, context: Context) -> dict[int, int]:
        size = self._pools[context.precision].block_bytes
        return dict.fromkeys((context.cache or Slots()).addresses.tolist(), size)

    def seal(self, context: Context) -> bytes:
        blocks = (context.cache or Slots()).blocks
        return self._digests(Block.seal, blocks, sum(not block.is_sealed for block in blocks))

    def inspect(self, context: Context, rehashes: bool) -> bytes:
        blocks = (context.cache or Slots()).blocks
        unhashed = len(blocks) if rehashes else 0
        return self._digests(lambda block: block.inspect(rehashes), blocks, unhashed)

    def logsumexp(self, logits: Floats) -> Floats:
        return self._library.logsumexp(logits)

    def exp(self, numbers: Floats) -> Floats:
        return self._library.exp(numbers)

    def gumbel(self, bits: NDArray[np.uint32]) -> Floats:
        return self._library.gumbel(bits)

    def environment(self, threads: int) -> Environment:
        return PORTABLE

    def count_hooks(self) -> int:
        """A program has no modules to hook."""
        return 0

    def count_changes(self) -> int:
        now = self._fingerprints()
        return len([each for each, was in zip(now, self._as_loaded, strict=True) if each != was])

    def hash_memory(self) -> bytes:
        contents = hasher("weights", max_threads=blake3.AUTO)
        for tapes in self.tapes.values():
            for table in tapes.plain.kept:
                contents.update(self._platform.read(table).data)
        for each in {_address(each): each for both in self.panels for each in both}.values():
            if isinstance(each, Tensor):
                hash_tensors(contents, [each])
            else:
                for part in each.in_parts():
                    contents.update(part.data)
        return contents.digest()

    def _digests(
        self, digest_of: Callable[[Block], bytes], blocks: Sequence[Block], unhashed: int
    ) -> bytes:
        """A GPU reads a prompt about as fast as one core can hash it, and leaves the cores idle."""
        if self._platform.is_host or unhashed < FEWEST_BLOCKS_FOR_THREADS:
            return b"".join(map(digest_of, blocks))
        with ThreadPoolExecutor(HASHING_THREADS) as threads:
            return b"".join(threads.map(digest_of, blocks))

    def _fingerprints(self) -> list[tuple[int, int]]:
        """Only a kernel can write to a GPU's panels, and nothing counts that."""
        return [
            (each._version, each.data_ptr()) if isinstance(each, Tensor) else (0, each.address)
            for both in self.panels
            for each in both
        ]


def _address(panels: Tensor | Buffer) -> int:
    return panels.data_ptr() if isinstance(panels, Tensor) else panels.address


def _table_of(
    shares: Sequence[tuple[ForwardTables | BackwardTables, int]], staging: Staging
) -> Integers:
    rows = np.concatenate([work.table_of(count, staging) for work, count in shares])
    sizes = [work.tape.bytes[Space.SCRATCH] for work, _ in shares]
    each_row = np.repeat(sizes, [count for _, count in shares])
    # In a backward pass, a row with no logits has no gradient of its own.
    scratch = staging.scratch(
        int(each_row.sum()), is_cleared=isinstance(shares[0][0], BackwardTables)
    )
    rows[:, Space.SCRATCH] = scratch + each_row.cumsum() - each_row
    return rows


def _can_resume(program: Program) -> bool:
    """Whether each block reads only its input, its own cache, and what precedes every block."""
    block, block_of, stored_in = -1, dict[int, int](), dict[int, int]()
    for op in program.ops:
        read = [block_of.get(value, -1) for value in op.inputs]
        if op.kind == "site" and program.sites[op.index].kind == "input":
            block, read = block + 1, []
        elif op.kind == "store":
            stored_in[op.index] = block
        elif op.kind == "attention":
            read.append(stored_in[program.attentions[op.index].cache])
        if set(read) - {-1, block}:
            return False
        block_of[op.out] = block
    return True
