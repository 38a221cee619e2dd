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
from replaycert.formats.cohort_file import read_cells
from replaycert.formats.toml_file import settings_of
from replaycert.protocols.methods.attribution import Rule
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Count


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
    rule: Rule = Rule()
    seed: Count = 0

    def cells(self, prefix: str) -> list[Cell]:
        """An input that is only fitted has no answer."""
        inputs = [*((text, "") for text in self.fit), *self.cases.items(), *self.fresh.items()]
        return [
            Cell(prompt=prefix + self.template.replace("{}", text), target=answer, id=text[:1000])
            for text, answer in inputs
        ]


def load_offset_settings(path: Path) -> tuple[OffsetSettings, list[tuple[int, str]]]:
    """The plan, and each row of its `pairs` that was left out."""
    with settings_of(path, "plan") as table:
        settings, left_out = msgspec.convert(table, OffsetSettings), list[tuple[int, str]]()
        if settings.pairs is not None:
            pairs, left_out = _pairs(path.parent / settings.pairs)
            taken = {*settings.fit, *settings.fresh}
            cases = {text: answer for text, answer in pairs.items() if text not in taken}
            settings = replace(settings, cases=cases | settings.cases)
        if "{}" not in settings.template:
            raise BadInput("the template has no {} to stand for the input")
        if not settings.cases:
            raise BadInput("it has no [cases]")
        seen: dict[str, str] = {}
        for part in ("fit", "cases", "fresh"):
            for text in getattr(settings, part):
                if earlier := seen.get(text.strip()):
                    shared = "twice in" if earlier == part else f"shared between `{earlier}` and"
                    raise BadInput(f"the input {text!r} is {shared} `{part}`")
                seen[text.strip()] = part
        return settings, left_out


def _pairs(path: Path) -> tuple[dict[str, str], list[tuple[int, str]]]:
    (read := read_cells(path, template="{}")).require_usable(skip_unusable=False)
    answers: defaultdict[str, set[str]] = defaultdict(set)
    for cell in read.cells:
        answers[cell.prompt or ""].add(cell.target.strip())
    left_out = [
        (row, f"{cell.prompt!r} has conflicting answers")
        for row, cell in zip(read.rows, read.cells, strict=True)
        if len(answers[cell.prompt or ""]) > 1
    ]
    return {text: min(found) for text, found in answers.items() if len(found) == 1}, left_out
