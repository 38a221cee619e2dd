"""The report of a study of steps: sections that both the terminal and the page can show."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from replaycert.certs.json_values import to_json_values
from replaycert.certs.laxer import laxer_settings
from replaycert.certs.protocol import Protocol
from replaycert.report.page import framed, render
from replaycert.report.section import Section


class Presentation(NamedTuple):
    reasons: Mapping[str, str]
    """Each reason that the verdict may give, as a sentence."""
    sections: Iterable[Section] = ()
    figures: Mapping[str, Any] = {}
    """For summary.json and `StudyReport.figures`."""
    remarks: Sequence[str] = ()
    """What else the headline says, after the reasons."""
    rows: Sequence[Mapping[str, Any]] = ()
    """For cells.jsonl and cells.csv. Each has the `index` of its sealed cell."""


@dataclass(frozen=True)
class StudyReport:
    """`status` is `pass`, `fail`, `invalid` or `unfinished`.

    Where nothing is tested it is `measured`, or for a fit `fitted`.
    """

    status: str
    reasons: tuple[str, ...]
    detail: str
    study_id: str
    kind: str
    model: str
    page: Path
    figures: dict[str, Any] = field(repr=False)
    sections: list[Section] = field(repr=False)
    caveats: tuple[str, ...] = ()
    """Loosened limits, and weights that were not rehashed."""
    title: str = field(default="", repr=False)
    prompt: str = field(default="", repr=False)
    """That of its first cell."""

    def to_dict(self) -> dict[str, Any]:
        names = "status", "reasons", "detail", "study_id", "kind", "model", "caveats"
        head = {"version": 1} | {name: getattr(self, name) for name in names}
        document: dict[str, Any] = to_json_values(head | {"report": str(self.page)} | self.figures)
        return document

    def to_html(self) -> str:
        return render(
            "study.html", title=self.title, status=self.status, caveats=self.caveats, r=self
        )

    def _repr_html_(self) -> str:
        return framed(self.to_html(), height=720)


def caveats(protocol: Protocol | None, retried: int, not_rehashed: int) -> tuple[str, ...]:
    """What a reader must know beside any study's verdict."""
    found = []
    laxer = laxer_settings(protocol) if protocol else ()
    if protocol and protocol.custom:
        found.append(f"The Utility {protocol.custom} is a user's own (`verify --utility`)")
    if protocol and laxer:
        found.append(f"The protocol {protocol.name} is laxer than standard: {'; '.join(laxer)}")
    if retried:
        found.append(f"{retried:,} run(s) were cut off, and tried again")
    if not_rehashed:
        found.append(f"The weights were not rehashed after {not_rehashed:,} run(s) or step(s)")
    return tuple(found)
