"""Cells that can be run, but may not be what their file meant."""

from collections.abc import Iterator

from replaycert.certs.cell import Cell
from replaycert.formats.cells.advice import separator_in
from replaycert.formats.cells.cells import Cells
from replaycert.formats.cells.columns import PYTHON_VALUE


def cell_warnings(found: Cells) -> Iterator[str]:
    """Each kind once, at its first row."""
    first_rows: dict[str, int] = {}
    for row, cell in zip(found.rows, found.cells, strict=True):
        for warning in _warnings_of(cell):
            first_rows.setdefault(warning, row)
    for warning, row in first_rows.items():
        yield f"in row {row}, and perhaps others, {warning}"
    if len({cell.conversation is None for cell in found.cells}) > 1:
        yield "some cells are chat, and the others raw prompts. --chat makes them all chat"


def _warnings_of(cell: Cell) -> Iterator[str]:
    if cell.candidates and "|" in cell.stripped_target.strip("|"):
        yield "the target is one answer with a `|` in it. To accept several, give a rule's `one_of`"
    mark = separator_in(cell.candidates[0]) if len(cell.candidates) == 1 else None
    if mark:
        yield f"the only rival has a `{mark}` in it. To part it, give --list-separator '{mark}'"
    if any(map(PYTHON_VALUE.match, cell.answers)):
        yield "an answer is a list or a dict as Python prints it, and is taken as text"
