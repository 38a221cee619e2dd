"""A flip study's cells, each with what was measured of it."""

import math
from collections.abc import Sequence

from replaycert.certs.cell import Cell
from replaycert.protocols.flip.judge import Flipped
from replaycert.protocols.flip.plan import FlipPlan
from replaycert.wire.encoding import Record


class CellResult(Record, frozen=True):
    cell: Cell
    flipped: Flipped
    is_right: bool | None
    """Whether the model prefers the target. None if the cell has no right answer."""

    @property
    def energy(self) -> float:
        """Infinite if it is censored, so that it ranks above every cell that flipped."""
        energy = self.flipped.least.energy
        return math.inf if energy is None else energy

    @property
    def preferred(self) -> str:
        return self.cell.answers[self.flipped.preferred]


def cell_results(
    plan: FlipPlan, flips: Sequence[Flipped], cells: Sequence[Cell]
) -> list[CellResult]:
    unlabelled = set(plan.unlabelled)
    return [
        CellResult(cell, each, None if n in unlabelled else each.preferred == cell.target_index)
        for n, (cell, each) in enumerate(zip(cells, flips, strict=True))
    ]


def finite(value: float | None) -> float | None:
    """As JSON has it."""
    return value if value is not None and math.isfinite(value) else None
