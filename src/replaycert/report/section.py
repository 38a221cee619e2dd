"""One part of a report, which both a terminal and a page can show."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from replaycert.report.plots import Plot


class Section(NamedTuple):
    title: str
    note: str = ""
    header: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()
    plots: Sequence["Plot"] = ()
    is_brief: bool = True
    """Whether the terminal shows it too."""
