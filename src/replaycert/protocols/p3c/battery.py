"""The clean battery of one split, and who is eligible by it."""

from typing import Any

from replaycert.abi.action import Array
from replaycert.protocols.p3c.family import (
    CANDIDATES,
    FEWEST_EXACT,
    FEWEST_STATES,
    OPERATIONS,
    SMALLEST_DENOMINATOR,
    STATES,
    Candidate,
    Slice,
    mapped,
)

COLUMNS = ["exact", *OPERATIONS]


class Battery(dict[Slice, Array]):
    """For each slice and state: whether the answer was exact, and each operation's score."""

    def exact(self, part: Slice) -> int:
        return int((self[part][:, 0] == 1).sum())

    def margin(self, candidate: Candidate, recipient: Slice, state: int) -> float:
        row = self[recipient][mapped(state)]
        return float(row[COLUMNS.index(candidate.b)] - row[COLUMNS.index(candidate.a)])

    def denominator(self, candidate: Candidate, direction: int, state: int) -> float:
        *_, under_a, under_b = candidate.oriented(direction)
        return self.margin(candidate, under_b, state) - self.margin(candidate, under_a, state)

    def states(self, candidate: Candidate, must_be_exact: bool = True) -> list[int]:
        """Those that can be measured in both directions."""

        def holds(direction: int, state: int) -> bool:
            parts, there = candidate.oriented(direction), mapped(state)
            samples = zip(parts, (state, state, there, there), strict=True)
            return (
                (not must_be_exact or all(self[part][at, 0] == 1 for part, at in samples))
                and parts[2].answer(there) != parts[3].answer(there)
                and self.denominator(candidate, direction, state) > SMALLEST_DENOMINATOR
            )

        return [state for state in STATES if holds(0, state) and holds(1, state)]

    def eligible(self) -> list[str]:
        return [
            name
            for name, candidate in CANDIDATES.items()
            if all(part in self and self.exact(part) >= FEWEST_EXACT for part in candidate.slices)
            and len(self.states(candidate)) >= FEWEST_STATES
        ]

    def figures(self) -> dict[str, Any]:
        return {
            "exact": {"|".join(part): self.exact(part) for part in self},
            "eligible": self.eligible(),
        }
