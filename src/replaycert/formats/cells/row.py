"""What every container gives."""

from collections.abc import Callable
from typing import Any, NamedTuple

Fields = dict[str, Any]


class Row(NamedTuple):
    number: int
    """A line of JSON Lines, an element of a list or a spreadsheet's row, from 1."""
    parse: Callable[[], Fields]
    """It is put off so that counting rows is quick. It raises if this row alone is at fault."""
    is_text: bool = False
    """Whether every value is text, as in a CSV."""
    task: Fields | None = None
    """What a BIG-bench file says about all of its examples."""
    is_title: bool = False
    """Whether it stands above a table's header. It is given only if it could be data."""
