"""Format version 1 of the P3C study. It is released, so nothing here may change.

The stored keys keep the paper's words: a `candidate` is a hypothesis's name, and a `state` is a
symbol's index in its domain. The bootstrap's constants are in `methods/statistics.py`.
"""

from itertools import combinations, permutations, product
from typing import Annotated, Literal, NamedTuple

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from replaycert.protocols.frame.request_wire import MeasurementRequest, TableRequest
from replaycert.wire import v1

Split = Literal["design", "construction", "confirmation"]
PatchingLibrary = Literal["hooks", "nnsight", "pyvene"]
Float64s = NDArray[np.float64]

# Domains, operations and routes

SYMBOL_INDICES = range(16)
SYMBOLS = {
    "binary4": [f"{index:04b}" for index in SYMBOL_INDICES],
    "integer_mod16": [str(index) for index in SYMBOL_INDICES],
    "letters16": list("abcdefghijklmnop"),
}
OPERATIONS = {
    "successor": [(index + 1) % 16 for index in SYMBOL_INDICES],
    "predecessor": [(index - 1) % 16 for index in SYMBOL_INDICES],
    "reflection": [15 - index for index in SYMBOL_INDICES],
}
TRANSFERS = [f"{a}->{b}" for a, b in permutations(OPERATIONS, 2)]
FORMAL_ROUTES = "transparent", "relational"
ROUTES = (*FORMAL_ROUTES, "abstract")
DIRECTIONS = "D1_to_D2", "D2_to_D1"
DIRECTION_INDICES = range(len(DIRECTIONS))


def recipient_index(source_index: int) -> int:
    """The symbol whose prompt is patched with a source symbol's contrast."""
    return (source_index + 5) % 16


class Slice(NamedTuple):
    """Sixteen prompts, one for each symbol."""

    route: str
    domain: str
    operation: str

    def answer(self, index: int) -> str:
        return SYMBOLS[self.domain][OPERATIONS[self.operation][index]]


class Directed(NamedTuple):
    """A hypothesis's four slices in one direction, under operations A and B."""

    source_a: Slice
    source_b: Slice
    recipient_a: Slice
    recipient_b: Slice


class Hypothesis(NamedTuple):
    """That the change from operation `a` to `b` transfers between two domains, on one route."""

    route: str
    d1: str
    d2: str
    a: str
    b: str

    @property
    def name(self) -> str:
        return f"{self.route}|{self.d1}--{self.d2}|{self.a}->{self.b}"

    @property
    def slices(self) -> list[Slice]:
        return list(self.directed(0))

    def directed(self, direction: int) -> Directed:
        source, recipient = (self.d1, self.d2) if direction == 0 else (self.d2, self.d1)
        return Directed(
            source_a=Slice(self.route, source, self.a),
            source_b=Slice(self.route, source, self.b),
            recipient_a=Slice(self.route, recipient, self.a),
            recipient_b=Slice(self.route, recipient, self.b),
        )


SLICES = [Slice(*parts) for parts in product(ROUTES, SYMBOLS, OPERATIONS)]
SPLIT_SIZE = len(SLICES) * len(SYMBOL_INDICES)
_ALL = [
    Hypothesis(route, d1, d2, a, b)
    for route in ROUTES
    for d1, d2 in combinations(SYMBOLS, 2)
    for a, b in permutations(OPERATIONS, 2)
]
HYPOTHESES = {hypothesis.name: hypothesis for hypothesis in _ALL}
FAMILY = [hypothesis.name for hypothesis in _ALL if hypothesis.route in FORMAL_ROUTES]
"""The 36 that can pass."""

# Buckets


class BucketRecord(NamedTuple):
    control: str
    replicate: int = 0


RANDOMS = 32
BUCKET = [
    BucketRecord("real"),
    BucketRecord("shuffled_operation"),
    *(BucketRecord("matched_random", replicate) for replicate in range(RANDOMS)),
    BucketRecord("zero_delta"),
    BucketRecord("identity_patch"),
    BucketRecord("inline_self_replacement"),
    BucketRecord("cached_self_replacement"),
]
"""The 38 records of one symbol, direction and layer. The next five names are places in it."""
REAL = 0
SHUFFLED = 1
RANDOM = slice(2, 2 + RANDOMS)
RESCALED = slice(SHUFFLED, RANDOM.stop)
NO_OPS = slice(RANDOM.stop, None)
RESCALINGS = 8
"""How often a control is rescaled towards the real contrast's FP16 norm."""
SEED = 619
"""Of the random controls, and of the bootstrap."""

# Eligibility, the layer rule and the test

