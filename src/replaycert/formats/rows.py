"""The rows of a JSON Lines, JSON or CSV file, each as a dict, or as why it is not one."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from replaycert.certs.cell import Cell
from replaycert.errors import BadInput

MAX_BYTES = 2**28
DELIMITERS = ",;\t"
EXCELS_HINT = r"\Asep=.\n"  # which it does not count as a row
HEADERS = {"prompt", "target"}, {"messages", "target"}, {"input", "output"}
RULE_HEADERS = {"prompt", "rule"}, {"messages", "rule"}
BARE_HEADERS = {"prompt"}, {"messages"}
COLUMNS = {*Cell.__struct_fields__, "input", "output"}
HEADER_WITHIN = 20
LETTERED_COLUMNS = 6
CANDIDATE_COLUMN = re.compile(r"candidate[ _]?\d*")
TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Row(NamedTuple):
    number: int
    """A line of JSON Lines, an element of a JSON list or a spreadsheet's row, from 1."""
    record: dict[str, Any] | BadInput
    task: dict[str, Any] | None = None
    """What a BIG-bench file says about all of its examples."""
    ignored: tuple[str, ...] = ()
    """The columns of a table that mean nothing to us."""


def read_rows(path: Path, encoding: str, bare: bool = False) -> Iterator[Row]:
    """With `bare`, a row may be only a prompt: a line of text, a JSON string or one column."""
    suffix = path.suffix.lower()
    if bare and suffix == ".txt":
        return text_rows(read_text(path, encoding))
    if suffix not in READERS:
        raise BadInput(
            f"a cohort's file name ends in {', '.join(READERS)}. "
            "Under a rule for every row (--rule), it may be a .txt with one prompt a line"
        )
    return READERS[suffix](read_text(path, encoding), bare)


def text_rows(text: str) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            yield Row(number, {"prompt": line.strip()})


