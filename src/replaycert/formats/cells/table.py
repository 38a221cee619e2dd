"""The rows of a CSV or TSV file, as spreadsheets save it."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice, zip_longest
from statistics import mode
from string import ascii_uppercase
from typing import NamedTuple

from replaycert.errors import BadInput
from replaycert.formats.cells.row import Fields, Row
from replaycert.formats.text_file import MAX_BYTES

DELIMITERS = ",;\t|"
EXCELS_HINT = re.compile(r"sep=.\n")  # which it does not count as a row
HEADER_WITHIN_ROWS, HEADER_WITHIN_CHARACTERS = 50, 2**20
TITLE_ROWS = 5
MMLU_WIDTH = 6
LETTERS = list(ascii_uppercase)

IsHeader = Callable[[tuple[str, ...]], bool]
"""It is given a row's fields, trimmed and in lower case."""
FirstRows = dict[str, list[list[str]]]
"""The first rows, as each delimiter parts them."""


class _TableShape(NamedTuple):
    delimiter: str
    first_row: int
    """The header's, or with no header, the first question's."""
    header: Sequence[str]
    width: int


def table_rows(lines: Iterator[str], usual_delimiter: str, is_header: IsHeader) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    first_lines = _first_lines(lines)
    # One column shows no delimiter, so the suffix's is tried first.
    head = {
        delimiter: list(islice(csv.reader(first_lines, delimiter=delimiter), HEADER_WITHIN_ROWS))
        for delimiter in usual_delimiter + DELIMITERS
    }
    shape = _known_header(head, is_header) or _lettered_shape(head) or _likeliest_header(head)
    # A space after a delimiter is part of the text, unless the header is written that way too.
    is_spaced = len(shape.header) > 1 and all(name.startswith(" ") for name in shape.header[1:])
    parse = partial(_named, _column_names(shape)) if shape.header else partial(_lettered, shape)
    rows = csv.reader(
        chain(first_lines, lines),
        delimiter=shape.delimiter,
        skipinitialspace=is_spaced,
        strict=True,
    )
    number = 0
    try:
        for number, fields in enumerate(rows, start=1):
            if number < shape.first_row and shape.header:
                if _filled(fields) >= max(2, shape.width):
                    yield Row(number, _misplaced, is_title=shape.first_row <= TITLE_ROWS + 1)
            elif number < shape.first_row:
                if _filled(fields) >= shape.width - 1:
                    yield Row(number, partial(parse, fields))
            elif any(map(str.strip, fields)) and not _is_the_header(fields, shape):
                yield Row(number, partial(parse, fields), is_text=bool(shape.header))
    except csv.Error as error:
        raise BadInput(f"row {number + 1}: its quotes are not balanced ({error})") from error


def _first_lines(lines: Iterator[str]) -> list[str]:
    first, size = [], 0
    for line in lines:
        first.append(line)
        size += len(line)
        if size > HEADER_WITHIN_CHARACTERS:
            break
    return first[1:] if first and EXCELS_HINT.fullmatch(first[0]) else first


def _known_header(head: FirstRows, is_header: IsHeader) -> _TableShape | None:
    for delimiter, rows in head.items():
        for number, fields in enumerate(rows, start=1):
            if _is_lettered(fields) and fields[0].strip().endswith(("?", ".", ":")):
                break  # a question, whose options could be any words
            is_question = _is_lettered(fields) and " " in fields[0].strip()
            if is_header(_names(fields)) and not is_question:
                for name, times in Counter(filter(None, _names(fields))).most_common(1):
                    if times > 1:
                        raise BadInput(f"row {number}: the header names {name[:40]!r} twice")
                return _TableShape(delimiter, number, fields, _filled(fields))
    return None


def _lettered_shape(head: FirstRows) -> _TableShape | None:
    """MMLU's files have no header: a row is a question, its options and the answer's letter."""
    for delimiter, rows in head.items():
        widths = Counter(len(_trimmed(fields)) for fields in rows if _is_lettered(fields))
        if not widths:
            continue
        width = MMLU_WIDTH if MMLU_WIDTH in widths else widths.most_common(1)[0][0]
        questions = [row for row in rows if _is_lettered(row) and len(_trimmed(row)) == width]
        first = rows.index(questions[0])
        for number, fields in enumerate(map(_trimmed, rows[:first]), start=1):
            is_header = len(fields) == width and len(fields[-1].strip()) > 1
            if is_header:
                return _TableShape(delimiter, number, fields, width)
        _require_questions_first(questions, width)
        return _TableShape(delimiter, first + 1, (), width)
    return None


