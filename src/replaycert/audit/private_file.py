"""A small file that is made once, whole or not at all, and kept from other users."""

import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from replaycert.errors import BadInput

MAX_BYTES = 4096


def create_once(path: Path, text: str) -> None:
    """Write a private file durably, unless it exists. Of two racing processes, the first wins."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as scratch:
        draft = Path(scratch, "draft")
        draft.touch(mode=0o600)
        draft.write_text(text + "\n", "utf-8")
        _sync(draft)
        try:
            os.link(draft, path)
        except OSError:  # it exists, or this file system has no hard links
            with suppress(FileExistsError):
                path.touch(mode=0o600, exist_ok=False)
                draft.replace(path)
    _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # where fsync leaves the drive's cache
            import fcntl

            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def read_secret(path: Path) -> str:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        if os.fstat(file.fileno()).st_mode & 0o037:  # its group may read, as secrets are mounted
            raise BadInput(
                f"{path} is open to other users, or its group can write to it. "
                f"Run `chmod 600 {path}`, mount it 0400 or 0440, "
                "or keep it on a file system that has permissions"
            )
        return file.read(MAX_BYTES).strip()