def named_rows(
    path: Path, encoding: str, columns: Sequence[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row of a table whose header names `columns`, with its number and trimmed fields."""
    text = re.sub(EXCELS_HINT, "", read_text(path, encoding))
    for delimiter in DELIMITERS:
        table = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = ((n, [f.strip() for f in row]) for n, row in enumerate(table, start=1))
        filled = ((number, fields) for number, fields in rows if any(fields))
        header = [name.lower() for name in next(filled, (0, []))[1]]
        if all(header.count(column) == 1 for column in columns):
            for number, fields in filled:
                if any(fields[len(header) :]):
                    raise BadInput(f"row {number}: it has more fields than the header")
                yield number, dict(zip_longest(header, fields, fillvalue=""))
            return
    raise BadInput(f"its first row must name each of these columns once: {', '.join(columns)}")


def read_text(path: Path, encoding: str | None) -> str:
    """With None it is UTF-8, and the user has no option to say otherwise."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise BadInput(f"a file of rows may hold {MAX_BYTES:,} bytes at most")
        text = path.read_text(encoding or "utf-8").removeprefix("\ufeff")
    except OSError as error:
        raise BadInput(f"cannot read it: {error.strerror}") from error
    except UnicodeError as error:
        if encoding is None:
            raise BadInput("it must be saved as UTF-8") from error
        raise BadInput(
            f"it is not {encoding} text. Save it as UTF-8, or name its encoding with --encoding, "
            "such as cp1252 or utf-16"
        ) from error
    except LookupError as error:
        raise BadInput(f"there is no text encoding named {encoding!r}") from error
    if "\0" in text:
        advice = "pass --encoding utf-16-le" if encoding else "save it as UTF-8"
        raise BadInput(f"it holds NUL bytes. If it is UTF-16, {advice}")
    return text


def _lines(text: str, bare: bool) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            try:
                yield Row(number, _as_record(_parse(line), bare))
            except BadInput as error:
                yield Row(number, error)


def _json(text: str, bare: bool) -> Iterator[Row]:
    document, task = _parse(text), None
    if isinstance(document, dict) and isinstance(document.get("examples"), list):
        document, task = document["examples"], document
    for number, value in enumerate(document if isinstance(document, list) else [document], start=1):
        yield Row(number, _as_record(value, bare), task)


def _parse(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        advice = (
            ". JSON Lines needs the suffix .jsonl" if line and error.msg == "Extra data" else ""
        )
        raise BadInput(f"not JSON at {line}column {error.colno}: {error.msg}{advice}") from error
    except RecursionError as error:
        raise BadInput("the JSON is nested too deeply") from error
    except ValueError as error:
        raise BadInput(str(error)) from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key, value) is not value and record[key] != value:
            raise BadInput(f"the key {key!r} is given twice, with different values")
    return record


def _as_record(value: object, bare: bool) -> dict[str, Any] | BadInput:
    if bare and isinstance(value, str):
        return {"prompt": value}
    if isinstance(value, list):
        return BadInput(
            "it is a list, not a JSON object. A file of one list needs the suffix .json"
        )
    return value if isinstance(value, dict) else BadInput("it is not a JSON object")


def _table(text: str, bare: bool, usual_delimiter: str = ",") -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    text = re.sub(EXCELS_HINT, "", text)
    delimiter, header_row, header = _layout(text, bare, usual_delimiter)
    # A space after a delimiter is part of the text, unless the header is written that way too.
    is_spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    header = [name.strip().lower() for name in header]
    if header[:1] == [""]:  # as pandas and R write their index
        header[0] = "(unnamed first)"
    ignored, number = _unknown_columns(header), 0
    try:
        rows = csv.reader(
            io.StringIO(text), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
        )
        for number, fields in enumerate(rows, start=1):
            if number == header_row or not any(field.strip() for field in fields):
                continue
            try:
                if number < header_row:
                    raise BadInput("it stands above the header")
                record = _named(header, fields) if header else _lettered(fields)
                yield _table_row(number, record, ignored)
            except BadInput as error:
                yield Row(number, error)
    except csv.Error as error:
        raise BadInput(f"row {number + 1}: its quotes are not balanced ({error})") from error


def _table_row(number: int, record: dict[str, Any], ignored: tuple[str, ...]) -> Row:
    """A row that has its answer ignores a column named `rule`, as the first release did."""
    if "rule" in record:
        if "target" in record or "output" in record:
            ignored = (*ignored, "rule")
        else:
            try:
                record["rule"] = json_object(record["rule"])
            except BadInput as error:
                raise BadInput(f"its `rule` must be a JSON object: {error}") from error
    return Row(number, {k: v for k, v in record.items() if k not in ignored}, None, ignored)


def _layout(text: str, bare: bool, usual_delimiter: str) -> tuple[str, int, list[str]]:
    """The delimiter, and the header's row and names. MMLU's files have no header."""
    firsts = {
        delimiter: list(islice(csv.reader(io.StringIO(text), delimiter=delimiter), HEADER_WITHIN))
        for delimiter in DELIMITERS
    }
    layout = _find_header(firsts, HEADERS) or _find_header(firsts, RULE_HEADERS)
    if bare and not layout:  # one column shows no delimiter, so the suffix's is tried first
        layout = _find_header({usual_delimiter: firsts[usual_delimiter]} | firsts, BARE_HEADERS)
    if layout:
        return layout
    for delimiter, rows in firsts.items():
        if any(_is_lettered(fields) for fields in rows):
            return delimiter, 0, []
    if bare:
        raise BadInput("it has no header that names `prompt`")
    raise BadInput(
        "it has no header that names `prompt` and `target`, or `prompt` and `rule`, and its rows "
        "are not MMLU's question, four options and answer letter"
    )


def _find_header(
    firsts: dict[str, list[list[str]]], headers: Sequence[set[str]]
) -> tuple[str, int, list[str]] | None:
    """`firsts` has the first rows as each delimiter parts them."""
    for delimiter, rows in firsts.items():
        for number, fields in enumerate(rows, start=1):
            names = [field.strip().lower() for field in fields]
            if any(needed.issubset(names) for needed in headers):
                if len(set(filter(None, names))) < len(list(filter(None, names))):
                    raise BadInput(f"row {number}: the header names a column twice")
                return delimiter, number, fields
    return None


def _unknown_columns(header: list[str]) -> tuple[str, ...]:
    unknown = [n for n in header if n and n not in COLUMNS and not CANDIDATE_COLUMN.fullmatch(n)]
    absent = COLUMNS.difference(header)
    if "target" in header or "output" in header:  # such a table may have its own `rules`
        absent.discard("rule")
    for name in unknown:
        for meant in get_close_matches(name, absent, n=1, cutoff=0.8):
            raise BadInput(f"the column {name!r} is unknown. Is it meant to be {meant!r}?")
    return tuple(unknown)


def _named(header: list[str], fields: list[str]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    rivals = []
    for name, field in zip_longest(header, fields, fillvalue=""):
        if not (field if name == "joiner" else field.strip()):
            continue
        if not name:
            raise BadInput(f"{field[:40]!r} is in a column with no name; is a delimiter unquoted?")
        if CANDIDATE_COLUMN.fullmatch(name):
            rivals.append(field)
        elif name == "candidates":
            rivals += _json_list(field) if field.lstrip().startswith("[") else field.split("|")
        elif name in ("messages", "tools"):
            record[name] = _json_list(field)
        elif name == "chat_template_kwargs":
            record[name] = json_object(field)
        else:
            record[name] = TRUTH.get(field.strip().lower(), field) if name == "chat" else field
    return record | ({"candidates": rivals} if rivals else {})


def _json_list(field: str) -> list[Any]:
    with suppress(BadInput):
        value = _parse(field)
        if isinstance(value, list):
            return value
    raise BadInput(f"{field[:40]!r} is not a JSON list, whose text stands in double quotes")


def json_object(text: str) -> dict[str, Any]:
    record = _parse(text)
    if not isinstance(record, dict):
        raise BadInput(f"{text[:40]!r} is not a JSON object")
    return record


def read_json_list(path: Path) -> list[Any]:
    try:
        items = _parse(read_text(path, None))
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error
    if not isinstance(items, list):
        raise BadInput(f"{path}: it is not a JSON list")
    return items


def _is_lettered(fields: list[str]) -> bool:
    rest = "".join(field.strip() for field in fields[LETTERED_COLUMNS:])
    return len(fields) >= LETTERED_COLUMNS and not rest and fields[5].strip() in list("ABCD")


def _lettered(fields: list[str]) -> dict[str, Any]:
    if not _is_lettered(fields):
        raise BadInput("it is not a question, four options and one of the letters A to D")
    return {
        "question": fields[0],
        "choices": fields[1:5],
        "answer": "ABCD".index(fields[5].strip()),
    }


READERS: dict[str, Callable[[str, bool], Iterator[Row]]] = {
    ".jsonl": _lines,
    ".ndjson": _lines,
    ".json": _json,
    ".csv": _table,
    ".tsv": partial(_table, usual_delimiter="\t"),
}
