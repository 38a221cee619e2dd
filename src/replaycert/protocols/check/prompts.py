"""Which cells have the same prompt."""

from collections.abc import Sequence

from msgspec.structs import astuple

from replaycert.certs.cell import Cell
from replaycert.certs.chat import Message
from replaycert.wire.encoding import encode


def number_prompts(cells: Sequence[Cell], version: int) -> tuple[int, ...]:
    """Cells share a number if only white space differs, or the choice of `prompt` or `messages`."""
    numbers: dict[bytes, int] = {}
    keys = map(_as_in_version_1 if version == 1 else prompt_identity, cells)
    return tuple(numbers.setdefault(key, len(numbers)) for key in keys)


def prompt_identity(cell: Cell) -> bytes:
    messages = cell.messages or [Message("user", cell.prompt or "")]
    turns = [(each.role, each.text.split(), astuple(each)[2:]) for each in messages]
    return encode((turns, cell.tools, cell.chat_template_kwargs))


def _as_in_version_1(cell: Cell) -> bytes:
    """It took a `prompt` and the same text as one of `messages` for two prompts."""
    words = (cell.prompt or "").split()
    return encode((words, cell.messages, cell.tools, cell.chat_template_kwargs))
