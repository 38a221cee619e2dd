"""The system prompt that an intervention must beat, and the cells under it."""

from collections.abc import Sequence

from msgspec.structs import replace

from replaycert.certs.cell import Cell
from replaycert.certs.chat import SYSTEM_ROLES, Message
from replaycert.wire.encoding import encode


def prompted(cell: Cell, system: str) -> Cell:
    """The text goes before a raw prompt, or before a system message that the cell has."""
    if cell.conversation is None:
        return replace(cell, prompt=f"{system}\n\n{cell.prompt}")
    messages = cell.conversation.messages
    if not messages or messages[0].role not in SYSTEM_ROLES:  # a forged log's may be empty
        return replace(cell, prompt=None, messages=[Message("system", system), *messages])
    first, *rest = messages
    return replace(cell, messages=[replace(first, content=f"{system}\n\n{first.text}"), *rest])


def baseline_of(cell: Cell, under_it: Cell) -> str:
    """The text that `prompted` was given. A plan is public, so only the cells hold it."""
    return _opening(under_it).removesuffix(_opening(prompted(cell, "")))


def are_prompted_alike(cells: Sequence[Cell], under_it: Sequence[Cell]) -> bool:
    system = baseline_of(cells[0], under_it[0])
    return encode([prompted(cell, system) for cell in cells]) == encode(list(under_it))


def _opening(cell: Cell) -> str:
    return cell.messages[0].text if cell.messages else cell.prompt or ""
