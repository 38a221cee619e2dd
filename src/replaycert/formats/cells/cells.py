"""The cells that a study is given. Every row becomes a cell or is reported; none is dropped."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from os import PathLike
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import asdict, replace

from replaycert.certs.cell import Cell
from replaycert.errors import BadInput, BadRows
from replaycert.formats.cells.row import Fields
from replaycert.formats.rule_file import rule_of
from replaycert.rules.rule import Rule
from replaycert.wire.encoding import encode

T = TypeVar("T")
AnyRule = Rule | dict[str, Any]

MAX_CELLS = 1_000_000
TOO_MANY = f"a cohort may have {MAX_CELLS:,} rows at most. Split it, or give --limit"
ROWS_NAMED = 100
LONG_WORDS, LONG_CHARACTERS = 3, 24
LONG_TARGET = (
    "the target is long, and only its first three tokens can be steered. "
    "A rule's `one_of` steers every token"
)


class UnusableRow(NamedTuple):
    row: int
    cause: str


class Cells(NamedTuple):
    """The usable cells of a file, in order, and the rows that are not."""

    name: str
    cells: list[Cell]
    rows: list[int]
    unusable: list[UnusableRow]
    ignored_columns: tuple[str, ...] = ()
    """The fields that are no part of any cell."""
    extras: Mapping[int, Fields] = {}
    """Their values, by row."""
    notes: tuple[str, ...] = ()
    """What the user should know of how the file was read."""

    @classmethod
    def of(
        cls, given: Iterable[Cell | dict[str, Any] | str], rule: AnyRule | None = None
    ) -> "Cells":
        """Under a `rule`, each is a bare prompt."""
        make = partial(cell_of, rule=checked_rule(rule))
        return gather("the cells", enumerate(given, start=1), make, None)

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

    def extras_of(self, *splits: Sequence[Cell]) -> list[Fields]:
        """For these same cells in another order, in which equal ones keep theirs."""
        if not self.extras:
            return []
        waiting: defaultdict[bytes, deque[Fields]] = defaultdict(deque)
        for row, cell in zip(self.rows, self.cells, strict=True):
            waiting[_identity(cell)].append(self.extras.get(row, {}))
        queues = (waiting[_identity(cell)] for split in splits for cell in split)
        return [queue.popleft() if queue else {} for queue in queues]

    def require_read_under(self, rule: AnyRule | None) -> None:
        """It is too late to add a rule, since without one a bare prompt is an unusable row."""
        if rule is not None:
            wanted = encode(checked_rule(rule))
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
        kept = gather(self.name, zip(self.rows, self.cells, strict=True), convert, None)
        unusable = sorted(self.unusable + kept.unusable)
        return self._replace(cells=kept.cells, rows=kept.rows, unusable=unusable)

    def require_usable(self, skip_unusable: bool) -> None:
        if self.unusable and not (skip_unusable and self.cells):
            lines = [
                f"{self.name}, row {row}: {cause}" for row, cause in self.unusable[:ROWS_NAMED]
            ]
            more = len(self.unusable) - len(lines)
            advice = (
                "Repair them, or go on without them with --skip-unusable"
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
            for short, long in pairwise(sorted(cell.answers)):
                if long.startswith(short):
                    yield row, f"the answer {short!r} is a prefix of its rival {long!r}"
                    break


AnyCells = Cells | Iterable[Cell | dict[str, Any] | str]


def _identity(cell: Cell) -> bytes:
    return encode(replace(cell, id=None))


def checked_rule(given: AnyRule | None) -> Rule | None:
    """So that a bad rule is refused once, and not for every row."""
    if given is None:
        return None
    if not isinstance(given, Rule | dict):
        raise BadInput(f"a rule is a `Rule` or a dict, not a {type(given).__name__}")
    rule = rule_of(asdict(given) if isinstance(given, Rule) else given)
    rule.check()
    return rule


def cell_of(given: Cell | dict[str, Any] | str, rule: Rule | None) -> Cell:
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


def gather(
    name: str, rows: Iterable[tuple[int, T]], make: Callable[[T], Cell], limit: int | None
) -> Cells:
    found = Cells(name, [], [], [])
    for number, row in rows:
        try:
            found.cells.append(make(row))
            found.rows.append(number)
        except BadInput as error:
            found.unusable.append(UnusableRow(number, str(error)))
        if len(found.cells) == limit:
            break
        if len(found.cells) + len(found.unusable) > MAX_CELLS:
            raise BadInput(TOO_MANY)
    return found
