"""Where a user asks for a file to be saved."""

import os
from collections.abc import Callable
from pathlib import Path

from replaycert.audit.private_file import write_private
from replaycert.errors import BadInput
from replaycert.file_access import trying_to


def check_destination(path: Path, kind: str, read: Callable[[Path], object]) -> None:
    """Refuse, before the work, a place where its result could not or should not be saved.

    Only a file of the same `kind` may be replaced. `read` raises `BadInput` for any other.
    """
    if not os.access(path.parent, os.W_OK):
        raise BadInput(f"cannot write {path}: its folder is missing or read-only")
    if has_content(path):
        try:
            read(path)
        except BadInput as error:
            raise BadInput(f"{path} is not {kind}, so it is not overwritten") from error


def has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def write_file(path: Path, data: bytes) -> None:
    with trying_to("write", path):
        write_private(path, data)
