"""Files and folders that are kept from other users. A file is written whole or not at all."""

import errno
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from replaycert.errors import BadInput

MAX_BYTES = 4096


def private_folder(path: Path) -> None:
    """Make it, unless it exists. A folder that is the user's own keeps its permissions."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)


def write_private(path: Path, data: bytes) -> None:
    """Replace a file. A pipe or a device, such as /dev/stdout, is only written to."""
    if path.exists() and not path.is_file():
        path.write_bytes(data)
        return
    path = path.resolve()  # a link stays a link
    with _drafted(path, data) as draft:
        draft.replace(path)


def create_once(path: Path, text: str) -> None:
    """Write a private file durably, unless it exists. Of two racing processes, the first wins."""
    private_folder(path.parent)
    with _drafted(path, f"{text}\n".encode()) as draft:
        _sync(draft)
        try:
            os.link(draft, path)
        except OSError as error:  # it exists, or this file system has no hard links
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # the other way could leave it empty
                raise
            with suppress(FileExistsError):
                path.touch(mode=0o600, exist_ok=False)
                draft.replace(path)
    _sync(path.parent)


def replace_secret(path: Path, text: str, like: Path | None = None) -> None:
    """Durably. It keeps its owner, so that a service can still read what root has changed.

    A new file takes that of `like`.
    """
    path = path.resolve()
    earlier = (like or path).stat()
    with _drafted(path, f"{text}\n".encode()) as draft:
        os.chown(draft, earlier.st_uid, earlier.st_gid)
        draft.chmod(earlier.st_mode & 0o640)
        move_durably(draft, path)


def move_durably(draft: Path, path: Path) -> None:
    _sync(draft)
    draft.replace(path)
    _sync(path.parent)


@contextmanager
def _drafted(path: Path, data: bytes) -> Iterator[Path]:
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name[:40]}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)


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


def read_secret(path: Path, most: int = MAX_BYTES) -> str:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        if os.fstat(file.fileno()).st_mode & 0o037:  # its group may read, as secrets are mounted
            raise BadInput(
                f"{path} is open to other users, or its group can write to it. "
                f"Run `chmod 600 {path}`, mount it 0400 or 0440, "
                "or keep it on a file system that has permissions"
            )
        return file.read(most).strip()
