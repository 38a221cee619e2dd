"""A study's folder, which remembers the study so that the same command continues it."""

import json
import secrets
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import asdict

from replaycert.audit.private_file import create_once, private_folder, write_private
from replaycert.errors import BadInput
from replaycert.formats.text_file import shown_name
from replaycert.report.tables import LINES, TABLE
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Id

POINTER = "study.json"
SUMMARY = "summary.json"
PAGE = "report.html"
SEALED = ".sealed"
"""An empty file that says that the study has reached its store."""
FIELDS = "fields.jsonl"
RESULTS = SUMMARY, FIELDS, LINES, TABLE, PAGE, "actions", "plots"


class Pointer(Record, frozen=True, kw_only=True):
    version: Literal[1] = 1
    study_id: Id
    store: str
    file: str
    skipped: list[tuple[int, str]]
    """Each row that was left out, and why."""


class _SummaryStatus(msgspec.Struct):
    status: str


def read_pointer(out: Path) -> Pointer:
    try:
        # The standard library's JSON keeps a store's path that is not UTF-8.
        return msgspec.convert(json.loads((out / POINTER).read_bytes()), Pointer)
    except (OSError, ValueError) as error:
        raise BadInput(f"{out} is not a study's folder: {error}") from error


def require_free(out: Path) -> None:
    """Unless it is a study's already."""
    if out.is_file():
        raise BadInput(f"{out} is a file. Name a folder for the results")
    for name in () if (out / POINTER).exists() else RESULTS:
        if (out / name).exists():
            raise BadInput(
                f"{out / name} would be overwritten. Name another folder for the results"
            )


def claim(out: Path, store: Path, file: str, skipped: Sequence[tuple[int, str]]) -> Pointer:
    """Written before the seal, so that no crash can leave a study that nothing points to."""
    if (out / POINTER).exists():
        return read_pointer(out)
    require_free(out)
    pointer = Pointer(
        study_id=secrets.token_hex(16),
        store=str(store),
        file=shown_name(file),
        skipped=list(skipped),
    )
    try:
        private_folder(out)
        create_once(out / POINTER, json.dumps(asdict(pointer), indent=2))
    except OSError as error:
        raise BadInput(f"cannot write to {out}: {error.strerror}") from error
    return read_pointer(out)


def write_summary(out: Path, summary: object) -> None:
    """Write it last, since it marks the folder as reported."""
    write_private(out / SUMMARY, f"{json.dumps(summary, indent=2)}\n".encode())


def first_unreported(parent: Path, name: str) -> Path:
    """A repeated command continues a study, or if that has been reported, measures again."""
    folders = (parent / f"{name}-{number}" for number in count(1))
    return next(folder for folder in folders if not _is_reported(folder))


def unreported(parent: Path) -> list[Path]:
    return [folder for folder in sorted(parent.glob("*")) if not _is_reported(folder)]


def _is_reported(folder: Path) -> bool:
    try:
        summary = msgspec.json.decode((folder / SUMMARY).read_bytes(), type=_SummaryStatus)
    except (OSError, ValueError):  # missing or torn, and the log can write it again
        return False
    return summary.status != "unfinished"
