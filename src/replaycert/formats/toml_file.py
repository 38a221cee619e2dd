"""Settings files: versioned TOML."""

import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from replaycert.errors import BadInput
from replaycert.file_access import read_whole

MAX_BYTES = 65_536
VERSION = 1


@contextmanager
def settings_of(path: Path, kind: str, most_bytes: int = MAX_BYTES) -> Iterator[dict[str, Any]]:
    """The file's table. An error in reading it, or in the block that uses it, names the file."""
    data = read_whole(path, most_bytes, f"a {kind} file")
    try:
        settings = tomllib.loads(data.decode("utf-8-sig"))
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
