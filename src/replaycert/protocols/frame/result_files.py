"""Writing a study's results to its folder.

The fields of a user's rows that are no part of a cell go into the tables too. They are not
evidence, so the folder keeps them, a line for each sealed cell.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from replaycert.audit.private_file import private_folder, write_private
from replaycert.errors import BadInput
from replaycert.protocols.frame.folder import FIELDS, PAGE, write_summary
from replaycert.report.plots import Plot, save_plots
from replaycert.report.tables import write_tables

MAX_COLUMNS = 256


def write_results(
    out: Path,
    *,
    rows: Iterable[Mapping[str, Any]] | None,
    page: str,
    plots: Iterable[Plot],
    files: Iterable[tuple[str, bytes]] = (),
    summary: Mapping[str, Any],
) -> None:
    """`files` are any more, by their paths within the folder."""
    try:
        if rows is not None:
            write_tables(out, _with_fields(out, rows))
        write_private(out / PAGE, page.encode(errors="replace"))
        save_plots(out, plots)
        for name, content in files:
            private_folder((out / name).parent)
            write_private(out / name, content)
        write_summary(out, summary)
    except OSError as error:
        raise BadInput(
            f"cannot write {error.filename2 or error.filename or out}: {error.strerror}. "
            "The log holds every result, and the same command writes them again"
        ) from error


def keep_fields(out: Path, extras: Sequence[Mapping[str, Any]]) -> None:
    if not extras:
        return
    lines = (json.dumps(each, default=str, skipkeys=True) + "\n" for each in extras)
    try:
        write_private(out / FIELDS, "".join(lines).encode())
    except OSError as error:
        raise BadInput(f"cannot write to {out}: {error.strerror}") from error


def _with_fields(out: Path, rows: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """A row's `index` is the place of its sealed cell."""
    extras = _kept(out)
    names = list(dict.fromkeys(name for each in extras for name in each))[:MAX_COLUMNS]
    for row in rows:
        own = extras[row["index"]] if row["index"] < len(extras) else {}
        carried = dict(row)
        for name in names:
            column = name
            while column in carried:
                column += "_in_file"
            carried[column] = own.get(name)
        yield carried


def _kept(out: Path) -> list[dict[str, Any]]:
    if not (out / FIELDS).exists():
        return []
    try:
        with (out / FIELDS).open() as file:
            return [dict(json.loads(line, parse_constant=lambda _: None)) for line in file]
    except (ValueError, TypeError) as error:
        raise BadInput(f"{out / FIELDS} is damaged. Remove it, or repeat the command") from error
