"""A list of a policy's, such as its banned names: a text file with one entry a line."""

import re
from pathlib import Path

from replaycert.errors import BadInput
from replaycert.formats.rule_file import MAX_RULE_BYTES
from replaycert.formats.text_file import read_lines

COMMENT = re.compile(r"#(\s|$)")
"""A hashtag is an entry."""
QUOTED = re.compile(r'"((?:[^"]|"")*)"')
"""As a spreadsheet saves a cell that holds a comma."""
NOT_ONE_ENTRY = re.compile(r'\t|^[,;"]|[,;]$|^([-*\u2022]|\d+[.)])\s')
"""Columns, or a list's punctuation. As part of a ban, they would keep it from matching."""


def read_list(path: Path, is_of_patterns: bool = False) -> list[str]:
    """Quotes and commas are part of a pattern."""
    try:
        if path.exists() and (not path.is_file() or path.stat().st_size > MAX_RULE_BYTES):
            raise BadInput(f"a list is a file of {MAX_RULE_BYTES:,} bytes at most")
        lines = enumerate(map(str.strip, read_lines(path, None)), start=1)
        kept = [(number, line) for number, line in lines if line and not COMMENT.match(line)]
        entries = [line if is_of_patterns else _entry(line, number) for number, line in kept]
        if not any(entries):  # it may be half saved, and would then lift every ban
            raise BadInput("it holds no entry")
    except BadInput as error:
        raise BadInput(f"the list {path}: {error}") from error
    return list(filter(None, entries))


def _entry(line: str, number: int) -> str:
    quoted = QUOTED.fullmatch(line)
    if quoted:
        return quoted[1].replace('""', '"').strip()
    if NOT_ONE_ENTRY.search(line):
        raise BadInput(
            f"line {number:,} has columns, a bullet or a separator: {line[:60]!r}. "
            "Give one entry a line, in double quotes if these are part of it"
        )
    return line
