"""`read_cells` and `read_prompts`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from replaycert.certs.cell import Cell
from replaycert.defaults import AnyPath
from replaycert.errors import BadInput
from replaycert.formats.cells.cells import (
    MAX_CELLS,
    TOO_MANY,
    AnyRule,
    Cells,
    checked_rule,
    gather,
)
from replaycert.formats.cells.choices import Answers
from replaycert.formats.cells.columns import Columns
from replaycert.formats.cells.containers import SUFFIXES, RowFile, as_prompt, line_rows
from replaycert.formats.cells.doubts import doubts
from replaycert.formats.cells.layouts import QUESTIONS
from replaycert.formats.cells.row import Row
from replaycert.formats.cells.row_reader import RowReader
from replaycert.formats.cells.template import Template
from replaycert.formats.text_file import shown_name
from replaycert.rules.rule import Rule

ROWS_SURVEYED = 1000
"""At least, however few cells are wanted."""


def read_cells(
    path: AnyPath,
    *,
    rule: AnyRule | None = None,
    template: str | None = None,
    chat: bool = False,
    system: str | None = None,
    tools: Sequence[dict[str, Any]] | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    limit: int | None = None,
    seed: int = 0,
    encoding: str = "utf-8",
    columns: Columns | None = None,
    answers_from: int | None = None,
) -> Cells:
    """Read up to `limit` usable cells.

    `columns` maps our fields to the file's names for them. In `template`, `{}` stands for each
    prompt and `{name}` for a field. `answers_from` is the number of a question's first option.
    `system`, `tools` and `chat_template_kwargs` are added to each cell, as by `Cell.with_chat`.
    Under a `rule`, each row is a bare prompt. One with its own target or rule is unusable.
    """
    shared, name = checked_rule(rule), shown_name(path)
    around = None if template is None else Template(template)
    reader = RowReader(columns or {}, around, shared, seed, Answers(answers_from))
    rows = RowFile(Path(path), encoding, reader.is_header, bare=shared is not None)

    def make(row: Row) -> Cell:
        cell = reader.cell(row)
        if system is not None or tools or chat_template_kwargs:
            cell = cell.with_chat(system, tools, chat_template_kwargs)
        # Parsing copies a rule, and a large schema should be held only once.
        return replace(cell, chat=cell.chat or chat, rule=shared or cell.rule)

    try:
        if limit is None or limit > MAX_CELLS:
            if any(islice(rows, MAX_CELLS, None)):
                raise BadInput(TOO_MANY)
            reader.survey(rows)
        else:
            reader.survey(_as_far_as_readable(rows, max(limit, ROWS_SURVEYED)))
        found = gather(name, ((row.number, row) for row in rows if reader.takes(row)), make, limit)
    except BadInput as error:
        raise BadInput(f"{name}: {error}") from error
    return found._replace(
        ignored_columns=tuple(sorted(reader.ignored)),
        extras=reader.extras,
        notes=(*reader.notes(), *doubts(found)),
    )


def requests_in(read: Callable[[Rule | None], Cells], limit: int | None = None) -> Cells:
    """What any file of cells asks: without its targets, and with any rule that a row has.

    `read` is `read_cells` of that file, with this `limit` and under the rule that it is given.
    """
    found = read(Rule(any_text=True))
    cells = {row: replace(c, rule=None) for row, c in zip(found.rows, found.cells, strict=True)}
    if found.unusable:
        with suppress(BadInput):  # the first reading's causes then stand
            whole = read(None)
            for row, cell in zip(whole.rows, whole.cells, strict=True):
                cells.setdefault(row, replace(cell, target="", candidates=()))
    rows = sorted(cells)[:limit]
    unusable = [each for each in found.unusable if each.row not in cells]
    if len(rows) == limit:  # the first reading went further, past rows that the second could use
        unusable = [each for each in unusable if each.row < rows[-1]]
    return found._replace(cells=[cells[row] for row in rows], rows=rows, unusable=unusable)


def _as_far_as_readable(rows: Iterable[Row], count: int) -> Iterator[Row]:
    """Damage beyond the rows that are wanted is no reason to refuse them."""
    with suppress(BadInput):
        yield from islice(rows, count)


def read_prompts(path: AnyPath, encoding: str = "utf-8") -> list[str]:
    """One a line of a text file, or the prompt or question of each row of any other."""
    rows: Iterable[Row] = line_rows(Path(path), encoding, as_prompt)
    if Path(path).suffix.lower() in SUFFIXES:
        rows = RowFile(Path(path), encoding, lambda names: bool({*names} & {*QUESTIONS}), True)
    try:
        prompts = list(map(_prompt_of, rows))
        if not prompts:
            raise BadInput("it holds no prompts")
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error
    return prompts


def _prompt_of(row: Row) -> str:
    try:
        record = {name.lower(): value for name, value in row.parse().items()}
        prompt = record.get("prompt", record.get("question"))
        if not isinstance(prompt, str) or not prompt.strip():
            raise BadInput("it has no `prompt`")
    except BadInput as error:
        raise BadInput(f"row {row.number}: {error}") from error
    return prompt
