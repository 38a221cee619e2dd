"""Reading a file for its cells, or for its prompts alone."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from replaycert.certs.cell import Cell
from replaycert.certs.topics import asked_in
from replaycert.defaults import AnyPath
from replaycert.errors import BadInput
from replaycert.formats.cells.advice import UnclearFields, likeliest_prompt, listed
from replaycert.formats.cells.cell_warnings import cell_warnings
from replaycert.formats.cells.cells import (
    MAX_CELLS,
    TOO_MANY,
    AnyRule,
    Cells,
    checked_rule,
    gather,
)
from replaycert.formats.cells.choices import AnswerStyle
from replaycert.formats.cells.columns import Columns
from replaycert.formats.cells.containers import SUFFIXES, RowFile, as_prompt, line_rows, split_name
from replaycert.formats.cells.documents import KEY_MARK
from replaycert.formats.cells.layouts import LayoutSetting
from replaycert.formats.cells.row import Row
from replaycert.formats.cells.row_reader import ANY_TEXT, RowReader
from replaycert.formats.cells.template import PromptTemplate
from replaycert.formats.text_file import shown_name
from replaycert.wire.encoding import encode

FIELD_MARK = ":"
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
    list_separator: str | None = None,
    prompts_only: bool = False,
) -> Cells:
    """Read up to `limit` usable cells.

    `columns` maps our fields to the file's names for them. In `template`, `{}` stands for each
    prompt and `{name}` for a field. `answers_from` is the number of a question's first option.
    `system`, `tools` and `chat_template_kwargs` are added to each cell, as by `Cell.with_chat`.
    Under a `rule`, each row is a bare prompt. One with its own target or rule is unusable.
    `list_separator` parts the rivals or options in one field, in place of `|`.
    With `prompts_only`, a cell is what its row asks: it has no target, and keeps any rule.
    """
    if prompts_only and rule is not None:
        raise BadInput("give `prompts_only` or a `rule`, and not both")
    if list_separator == "":
        raise BadInput("the list separator is empty")
    shared, name = checked_rule(rule), shown_name(path)
    around = None if template is None else PromptTemplate(template)
    setting = LayoutSetting(seed, AnswerStyle(answers_from), prompts_only=prompts_only)
    reader = RowReader(columns or {}, around, shared, setting, list_separator)
    rows = RowFile(Path(path), encoding, reader.matcher)

    def make(row: Row) -> Cell:
        cell = reader.cell(row)
        if system is not None or tools or chat_template_kwargs:
            cell = cell.with_chat(system, tools, chat_template_kwargs)
        if prompts_only and encode(cell.rule) == encode(ANY_TEXT):
            cell = replace(cell, rule=None)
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
        notes=(*rows.notes(), *reader.notes(), *cell_warnings(found)),
    )


def _as_far_as_readable(rows: Iterable[Row], count: int) -> Iterator[Row]:
    """Damage beyond the rows that are wanted is no reason to refuse them."""
    with suppress(BadInput):
        yield from islice(rows, count)


def read_requests(path: AnyPath, encoding: str = "utf-8") -> list[Cell]:
    """What each line of a text file asks, or each row of any file of cells.

    It is for commands with no `--column` for this file, so `FILE:FIELD` names the prompts' field.
    """
    file, field = split_name(Path(path), FIELD_MARK)
    if split_name(file, KEY_MARK)[0].suffix.lower() in SUFFIXES:
        cells = _requests_in_rows(file, field, encoding)
    else:
        try:
            cells = [Cell(**row.parse()) for row in line_rows(file, encoding, as_prompt)]
        except BadInput as error:
            raise BadInput(f"{shown_name(file)}: {error}") from error
    if not cells:
        raise BadInput(f"{shown_name(file)}: it holds no prompts")
    return cells


def read_prompts(path: AnyPath, encoding: str = "utf-8") -> list[str]:
    """The same as text. Of a conversation, it is the user's first message."""
    cells = read_requests(path, encoding)
    return [next(iter(asked_in(cell)), cell.prompt_text) for cell in cells]


def _requests_in_rows(file: Path, field: str | None, encoding: str) -> list[Cell]:
    columns = {"prompt": field} if field else None
    try:
        found = read_cells(file, encoding=encoding, columns=columns, prompts_only=True)
    except BadInput as error:
        if not isinstance(error.__cause__, UnclearFields):
            raise
        record = error.__cause__.record
        named = shlex.quote(f"{shown_name(file)}{FIELD_MARK}{likeliest_prompt(record)[:100]}")
        may_lack_header = len(record) == 1 and file.suffix.lower() in (".csv", ".tsv")
        advice = (
            ". If it has no header, add the line `prompt` at its top" if may_lack_header else ""
        )
        raise BadInput(
            f"{shown_name(file)}: its fields are {listed(list(record))}. "
            f"Name the one that holds the prompts after the file, as in {named}{advice}"
        ) from error
    for row, cause in found.unusable:
        raise BadInput(f"{found.name}, row {row}: {cause}")
    return found.cells
