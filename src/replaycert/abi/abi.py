"""The ABI: where an action writes, and so what shape it has."""

from itertools import pairwise
from typing import NamedTuple, Self

from replaycert.errors import BadInput
from replaycert.wire.v1 import default_layers
from replaycert.wire.v3 import LATE_PORTS, PHASE_STEPS, Position

Layers = tuple[int, ...]
Positions = tuple[Position, ...]

PAPER_POSITIONS: Positions = "last", "answer"
MAX_PHASES = sum(map(len, PHASE_STEPS.values()))


class Abi(NamedTuple):
    """A port is the input of one block, and a phase is one token that a target's action writes to.

    `subject` and `last` are one phase each, in the prompt. `answer` is its first two tokens.
    """

    layers: Layers
    hidden: int
    positions: Positions = PAPER_POSITIONS

    @classmethod
    def of(
        cls, layers: Layers | None, depth: int, hidden: int, positions: Positions = PAPER_POSITIONS
    ) -> Self:
        return cls(layers or default_layers(depth), hidden, positions)

    @property
    def steps(self) -> tuple[int, ...]:
        """For each phase, the first step of the answer that it reaches."""
        return tuple(PHASE_STEPS[position][n] for position, n in phases_of(self.positions))

    @property
    def phases(self) -> int:
        return len(self.steps)

    @property
    def written_steps(self) -> int:
        """How many of the answer's first tokens have writes of their own."""
        return self.steps[-1] + 1

    @property
    def has_subject(self) -> bool:
        return "subject" in self.positions

    @property
    def ports(self) -> int:
        return len(self.layers)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.phases, self.ports, self.hidden

    @property
    def late(self) -> "Abi":
        """With only its last ports, above which there is least of the model to run."""
        return Abi(self.layers[-LATE_PORTS:], self.hidden)

    def fits(self, depth: int) -> bool:
        return rise((-1, *self.layers, depth))

    def require_fit(self, depth: int) -> None:
        if not self.fits(depth):
            raise BadInput(
                f"the `layers` {list(self.layers)} do not fit a model of {depth} layers, "
                f"whose blocks are 0 to {depth - 1}"
            )

    def fired(self, *passes: int) -> tuple[int, ...]:
        """How often each write fires, by phase and port, in passes that reach so many steps."""
        by_phase = [len([n for n in passes if step < n]) for step in self.steps]
        return tuple(count for count in by_phase for _ in self.layers)


def phases_of(positions: Positions) -> list[tuple[Position, int]]:
    """Each phase's position, and which of that position's tokens it is."""
    return [(position, n) for position in positions for n in range(len(PHASE_STEPS[position]))]


def count_prompt_phases(positions: Positions) -> int:
    """They come first, and share `prompt_energy`."""
    return len([position for position in positions if position != "answer"])


def require_in_order(positions: Positions) -> None:
    if list(positions) != [each for each in PHASE_STEPS if each in positions]:
        raise BadInput("`positions` are some of subject, last and answer, in that order")


def rise(layers: Layers) -> bool:
    return all(lower < higher for lower, higher in pairwise(layers))