def _require_questions_first(rows: Sequence[list[str]], width: int) -> None:
    label = r"[A-Za-z]{0,3}[-_]?\d+" if width == MMLU_WIDTH else r"[\w-]+"

    def begins_with_a_label(first: str, second: str) -> bool:
        asks_second = second.endswith("?") and not first.endswith("?") and first.count(" ") < 3
        return asks_second or bool(re.fullmatch(label, first) and " " in second)

    labelled = [row for row in rows if begins_with_a_label(row[0].strip(), row[1].strip())]
    if width != MMLU_WIDTH and len(rows) > 2:
        firsts, lasts = ({row[column].strip() for row in rows} for column in (0, width - 2))
        if len(firsts) == 1 or len(lasts) == 1 or all(map(str.isdigit, firsts)):
            labelled = list(rows)
    if 2 * len(labelled) > len(rows):
        raise BadInput(
            "it has no header, and seems to have an id or a subject beside each question and its "
            "options. Add a header, such as id,question,A,B,C,answer"
        )


def _likeliest_header(head: FirstRows) -> _TableShape:
    """Whatever its names are, the reader can then list them."""
    delimiter = max(head, key=lambda each: _regularity(head[each]))
    rows = [(n, fields) for n, fields in enumerate(head[delimiter], start=1) if _filled(fields)]
    if not rows:
        return _TableShape(",", 0, ["(none)"], 0)
    size = mode(len(fields) for _, fields in rows)
    width = mode(len(_trimmed(fields)) for _, fields in rows if len(fields) == size)
    number, header = next((n, f) for n, f in rows if len(f) == size and len(_trimmed(f)) >= width)
    return _TableShape(delimiter, number, header, len(_trimmed(header)))


def _regularity(rows: list[list[str]]) -> tuple[float, float, int]:
    """A delimiter parts every row alike. A mark inside a field leaves the header whole."""
    sizes = [len(fields) for fields in rows if _filled(fields)]
    usual = mode(sizes) if sizes else 1
    if usual == 1:
        return 0, 0, 1
    return 1 - sizes.count(1) / len(sizes), sizes.count(usual) / len(sizes), usual


def _column_names(shape: _TableShape) -> list[str]:
    names = list(_names(shape.header))
    if not names[0]:  # as pandas and R write their index
        names[0] = "(unnamed first)"
    return names


def _is_the_header(fields: list[str], shape: _TableShape) -> bool:
    """Files that have been joined repeat it."""
    return len(fields) == len(shape.header) and all(
        field.strip() == name.strip() for field, name in zip(fields, shape.header, strict=True)
    )


def _misplaced() -> Fields:
    raise BadInput("it stands above the header. Move or remove it")


def _named(header: list[str], fields: list[str]) -> Fields:
    record = {}
    for name, field in zip_longest(header, fields, fillvalue=""):
        if name:
            record[name] = field
        elif field.strip():
            raise BadInput(f"{field[:40]!r} is in a column with no name; is a delimiter unquoted?")
    return record


def _lettered(shape: _TableShape, fields: list[str]) -> Fields:
    if not _is_lettered(fields) or len(_trimmed(fields)) != shape.width:
        raise BadInput(
            f"it is not a question, {shape.width - 2} options and the letter of one, as the other "
            "rows are. If rows differ in their options, add a header such as question,A,B,C,answer"
        )
    question, *choices, letter = _trimmed(fields)
    return {"question": question, "choices": choices, "answer": f"({_letter(letter)})"}


def _is_lettered(fields: list[str]) -> bool:
    filled = _trimmed(fields)
    options = len(filled) - 2
    return options >= 2 and _letter(filled[-1]) in LETTERS[:options]


def _letter(field: str) -> str:
    return field.strip().upper()


def _names(fields: Iterable[str]) -> tuple[str, ...]:
    return tuple(field.strip().lower() for field in fields)


def _trimmed(fields: list[str]) -> list[str]:
    """Without the empty fields that a spreadsheet pads a row with."""
    last = max((place for place, field in enumerate(fields) if field.strip()), default=-1)
    return fields[: last + 1]


def _filled(fields: Sequence[str]) -> int:
    return len([field for field in fields if field.strip()])
