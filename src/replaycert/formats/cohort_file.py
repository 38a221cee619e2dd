"""A cohort's file as cells. Every row becomes a cell or is reported; none is dropped."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import asdict, replace

from replaycert.certs.cell import Cell
from replaycert.defaults import AnyPath
from replaycert.errors import BadInput, BadRows
from replaycert.formats.datasets import foreign_cell, is_pair
from replaycert.formats.rows import READERS, Row, read_rows, read_text, text_rows
from replaycert.formats.rule_file import rule_of
from replaycert.rules.rule import Rule
from replaycert.wire.encoding import encode

T = TypeVar("T")
AnyRule = Rule | dict[str, Any]

MAX_CELLS = 1_000_000
ROWS_NAMED = 100
LONG_WORDS, LONG_CHARACTERS = 3, 24
LONG_TARGET = (
    "the target is long, and only its first three tokens can be steered. "
    "A rule's `one_of` steers every token"
)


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
    def of(
        cls, given: Iterable[Cell | dict[str, Any] | str], rule: AnyRule | None = None
    ) -> "Cells":
        """Under a `rule`, each is a bare prompt."""
        make = partial(_cell_of, rule=_checked_rule(rule))
        return _gather("the cells", enumerate(given, start=1), make, None)

    @classmethod
    def given(cls, cells: "AnyCells", rule: AnyRule | None = None) -> "Cells":
        """What a program passed to a study."""
        if isinstance(cells, str | PathLike):
            raise BadInput("read the file with `read_cells` first")
        if not isinstance(cells, Cells):
            return cls.of(cells, rule)
        cells.require_read_under(rule)
        return cells

    def numbered(self) -> list[Cell]:
        """A cell with no id gets the number of its row."""
        rows = zip(self.cells, self.rows, strict=True)
        return [replace(cell, id=row) if cell.id is None else cell for cell, row in rows]

    def require_read_under(self, rule: AnyRule | None) -> None:
        """It is too late to add a rule, since without one a bare prompt is an unusable row."""
        if rule is not None:
            wanted = encode(_checked_rule(rule))
            if not self.cells or any(encode(cell.rule) != wanted for cell in self.cells):
                raise BadInput(f"{self.name} was read without this rule. Give it to `read_cells`")

    def checked(self, check: Callable[[Cell], object]) -> "Cells":
        """With the cells that `check` refuses moved among the unusable rows."""

        def keep(cell: Cell) -> Cell:
            check(cell)
            return cell

        return self.converted(keep)

    def converted(self, convert: Callable[[Cell], Cell]) -> "Cells":
        """The same, and each other cell is replaced by what `convert` gives."""
        kept = _gather(self.name, zip(self.rows, self.cells, strict=True), convert, None)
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
                yield row, LONG_TARGET
            if len(cell.candidates) == 1 and "," in cell.candidates[0]:
                yield row, f"{cell.candidates[0]!r} is one rival; in a table, `|` parts them"
            for short, long in pairwise(sorted(cell.answers)):
                if long.startswith(short):
                    yield row, f"the answer {short!r} is a prefix of its rival {long!r}"
                    break


AnyCells = Cells | Iterable[Cell | dict[str, Any] | str]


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
) -> Cells:
    """Read up to `limit` usable cells. In `template`, `{}` stands for each input or prompt.

    `system`, `tools` and `chat_template_kwargs` are added to each cell, as by `Cell.with_chat`.
    Under a `rule`, each row is a bare prompt. One with its own target or rule is unusable.
    """
    if template is not None and "{}" not in template:
        raise BadInput("the template has no {} to stand for the input")

    shared = _checked_rule(rule)
    ignored: set[str] = set()

    def rows() -> Iterator[tuple[int, Row]]:
        for row in read_rows(Path(path), encoding, bare=shared is not None):
            needs_template = isinstance(row.record, dict) and is_pair(row.record)
            if needs_template and template is None and shared is None:
                raise BadInput('its rows are bare inputs: give a --template, such as "Q: {} A:"')
            ignored.update(row.ignored)
            yield row.number, row

    def make(row: Row) -> Cell:
        if isinstance(row.record, BadInput):
            raise row.record
        foreign = foreign_cell(row.record, row.task, seed)
        cell = _cell_of(foreign or row.record, shared)
        if template is not None:
            if cell.prompt is None:
                raise BadInput("a template cannot be applied to `messages`")
            cell = Cell.parse(replace(cell, prompt=template.replace("{}", cell.prompt)))
        if system is not None or tools or chat_template_kwargs:
            cell = cell.with_chat(system, tools, chat_template_kwargs)
        label = row.number if foreign else cell.id
        # Parsing copies a rule, and a large schema should be held only once.
        return replace(cell, chat=cell.chat or chat, id=label, rule=shared or cell.rule)

    try:
        return _gather(str(path), rows(), make, limit)._replace(ignored_columns=(*sorted(ignored),))
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error


def _checked_rule(given: AnyRule | None) -> Rule | None:
    """So that a bad rule is refused once, and not for every row."""
    if given is None:
        return None
    if not isinstance(given, Rule | dict):
        raise BadInput(f"a rule is a `Rule` or a dict, not a {type(given).__name__}")
    rule = rule_of(asdict(given) if isinstance(given, Rule) else given)
    rule.check()
    return rule


def _cell_of(given: Cell | dict[str, Any] | str, rule: Rule | None) -> Cell:
    """No row escapes the rule for every row, and none has its own target or rule overridden."""
    fields = {"prompt": given} if isinstance(given, str) else given
    if rule is None or not isinstance(fields, Cell | dict):
        return Cell.parse(fields)
    if isinstance(fields, Cell):
        fields = asdict(fields)
    if fields.get("target") or fields.get("candidates"):
        raise BadInput("it has a target or candidates of its own, and a rule was given for all")
    if fields.get("rule") is not None and encode(Cell.parse(fields).rule) != encode(rule):
        raise BadInput("it has a rule of its own, and another was given for all")
    return replace(Cell.parse(fields | {"rule": rule}), rule=rule)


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
            rows = text_rows(read_text(Path(path), encoding))
        else:
            rows = read_rows(Path(path), encoding, bare=True)
        prompts = list(map(_prompt_of, rows))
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
