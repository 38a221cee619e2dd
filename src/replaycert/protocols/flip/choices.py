"""Any cohort's cells as choices between answers."""

from typing import NamedTuple

from blake3 import blake3
from msgspec.structs import replace

from replaycert.certs.cell import Cell
from replaycert.errors import BadInput
from replaycert.formats.cells.cells import Cells

BORROWED = 3


class Choices(NamedTuple):
    cells: Cells
    unlabelled: set[int]
    """The rows that have no right answer."""
    borrows_rivals: bool


def as_choices(given: Cells) -> Choices:
    """A rule's `one_of` is a list with no right answer.

    A cell with no list, as in a file of pairs, is set against the targets of others like it.
    """
    pairs = zip(given.rows, given.cells, strict=True)
    unlabelled = {row for row, cell in pairs if cell.rule}
    targets = list(dict.fromkeys(c.stripped_target for c in given.cells if len(c.answers) == 1))

    def choice(cell: Cell) -> Cell:
        if cell.rule:
            if not cell.rule.one_of:
                raise BadInput("its rule has no `one_of`, so it has no list to flip within")
            listed = cell.rule.one_of
            cell = Cell.parse(replace(cell, rule=None, target=listed[0], candidates=listed))
        elif len(cell.answers) == 1:
            cell = Cell.parse(replace(cell, candidates=_borrowed(cell, targets)))
        if len(cell.answers) < 2:
            raise BadInput("it has no rival to flip to. Give it `candidates`")
        return cell

    return Choices(given.converted(choice), unlabelled, borrows_rivals=len(targets) > 1)


def _borrowed(cell: Cell, targets: list[str]) -> list[str]:
    """No seed draws them, so that two studies of one file ask the same questions."""
    first = int.from_bytes(blake3(cell.prompt_key).digest(8))
    drawn = (targets[(first + n) % len(targets)] for n in range(min(len(targets), BORROWED + 1)))
    return [target for target in drawn if target != cell.stripped_target][:BORROWED]
