"""Plan files of the offset study."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, field
from msgspec.structs import replace

from replaycert.certs.cell import Cell
from replaycert.certs.protocol import Precision
from replaycert.errors import BadInput
from replaycert.formats.cells.reading import read_cells
from replaycert.formats.toml_file import settings_of
from replaycert.protocols.methods.attribution import AttributionThresholds
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Count

LeftOut = list[tuple[int, str]]
"""Each row of a file that was left out, and why."""


class OffsetSettings(Record, frozen=True, kw_only=True):
    model: str
    layer: Count
    bos: bool
    template: str
    fit: Annotated[list[str], Meta(min_length=1)]
    prefixes: Annotated[dict[str, str], Meta(min_length=1)]
    cases: dict[str, str] = field(default_factory=dict)
    fresh: dict[str, str] = field(default_factory=dict)
    pairs: str | None = None
    """A file of inputs and outputs. Those that are not fitted, fresh or ambiguous become cases."""
    precision: Precision = "fp32"
    controls: int = 8
    freeze: dict[str, list[str]] = field(default_factory=dict)
    thresholds: AttributionThresholds = field(name="rule", default=AttributionThresholds())
    seed: Count = 0

    def cells(self, prefix: str) -> list[Cell]:
        """An input that is only fitted has no answer."""
        fitted = [(text, "") for text in self.fit]
        inputs = [*fitted, *self.cases.items(), *self.fresh.items()]
        return [
            Cell(prompt=prefix + self.template.replace("{}", text), target=answer, id=text[:1000])
            for text, answer in inputs
        ]


def load_offset_settings(path: Path) -> tuple[OffsetSettings, LeftOut]:
    """A plan file's settings, and what was left out of its `pairs`."""
    with settings_of(path, "plan") as table:
        settings = msgspec.convert(table, OffsetSettings)
        left_out: LeftOut = []
        if settings.pairs is not None:
            pairs, left_out = _read_pairs(path.parent / settings.pairs)
            taken = {*settings.fit, *settings.fresh}
            cases = {text: answer for text, answer in pairs.items() if text not in taken}
            settings = replace(settings, cases=cases | settings.cases)
        if "{}" not in settings.template:
            raise BadInput("the template has no {} to stand for the input")
        if not settings.cases:
            raise BadInput("it has no [cases]")
        _require_distinct_inputs(settings)
        return settings, left_out


def _require_distinct_inputs(settings: OffsetSettings) -> None:
    parts = {"fit": settings.fit, "cases": list(settings.cases), "fresh": list(settings.fresh)}
    part_of: dict[str, str] = {}
    for part, inputs in parts.items():
        for text in inputs:
            earlier = part_of.get(text.strip())
            if earlier == part:
                raise BadInput(f"the input {text!r} is twice in `{part}`")
            if earlier:
                raise BadInput(f"the input {text!r} is shared between `{earlier}` and `{part}`")
            part_of[text.strip()] = part


def _require_target(cell: Cell) -> None:
    if cell.rule:
        raise BadInput("it has a rule, and the offset study needs each input's answer")


def _read_pairs(path: Path) -> tuple[dict[str, str], LeftOut]:
    read = read_cells(path, template="{}").checked(_require_target)
    read.require_usable(skip_unusable=False)
    answers: defaultdict[str, set[str]] = defaultdict(set)
    for cell in read.cells:
        answers[cell.prompt or ""].add(cell.stripped_target)
    left_out = [
        (row, f"{cell.prompt!r} has conflicting answers")
        for row, cell in zip(read.rows, read.cells, strict=True)
        if len(answers[cell.prompt or ""]) > 1
    ]
    pairs = {text: min(found) for text, found in answers.items() if len(found) == 1}
    return pairs, left_out
