"""A user's file as text."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from replaycert.errors import BadInput
from replaycert.file_access import trying_to

MAX_BYTES = 2**28


def read_text(path: Path, encoding: str | None) -> str:
    return "".join(read_lines(path, encoding))


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """With None it is UTF-8, and the user has no option to say otherwise."""
    require_size(path)
    try:
        with path.open(encoding=encoding or "utf-8") as file:
            for line in chain([file.readline().removeprefix("\ufeff")], file):
                if "\0" in line:
                    advice = "pass --encoding utf-16-le" if encoding else "save it as UTF-8"
                    raise BadInput(f"it holds NUL bytes. If it is UTF-16, {advice}")
                yield line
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


def require_size(path: Path) -> None:
    with trying_to("read", "it"):
        size = path.stat().st_size
    if size > MAX_BYTES:
        raise BadInput(f"a file of rows may hold {MAX_BYTES:,} bytes at most. Split it")


def shown_name(name: object) -> str:
    """A file's name need not be UTF-8, and a page or a record must be."""
    return str(name).encode(errors="surrogateescape").decode(errors="replace")
