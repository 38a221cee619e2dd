"""A program laid out to run: a place in memory for each value, and a table of instructions."""

import struct
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, get_args

import numpy as np

from replaycert.kernels.elementary import FUNCTIONS
from replaycert.kernels.program import ACROSS_ROWS, BINARY, CacheSpec, Op, OpKind, Program, padded
from replaycert.kernels.records import SLOTS, Instruction, Space

KINDS = {kind: number for number, kind in enumerate(get_args(OpKind))}
FUNCTION_NUMBERS = {name: number for number, name in enumerate(FUNCTIONS)}
IN_PLACE = frozenset({"function", "site", "site_gradient", *BINARY})


class Weights(NamedTuple):
    """Where a matrix lies, in the layout of the kernels that read it."""

    address: int
    is_bf16: bool


class Tape:
    def __init__(
        self,
        program: Program,
        weights: Sequence[Weights],
        is_bf16: bool = False,
        saves: frozenset[int] = frozenset(),
        saved: Mapping[int, int] | None = None,
    ) -> None:
        """It `saves` some values for a backward pass, whose tape knows where they are `saved`."""
        self.program = program
        self.windows = sorted({attention.window for attention in program.attentions})
        self.places = dict(saved or {})
        self.bytes = dict.fromkeys(Space, 0)
        """For each row."""
        self.constants = self._place_constants()
        self._place_values(saves)
        self._weights, self._is_bf16 = weights, is_bf16
        self._caches = [0, *accumulate(map(numbers_in_block, program.caches))]
        end = Instruction(KINDS["end"], 0, 0, 0)
        self.instructions = np.array([*map(self._instruction, program.ops), end], np.int64)
        across = [at for at, op in enumerate(program.ops) if op.kind in ACROSS_ROWS]
        self.stage_ends = np.array([*across, len(program.ops)], np.int64)
        self.widest_head = max((max(c.key_width, c.value_width) for c in program.caches), default=0)
        self.widest_product = max(map(self._numbers_in_tile, program.ops), default=0)
        self.at_site = {
            program.sites[op.index]: at
            for at, op in enumerate(program.ops)
            if op.kind in ("site", "site_gradient")
        }

    def _numbers_in_tile(self, op: Op) -> int:
        if op.kind not in ("linear", "linear_gradient"):
            return 0
        matrix = self.program.matrices[op.index]
        return padded(matrix.inputs) + (0 if op.kind == "linear" else padded(matrix.outputs))

    def _place_constants(self) -> np.ndarray:
        parts = []
        for value, data in self.program.constants.items():
            self.places[value] = self._take(Space.CONSTANTS, value)
            parts.append(data.ljust(self._room(value), b"\0"))
        return np.frombuffer(b"".join(parts), np.uint8)

    def _place_values(self, saves: frozenset[int]) -> None:
        program = self.program
        last_use = {v: at for at, op in enumerate(program.ops) for v in (op.out, *op.inputs)}
        owners = self._owners(last_use, saves)
        spaces = {owners.get(value, value): Space.SAVED for value in saves}
        spaces[owners.get(program.result, program.result)] = Space.RESULT
        for owner, space in spaces.items():
            self.places[owner] = self._take(space, owner)
        ends: dict[int, int] = {}
        for value, at in last_use.items():
            owner = owners.get(value, value)
            ends[owner] = max(at, ends.get(owner, 0))
        free: dict[int, list[int]] = {}  # by their room, of which a model has few sizes
        for at, op in enumerate(program.ops):
            owner = owners.get(op.out, op.out)
            if owner not in self.places:
                spare = free.get(self._room(owner))
                self.places[owner] = spare.pop() if spare else self._take(Space.SCRATCH, owner)
            self.places[op.out] = self.places[owner]
            for each in {owners.get(value, value) for value in (op.out, *op.inputs)}:
                if ends[each] == at and self.places[each] % len(Space) == Space.SCRATCH:
                    free.setdefault(self._room(each), []).append(self.places[each])

    def _owners(self, last_use: Mapping[int, int], saves: frozenset[int]) -> dict[int, int]:
        """For each value that overwrites an input, the first value to have had its room."""
        owners: dict[int, int] = {}
        sizes = self.program.sizes
        for at, op in enumerate(self.program.ops):
            for value in op.inputs if op.kind in IN_PLACE else ():
                is_ours = value not in self.places and value not in saves
                if is_ours and last_use[value] == at and sizes[value] == sizes[op.out]:
                    owners[op.out] = owners.get(value, value)
                    break
        return owners

    def _room(self, value: int) -> int:
        return 4 * padded(self.program.sizes[value])

    def _take(self, space: Space, value: int) -> int:
        place = self.bytes[space] + space
        self.bytes[space] += self._room(value)
        return place

    def _instruction(self, op: Op) -> Instruction:
        program, sizes = self.program, self.program.sizes
        operands = (self.places[value] for value in (op.out, *op.inputs[:2]))
        plain = Instruction(KINDS[op.kind], sizes[op.out], op.rounds, *operands)
        match op.kind:
            case "function":
                return plain._replace(which=FUNCTION_NUMBERS[op.name])
            case "gather" | "scatter":
                return plain._replace(which=sizes[op.inputs[1]] // 4)
            case "row_of":
                return plain._replace(which=sizes[op.inputs[1]] // sizes[op.out])
            case "embed" | "linear" | "linear_gradient":
                matrix, (address, is_bf16) = program.matrices[op.index], self._weights[op.index]
                shape = {"inputs": matrix.inputs, "outputs": matrix.outputs}
                return plain._replace(panels=address, is_bf16=is_bf16, **shape)
            case "store":
                return self._with_cache(plain, op.index)
            case "attention" | "attention_gradient":
                attention = program.attentions[op.index]
                return self._with_cache(plain, attention.cache)._replace(
                    group=attention.group,
                    window=self.windows.index(attention.window),
                    scale_bits=_bits(attention.scale),
                    cap_bits=_bits(attention.soft_cap),
                )
        return plain._replace(which=op.index)

    def _with_cache(self, instruction: Instruction, number: int) -> Instruction:
        cache, start = self.program.caches[number], self._caches[number]
        return instruction._replace(
            is_bf16=self._is_bf16,
            keys_at=start,
            values_at=start + cache.heads * cache.key_width * SLOTS,
            heads=cache.heads,
            key_width=cache.key_width,
            value_width=cache.value_width,
        )


def numbers_in_block(cache: CacheSpec) -> int:
    return cache.heads * SLOTS * (cache.key_width + cache.value_width + -cache.value_width % SLOTS)


def _bits(number: float) -> int:
    return int.from_bytes(struct.pack("<f", number), "little")
