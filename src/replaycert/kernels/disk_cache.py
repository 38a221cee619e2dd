"""What is slow to make and the same each time, kept on disk: compiled kernels, traced programs.

A file is named for its kind (`kernels`, `ptx`, `program`, `weights` or `sizes`) and for a digest of
all that went into it, so none is ever stale.
"""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from blake3 import blake3

DIGEST_BYTES = 32
MOST_BYTES = 2**28


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "replaycert")  # noqa: PTH111 (`Path` raises for a user with no home)


@cache
def sources_in(package: Path) -> str:
    """A digest of the code that makes something, for its key."""
    contents = blake3()
    for source in sorted(package.rglob("*.py")):
        contents.update(source.read_bytes())
    return contents.hexdigest()


def made(kind: str, key: object, make: Callable[[], bytes]) -> bytes:
    data = read(kind, key)
    if data is None:
        write(kind, key, data := make())
    return data


def read(kind: str, key: object) -> bytes | None:
    """None unless the file is whole, and only this user or root could have written it."""
    try:
        with _path(kind, key).open("rb") as file:
            status, kept = os.fstat(file.fileno()), file.read()
    except OSError:
        return None
    if status.st_uid not in (0, os.getuid()) or status.st_mode & 0o022:
        return None
    with suppress(OSError):
        os.utime(_path(kind, key))  # so that it is the last to be pruned
    digest, data = kept[:DIGEST_BYTES], kept[DIGEST_BYTES:]
    return data if blake3(data).digest() == digest else None


def write(kind: str, key: object, data: bytes) -> None:
    """If it cannot be kept, it is made again at each start."""
    path = _path(kind, key)
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.touch(mode=0o600)
            draft.write_bytes(blake3(data).digest() + data)
            draft.replace(path)
        _prune()


def _prune() -> None:
    """Each checkpoint and each release adds files, so those unused for longest give way."""
    files = {path: path.stat() for path in folder().glob("*-" + "[0-9a-f]" * 32)}
    total = 0
    for path in sorted(files, key=lambda each: -files[each].st_mtime):
        total += files[path].st_size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)


def _path(kind: str, key: object) -> Path:
    return folder() / f"{kind}-{blake3(repr(key).encode()).hexdigest()[:32]}"
