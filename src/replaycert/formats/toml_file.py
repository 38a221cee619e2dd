"""Settings files: versioned TOML."""

import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from replaycert.errors import BadInput

MAX_BYTES = 65_536
VERSION = 1


@contextmanager
def settings_of(path: Path, kind: str, most_bytes: int = MAX_BYTES) -> Iterator[dict[str, Any]]:
    """The file's table. An error in reading it, or in the block that uses it, names the file."""
    try:
        if path.stat().st_size > most_bytes:
            raise BadInput(f"a {kind} file may hold {most_bytes:,} bytes at most")
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        version = settings.pop("version", VERSION)
        if version != VERSION:
            raise BadInput(f"this release reads {kind} files of version {VERSION}, not {version!r}")
        yield settings
    except UnicodeDecodeError as error:
        raise BadInput(f"{path}: TOML must be saved as UTF-8") from error
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path}: {error}") from error
