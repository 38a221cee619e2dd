"""The domains, operations, routes and candidates that the P3C paper fixes."""

from itertools import combinations, permutations, product
from typing import NamedTuple

STATES = range(16)
SYMBOLS = {
    "binary4": [f"{state:04b}" for state in STATES],
    "integer_mod16": [str(state) for state in STATES],
    "letters16": list("abcdefghijklmnop"),
}
OPERATIONS = {
    "successor": [(state + 1) % 16 for state in STATES],
    "predecessor": [(state - 1) % 16 for state in STATES],
    "reflection": [15 - state for state in STATES],
}
FORMAL_ROUTES = "transparent", "relational"
ROUTES = (*FORMAL_ROUTES, "abstract")
DIRECTIONS = "D1_to_D2", "D2_to_D1"
TRANSFERS = [f"{a}->{b}" for a, b in permutations(OPERATIONS, 2)]

RANDOMS = 32
NO_OPS = "zero_delta", "identity_patch", "inline_self_replacement", "cached_self_replacement"
BUCKET = [
    ("real", 0),
    ("shuffled_operation", 0),
    *(("matched_random", replicate) for replicate in range(RANDOMS)),
    *((control, 0) for control in NO_OPS),
]
"""The 38 records of one state, direction and layer, as control and replicate."""
RESCALED = slice(1, 2 + RANDOMS)
SEED = 619
FEWEST_EXACT, FEWEST_STATES, SMALLEST_DENOMINATOR = 14, 12, 1e-6


def mapped(state: int) -> int:
    """The recipient's state."""
    return (state + 5) % 16


class Slice(NamedTuple):
    """Sixteen prompts, one for each state."""

    route: str
    domain: str
    operation: str

    def answer(self, state: int) -> str:
        return SYMBOLS[self.domain][OPERATIONS[self.operation][state]]


class Candidate(NamedTuple):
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
        return [Slice(self.route, d, op) for d in (self.d1, self.d2) for op in (self.a, self.b)]

    def oriented(self, direction: int) -> list[Slice]:
        """The source under A and under B, and then the recipient under each."""
        return self.slices[2 * direction :] + self.slices[: 2 * direction]


SLICES = [Slice(*parts) for parts in product(ROUTES, SYMBOLS, OPERATIONS)]
CANDIDATES = {
    (candidate := Candidate(route, *domains, *operations)).name: candidate
    for route in ROUTES
    for domains in combinations(SYMBOLS, 2)
    for operations in permutations(OPERATIONS, 2)
}
FAMILY = [name for name, each in CANDIDATES.items() if each.route in FORMAL_ROUTES]
"""The 36 that can pass."""
SPLIT_SIZE = len(SLICES) * len(STATES)
