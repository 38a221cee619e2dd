"""A cohort's file as cells. Every row becomes a cell or is reported; none is dropped."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from replaycert.certs.cell import Cell
from replaycert.defaults import AnyPath
from replaycert.errors import BadInput, BadRows
from replaycert.formats.datasets import foreign_cell, is_pair
from replaycert.formats.rows import READERS, Row, read_rows, read_text

T = TypeVar("T")

MAX_CELLS = 1_000_000
ROWS_NAMED = 100
LONG_WORDS, LONG_CHARACTERS = 3, 24


class Unusable(NamedTuple):
    row: int
    cause: str


class Cells(NamedTuple):
    """The usable cells of a file, in order, and the rows that are not."""

    name: str
    cells: list[Cell]
    rows: list[int]
    unusable: list[Unusable]
    ignored_columns: tuple[str, ...] = ()

    @classmethod
    def of(cls, given: Iterable[Cell | dict[str, Any]]) -> "Cells":
        numbered = enumerate(given, start=1)
        return _gather("the cells", numbered, Cell.parse, None)

    def checked(self, check: Callable[[Cell], object]) -> "Cells":
        """With the cells that `check` refuses moved among the unusable rows."""

        def keep(cell: Cell) -> Cell:
            check(cell)
            return cell

        kept = _gather(self.name, zip(self.rows, self.cells, strict=True), keep, None)
        unusable = sorted(self.unusable + kept.unusable)
        return self._replace(cells=kept.cells, rows=kept.rows, unusable=unusable)

    def require_usable(self, skip_unusable: bool) -> None:
        if self.unusable and not (skip_unusable and self.cells):
            lines = [
                f"{self.name}, row {row}: {cause}" for row, cause in self.unusable[:ROWS_NAMED]
            ]
            more = len(self.unusable) - len(lines)
            advice = (
                "Mend them, or go on without them with --skip-unusable"
                if self.cells
                else "No row is usable"
            )
            raise BadRows(
                f"{len(self.unusable):,} unusable row(s) in {self.name}. {advice}",
                [*lines, *([f"and {more:,} more"] if more else [])],
            )
        if not self.cells:
            raise BadInput(f"there are no cells in {self.name}")

    def warnings(self) -> Iterator[tuple[int, str]]:
        """Rows that can be run, but are likely to abstain or to be mistaken."""
        for row, cell in zip(self.rows, self.cells, strict=True):
            target = cell.stripped_target
            if len(target.split()) > LONG_WORDS or len(target) > LONG_CHARACTERS:
                yield row, "the target is long, and only its first three tokens can be steered"
            if len(cell.candidates) == 1 and "," in cell.candidates[0]:
                yield row, f"{cell.candidates[0]!r} is one rival; in a table, `|` parts them"
            for short, long in pairwise(sorted(cell.answers)):
                if long.startswith(short):
                    yield row, f"the answer {short!r} is a prefix of its rival {long!r}"
                    break


def read_cells(
    path: AnyPath,
    *,
    template: str | None = None,
    chat: bool = False,
    system: str | None = None,
    tools: Sequence[dict[str, Any]] | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    limit: int | None = None,
    seed: int = 0,
    encoding: str = "utf-8",
) -> Cells:
    """Read up to `limit` usable cells. In `template`, `{}` stands for each input or prompt.

    `system`, `tools` and `chat_template_kwargs` are added to each cell, as by `Cell.with_chat`.
    """
    if template is not None and "{}" not in template:
        raise BadInput("the template has no {} to stand for the input")

    ignored: set[str] = set()

    def rows() -> Iterator[tuple[int, Row]]:
        for row in read_rows(Path(path), encoding):
            if template is None and isinstance(row.record, dict) and is_pair(row.record):
                raise BadInput('its rows are bare inputs: give a --template, such as "Q: {} A:"')
            ignored.update(row.ignored)
            yield row.number, row

    def make(row: Row) -> Cell:
        if isinstance(row.record, BadInput):
            raise row.record
        foreign = foreign_cell(row.record, row.task, seed)
        cell = Cell.parse(foreign or row.record)
        if template is not None:
            if cell.prompt is None:
                raise BadInput("a template cannot be applied to `messages`")
            cell = Cell.parse(replace(cell, prompt=template.replace("{}", cell.prompt)))
        if system is not None or tools or chat_template_kwargs:
            cell = cell.with_chat(system, tools, chat_template_kwargs)
        return replace(cell, chat=cell.chat or chat, id=row.number if foreign else cell.id)

    try:
        return _gather(str(path), rows(), make, limit)._replace(ignored_columns=(*sorted(ignored),))
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error


def _gather(
    name: str, rows: Iterable[tuple[int, T]], make: Callable[[T], Cell], limit: int | None
) -> Cells:
    found = Cells(name, [], [], [])
    for number, row in rows:
        try:
            found.cells.append(make(row))
            found.rows.append(number)
        except BadInput as error:
            found.unusable.append(Unusable(number, str(error)))
        if len(found.cells) == limit:
            break
        if len(found.cells) + len(found.unusable) > MAX_CELLS:
            raise BadInput(f"a cohort may have {MAX_CELLS:,} rows at most")
    return found


def read_prompts(path: AnyPath, encoding: str = "utf-8") -> list[str]:
    """One a line of a text file, or the `prompt` of each row of any other."""
    try:
        if Path(path).suffix.lower() not in READERS:
            lines = read_text(Path(path), encoding).split("\n")
            prompts = [line.strip() for line in lines if line.strip()]
        else:
            prompts = list(map(_prompt_of, read_rows(Path(path), encoding)))
        if not prompts:
            raise BadInput("it holds no prompts")
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error
    return prompts


def _prompt_of(row: Row) -> str:
    if isinstance(row.record, BadInput):
        raise BadInput(f"row {row.number}: {row.record}")
    prompt = row.record.get("prompt", row.record.get("question"))
    if not isinstance(prompt, str):
        raise BadInput(f"row {row.number}: it has no `prompt`")
    return prompt
