"""A study's rows, in JSON Lines for programs and CSV for spreadsheets."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from replaycert.audit.private_file import write_private

LINES, TABLE = "cells.jsonl", "cells.csv"
FORMULA = re.compile(r"^(?= *[=+\-@\t\r\n])|(?<=[;\t])(?=[ \"]*[=+\-@])")
"""Where one could start, also for a spreadsheet that parts fields at semicolons or tabs."""
LINE_ENDS = re.compile("[\x85\u2028\u2029]")
"""JSON lets these stand in a string, and many readers of lines split at them."""


def write_tables(out: Path, rows: Iterable[Mapping[str, object]]) -> None:
    """Every row has the same columns."""
    lines, table = io.StringIO(), io.StringIO(newline="")
    writer = csv.writer(table, quoting=csv.QUOTE_NONNUMERIC)
    for number, row in enumerate(rows):
        lines.write(as_json(row) + "\n")
        if number == 0:
            writer.writerow(map(_inert, row))
        writer.writerow(map(_inert, row.values()))
    write_private(out / LINES, lines.getvalue().encode(errors="backslashreplace"))
    # Without the byte-order mark, Excel takes UTF-8 for the local code page.
    write_private(out / TABLE, table.getvalue().encode("utf-8-sig", errors="backslashreplace"))


def as_json(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return LINE_ENDS.sub(lambda end: f"\\u{ord(end[0]):04x}", text)


def _inert(value: object) -> object:
    """A spreadsheet shows text that follows an apostrophe, and does not run it."""
    if isinstance(value, dict | tuple | list):
        value = as_json(value)
    return FORMULA.sub("'", value) if isinstance(value, str) else value
