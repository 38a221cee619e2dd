"""A program: what a model does to one row in one precision, as a flat list of operators.

A value is a run of FP32 numbers, known by its number. Each is written by one operator, or in parts
by a few `gather`s or after a `zero`. An operator may read just the start of a longer value.
"""

from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike, NDArray

OpKind = Literal[
    "token",
    "position",
    "embed",
    "row_of",
    "zero",
    "gather",
    "scatter",
    "function",
    "add",
    "sub",
    "mul",
    "div",
    "max",
    "min",
    "pow",
    "sum",
    "site",
    "site_gradient",
    "store",
    "linear",
    "linear_gradient",
    "attention",
    "attention_gradient",
    "end",
]
BINARY: tuple[OpKind, ...] = "add", "sub", "mul", "div", "max", "min", "pow"
ACROSS_ROWS: tuple[OpKind, ...] = ("linear", "linear_gradient", "attention", "attention_gradient")
"""These take all the rows of a pass together. The others take a row at a time."""
PADDING = 32
"""A matrix's inputs and outputs, and every value's room, are padded to a multiple of this."""


class Site(NamedTuple):
    """A block's input or output, or the update that its attention or MLP adds to the residual."""

    block: int
    kind: Literal["input", "output", "attention", "mlp"] = "input"


class Op(Struct, frozen=True, array_like=True):
    kind: OpKind
    out: int
    inputs: tuple[int, ...] = ()
    rounds: bool = False
    """Whether its result is rounded to BF16."""
    index: int = 0
    """Which matrix, site, cache or attention of the program it uses, or the width of a sum."""
    name: str = ""
    """Of a `function`."""


class Matrix(Struct, frozen=True, array_like=True):
    """Weights that take the same input, one above another, so that one operator reads them all."""

    weights: tuple[tuple[str, bool], ...]
    """Each one's name, and whether it is stored as [inputs, outputs]."""
    inputs: int
    outputs: int


class CacheSpec(Struct, frozen=True, array_like=True):
    """What one block of the model keeps of each token."""

    heads: int
    key_width: int
    value_width: int


class Attention(Struct, frozen=True, array_like=True):
    cache: int
    group: int
    """Query heads for each head of the cache."""
    scale: float
    soft_cap: float
    window: int
    """How many positions a row sees, its own among them. For this and the cap, 0 means no limit."""


class Program(Struct):
    ops: list[Op] = []
    sizes: list[int] = []
    constants: dict[int, bytes] = {}
    result: int = -1
    matrices: list[Matrix] = []
    caches: list[CacheSpec] = []
    attentions: list[Attention] = []
    sites: list[Site] = []


class Builder:
    """Adds to a program."""

    def __init__(self, program: Program | None = None) -> None:
        self.program = program or Program()
        self._known = {data: value for value, data in self.program.constants.items()}

    def value(self, size: int) -> int:
        self.program.sizes.append(size)
        return len(self.program.sizes) - 1

    def constant(self, numbers: ArrayLike, kind: type[np.generic] = np.float32) -> int:
        data = np.asarray(numbers, kind).tobytes()
        if data not in self._known:
            self._known[data] = self.value(len(data) // 4)
            self.program.constants[self._known[data]] = data
        return self._known[data]

    def add(
        self,
        kind: OpKind,
        size: int,
        *inputs: int,
        rounds: bool = False,
        index: int = 0,
        name: str = "",
    ) -> int:
        """Returns the operator's value."""
        out = self.value(size)
        self.program.ops.append(Op(kind, out, inputs, rounds, index, name))
        return out

    def gather(self, values: NDArray[np.int64], offsets: NDArray[np.int64]) -> int:
        """A value whose number i is `offsets[i]` of `values[i]`."""
        is_in_order = np.array_equal(offsets, np.arange(len(offsets)))
        if is_in_order and (values == values[0]).all():
            return int(values[0])
        out = self.value(len(offsets))
        for value in np.unique(values).tolist():
            [places] = np.nonzero(values == value)
            runs = self.constant(_runs(offsets[places], places), np.int32)
            self.program.ops.append(Op("gather", out, (value, runs)))
        return out

    def part(self, value: int, offsets: ArrayLike) -> int:
        picks = np.asarray(offsets, np.int64)
        return self.gather(np.full_like(picks, value), picks)


def padded(size: int) -> int:
    return size + -size % PADDING


def _runs(sources: NDArray[np.int64], targets: NDArray[np.int64]) -> list[tuple[int, ...]]:
    """Each is (source, target, length, step). A step of 0 repeats one number."""
    steps = np.where(np.diff(targets) == 1, np.diff(sources), -1)
    ends = np.append(np.flatnonzero(np.diff(steps)) + 1, len(steps))  # of equal steps
    runs: list[tuple[int, ...]] = []
    start = 0
    while start < len(sources):
        step = int(steps[start]) if start < len(steps) else -1
        last = int(ends[np.searchsorted(ends, start, "right")]) if step in (0, 1) else start
        runs.append((int(sources[start]), int(targets[start]), last + 1 - start, abs(step) > 0))
        start = last + 1
    return runs
