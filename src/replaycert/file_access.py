"""Reading and writing a file that the user names, with errors that name it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from replaycert.errors import BadInput


@contextmanager
def trying_to(verb: Literal["read", "write"], what: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"cannot {verb} {what}: {error.strerror}") from error


def read_whole(path: Path, most_bytes: int, kind: str) -> bytes:
    """A pipe or a device has no size to ask for, so the read itself is bounded."""
    with trying_to("read", path):
        data = read_head(path, most_bytes + 1)
    if len(data) > most_bytes:
        raise BadInput(f"{path}: {kind} may hold {most_bytes:,} bytes at most")
    return data


def read_head(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        return file.read(size)