FEWEST_EXACT = 14
FEWEST_SYMBOLS = 12
SMALLEST_DENOMINATOR = 1e-6
SUPPORT = 0.70
"""The share of the peak recovery that a chosen layer must reach."""
ONSET = 0.50
"""The share of its own peak at which answer transfer has begun."""
FEWEST_LAYERS = 2
ALPHA = 0.05

# The plan

P3CDepth = Annotated[int, Meta(ge=2, le=512)]
AnswerTransfer = Literal["source_symbols", "recipient_symbols"]
Replicate = Annotated[tuple[Literal["nnsight", "pyvene"], ...], Meta(max_length=2)]


class P3CPlanV1(v1.StepPlanV1, frozen=True, tag="p3c"):
    is_design: bool
    depth: P3CDepth
    serving: v1.PrecisionV1
    ending: v1.Label | None
    shuffle: dict[str, str]
    answer_transfer: AnswerTransfer
    replicate: Replicate
    diagnostic: str | None

    def __post_init__(self) -> None:
        check_settings(self.shuffle, self.diagnostic, self.is_design, self.cells)


def splits_of(is_design: bool) -> tuple[Split, ...]:
    return ("design",) if is_design else ("construction", "confirmation")


def check_settings(
    shuffle: dict[str, str], diagnostic: str | None, is_design: bool, cells: int
) -> None:
    is_onto = sorted(shuffle) == sorted(shuffle.values()) == sorted(TRANSFERS)
    if not is_onto or any(real == control for real, control in shuffle.items()):
        raise ValueError("`shuffle` must send each of the six transfers to a different other")
    if diagnostic is not None and diagnostic not in HYPOTHESES:
        raise ValueError(f"`diagnostic` must name a candidate, such as {FAMILY[12]}")
    if cells != len(splits_of(is_design)) * SPLIT_SIZE:
        raise ValueError("the cells do not fill the splits")


# The steps. Only a table's `stored` and its request's `read` know its columns.


class CleanTable(NamedTuple):
    """One row for each symbol."""

    exact: NDArray[np.bool_]
    scores: dict[str, Float64s]
    """The log-probability of each operation's answer."""

    def stored(self) -> Float64s:
        scores = [self.scores[operation] for operation in OPERATIONS]
        return np.column_stack([self.exact, *scores])


class Clean(TableRequest, frozen=True, tag="clean"):
    """One slice of the battery."""

    split: Split
    precision: v1.PrecisionV1
    part: Slice

    @property
    def shape(self) -> tuple[int, int]:
        return len(SYMBOL_INDICES), 1 + len(OPERATIONS)

    def read(self, found: bytes, version: int) -> CleanTable:
        columns = super().read(found, version).T
        return CleanTable(columns[0] == 1, dict(zip(OPERATIONS, columns[1:], strict=True)))


class SweepTable(NamedTuple):
    """One row for each layer."""

    margin_shift: Float64s
    answer_transfer: Float64s

    def stored(self) -> Float64s:
        return np.column_stack([self.margin_shift, self.answer_transfer])


class Sweep(TableRequest, frozen=True, tag="sweep"):
    """The real contrast at each layer in turn."""

    candidate: str
    direction: int
    state: int
    depth: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.depth, 2

    def read(self, found: bytes, version: int) -> SweepTable:
        margin_shift, answer_transfer = super().read(found, version).T
        return SweepTable(margin_shift, answer_transfer)


class BucketsTable(NamedTuple):
    """One row for each record of each layer's bucket."""

    patched: Float64s
    """The margin under the record's write."""
    clean: Float64s
    """The margin in the same row of a clean pass."""
    top1: Float64s
    """1 where the patched model says the answer under B."""
    norm: Float64s
    """Of what was added, in FP16."""

    def stored(self) -> Float64s:
        return np.column_stack([self.patched, self.clean, self.top1, self.norm])


class Buckets(TableRequest, frozen=True, tag="buckets"):
    """The buckets of one symbol and direction, at each of the chosen layers."""

    split: Split
    precision: v1.PrecisionV1
    backend: PatchingLibrary
    candidate: str
    direction: int
    state: int
    layers: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.layers) * len(BUCKET), 4

    def read(self, found: bytes, version: int) -> BucketsTable:
        patched, clean, top1, norm = super().read(found, version).T
        return BucketsTable(patched, clean, top1, norm)


class Freeze(MeasurementRequest, frozen=True, tag="freeze"):
    """Construction ends."""

    passed: tuple[str, ...]
    layers: tuple[int, ...]


class Open(MeasurementRequest, frozen=True, tag="open"):
    """Confirmation begins. No earlier step may name its split."""


class SelectCandidates(MeasurementRequest, frozen=True, tag="select"):
    """The hypotheses that passed in both splits, the one to replicate first."""

    passed: tuple[str, ...]
