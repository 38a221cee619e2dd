"""A file's rows, by its suffix. All but a JSON document are read as a stream."""

import os
import re
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path

from replaycert.errors import BadInput
from replaycert.formats.cells.columns import LayoutMatcher
from replaycert.formats.cells.documents import KEY_MARK, DocumentRows, rows_of
from replaycert.formats.cells.row import Fields, Row
from replaycert.formats.cells.table import table_rows
from replaycert.formats.json_text import parse_json
from replaycert.formats.text_file import MAX_BYTES, read_lines, read_text, require_size

SUFFIXES = ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"
MAX_UNPACKED_BYTES = 4 * MAX_BYTES
ROWS_IN_A_BATCH = 32


class RowFile:
    """It may be gone through many times. `path` may end in the key of its rows."""

    def __init__(self, path: Path, encoding: str, matcher: LayoutMatcher) -> None:
        self._path, self._key = split_name(path, KEY_MARK)
        self._encoding = encoding
        self._is_header, self._is_row = matcher.is_header, matcher.is_row
        self._bare = matcher.bare

    def notes(self) -> Iterator[str]:
        if self._path.suffix.lower() == ".json" and self._document.found_under is not None:
            yield f"its rows are taken from the list under {self._document.found_under[:100]!r}"

    def __iter__(self) -> Iterator[Row]:
        if self._key is not None and self._path.suffix.lower() != ".json":
            raise BadInput(f"only a .json file has its rows under a key, such as {self._key!r}")
        if self._path.is_fifo():
            raise BadInput("it is a pipe, and is read more than once. Save it as a file")
        match self._path.suffix.lower():
            case ".jsonl" | ".ndjson":
                return line_rows(self._path, self._encoding, self._parse_line)
            case ".json":
                return self._elements()
            case ".csv":
                return table_rows(read_lines(self._path, self._encoding), ",", self._is_header)
            case ".tsv":
                return table_rows(read_lines(self._path, self._encoding), "\t", self._is_header)
            case ".parquet":
                return _parquet_rows(self._path)
            case ".txt" if self._bare:
                return line_rows(self._path, self._encoding, as_prompt)
        raise BadInput(
            f"a cohort's file name ends in {', '.join(SUFFIXES)}. "
            "Under a rule for every row (--rule), it may be a .txt with one prompt a line"
        )

    @cached_property
    def _document(self) -> DocumentRows:
        document = parse_json(read_text(self._path, self._encoding))
        return rows_of(document, self._path, self._key, self._is_row)

    def _elements(self) -> Iterator[Row]:
        for number, value in enumerate(self._document.values, start=1):
            yield Row(number, partial(self._fields, value), task=self._document.task)

    def _parse_line(self, line: str) -> Fields:
        if line.strip() == "[":
            raise BadInput("it begins a JSON list. A file of one list needs the suffix .json")
        return self._fields(parse_json(line.rstrip("\n")))

    def _fields(self, value: object) -> Fields:
        if isinstance(value, dict):
            return value
        if self._bare and isinstance(value, str):
            return {"prompt": value}
        if isinstance(value, list):
            raise BadInput(
                "it is a list, not a JSON object. A file of one list needs the suffix .json"
            )
        raise BadInput("it is not a JSON object")


def split_name(path: Path, mark: str) -> tuple[Path, str | None]:
    """A file of rows, and the part of it that is named after `mark`. A file's own name wins."""
    suffixes = "|".join(map(re.escape, SUFFIXES))
    named = re.fullmatch(f"(.*(?:{suffixes})(?:{KEY_MARK}.+)?){mark}(.+)", str(path), re.IGNORECASE)
    if named is None or os.path.lexists(path):
        return path, None
    return Path(named[1]), named[2]


def line_rows(path: Path, encoding: str, parse: Callable[[str], Fields]) -> Iterator[Row]:
    for number, line in enumerate(read_lines(path, encoding), start=1):
        if line.strip():
            yield Row(number, partial(parse, line))


def as_prompt(line: str) -> Fields:
    return {"prompt": line.strip()}


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow.parquet  # it is large, and most files do not need it

    require_size(path)
    try:
        with (
            path.open("rb") as source,
            pyarrow.parquet.ParquetFile(source, buffer_size=2**16, pre_buffer=False) as file,
        ):
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            if sum(group.total_byte_size for group in groups) > MAX_UNPACKED_BYTES:
                raise BadInput(f"it may unpack to {MAX_UNPACKED_BYTES:,} bytes at most. Split it")
            batches = file.iter_batches(ROWS_IN_A_BATCH, use_threads=False)
            records = (r for batch in batches for r in batch.to_pylist(maps_as_pydicts="strict"))
            for number, record in enumerate(records, start=1):
                yield Row(number, record.copy)
    except BadInput:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise BadInput(f"it is not a usable Parquet file: {error}") from error
