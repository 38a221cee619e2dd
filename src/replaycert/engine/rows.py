"""What a run asks of the model, and what it gets. Replays, probes and studies all ask this way."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaycert.certs.protocol import Precision
from replaycert.errors import BadInput
from replaycert.kernels.program import Site as Site
from replaycert.wire.v1 import Ids

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Write:
    site: Site
    rows: Sequence[int]
    values: Floats | None
    """Broadcast to [len(rows), hidden]. None writes back what is there."""
    relative: bool = True
    """Whether `values` is in units of the norm of what it is written to."""
    replaces: bool = False

    def within(self, start: int, stop: int, moved_by: int = 0) -> "Write":
        """The part of it that falls on these rows."""
        kept = [index for index, row in enumerate(self.rows) if start <= row < stop]
        values = self.values
        if values is not None and values.ndim > 1 and len(values) > 1:
            values = values[kept]
        return replace(self, rows=[self.rows[index] + moved_by for index in kept], values=values)


@dataclass(eq=False)
class Context:
    """Tokens that rows can follow. It never changes, so any number of branches may share it."""

    precision: Precision
    ids: Ids = ()
    positions: Integers = field(default_factory=lambda: np.zeros(0, np.int64))
    writes: tuple[Write, ...] = ()
    """All that was written to its tokens."""
    base: "Context | None" = None
    """The snapshot that it grew from."""
    owners: frozenset[object] = frozenset()
    """Those of the rows that it holds above its snapshot."""
    is_snapshot: bool = False
    cache: Any = None
    """Their keys and values. The scheduler may take them away, and they are then computed again."""

    reached: tuple[int, ...] = ()
    """For each write, how many tokens it had once that write's pass was added."""

    def __len__(self) -> int:
        return len(self.ids)

    def then(self, rows: "Rows", cache: object) -> "Context":
        size = len(self)
        return Context(
            self.precision,
            self.ids + tuple(rows.ids),
            np.concatenate([self.positions, rows.placed()]),
            self.writes + tuple(each.within(0, len(rows.ids), size) for each in rows.writes),
            self if self.is_snapshot else self.base,
            self.owners | {rows.owner},
            cache=cache,
            reached=self.reached + (size + len(rows.ids),) * len(rows.writes),
        )

    def cut(self, size: int) -> "Context":
        """Its first tokens. Only a portable engine's can be cut, and not into its snapshot."""
        if size == len(self):
            return self
        whole = bisect_right(self.reached, size)
        later = (each.within(0, size) for each in self.writes[whole:])
        parts = tuple(each for each in later if each.rows)
        cache = self.cache
        return replace(
            self,
            ids=self.ids[:size],
            positions=self.positions[:size],
            writes=self.writes[:whole] + parts,
            reached=self.reached[:whole] + (size,) * len(parts),
            cache=cache and cache.cut(size),
        )


class ResumePoint(NamedTuple):
    """Where rows take up, leaving out the blocks below."""

    block: int
    hidden: Floats
    """That block's input: [rows, hidden]."""


@dataclass(frozen=True)
class Rows:
    """Some tokens after a context: one after another, or as a tree."""

    after: Context
    ids: Sequence[int]
    parents: Sequence[int] | None = None
    """For a tree, the earlier row that each follows, or -1 for the context."""
    positions: Sequence[int] | None = None
    """By default each row's is one more than that of the token before it."""
    writes: Sequence[Write] = ()
    captures: Sequence[Site] = ()
    logits_from: int = 0
    """The rows before this one get no logits."""
    logits_of: Integers | None = None
    """For a finder on portable kernels: only these get logits, from the head's BF16 weights."""
    midway: ResumePoint | None = None
    keeps: bool = False
    """Whether the result has a context that ends with these rows. Not for a tree, nor `midway`."""
    differentiable: bool = False
    owner: object = None
    """Whose rows they are, such as one trial's. The run audit asks who computed what."""

    def but(self, **changes: Any) -> "Rows":
        return replace(self, **changes)

    def placed(self) -> Integers:
        """Each row's position."""
        if self.positions is not None:
            return np.asarray(self.positions, np.int64)
        depths = np.arange(len(self.ids))
        for row, parent in enumerate(self.parents or ()):
            depths[row] = 0 if parent < 0 else depths[parent] + 1
        return depths + (int(self.after.positions[-1]) + 1 if self.after.ids else 0)

    def require_within(self, vocabulary: int, window: int) -> None:
        """The kernels would take the nearest row of a table, and give another token's numbers."""
        if not 0 <= min(self.ids) <= max(self.ids) < vocabulary:
            raise BadInput(f"a token is outside the model's vocabulary of {vocabulary:,}")
        positions = self.placed()
        if not 0 <= positions.min() <= positions.max() < window:
            raise BadInput(f"a token is outside the model's {window:,} positions")


class Result(NamedTuple):
    logits: Floats  # [the rows that get any, vocabulary]
    captured: dict[Site, Floats]  # each [rows, hidden], after any write to the site
    fired: list[int]
    """How often each write was applied."""
    owners: frozenset[object]
    """Those of these rows, and of the rows above a snapshot that they read."""
    context: Context | None = None
    saved: Any = None
    """What a `Gradient` needs."""

    @property
    def kept(self) -> Context:
        if self.context is None:
            raise ValueError("these rows were not kept")
        return self.context


class Gradient(NamedTuple):
    """Asks for the gradient at each write of some differentiable rows: [its rows, hidden]."""

    result: Result
    of_logits: Floats


def to_bf16(numbers: Floats) -> Floats:
    """To the nearest, and a tie to the even one. They are still held in FP32."""
    bits = numbers.view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000
    return np.where(np.isnan(numbers), numbers, rounded.view(np.float32))
