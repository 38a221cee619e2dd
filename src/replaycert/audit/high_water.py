"""The newest checkpoint signed in a log, kept where a restore of its store does not reach.

It is written after the store's own commit, so a crash can leave it behind the log but never ahead.
That is also why it needs no sync. It is filed by origin, so it follows a store that is moved.
"""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from replaycert.audit.checkpoint import MAX_NOTE_BYTES
from replaycert.audit.private_file import private_folder
from replaycert.errors import BadInput

FALLBACK = ".replaycert-state"
_HEADER = re.compile(rb"(\d{1,18}) (\d{1,7})\n")


class Mark(NamedTuple):
    note: bytes
    restored_at: int
    """The time of the latest restore that the log then held, or 0."""


class HighWater:
    def __init__(self, origin: str, store: Path, folder: Path | None = None) -> None:
        name = f"{sha256(origin.encode()).hexdigest()[:32]}.checkpoint"
        self._has_warned = False
        named = folder or os.environ.get("REPLAYCERT_STATE")
        if named:
            self.path = Path(named).expanduser().absolute() / name
            try:
                os.close(_open(self.path))
            except OSError as error:
                raise BadInput(
                    f"cannot keep the log's newest checkpoint in {named}: {error.strerror}. "
                    "Name another folder with REPLAYCERT_STATE"
                ) from error
            return
        store = store.resolve()
        folders = [*_own_folder(), store.parent / FALLBACK, store / FALLBACK]
        self.path = _first_usable([each / name for each in folders])
        if self.path.is_relative_to(store):
            self.warn("no folder outside the store can be written. Set REPLAYCERT_STATE")

    def read(self) -> Mark | None:
        try:
            with self.path.open("rb") as file:
                header = _HEADER.fullmatch(file.readline(32))
                if header:
                    return Mark(file.read(min(int(header[2]), MAX_NOTE_BYTES)), int(header[1]))
        except OSError as error:
            self.warn(str(error))
        return None

    def write(self, mark: Mark) -> None:
        """In place, with its length first, so that one system call replaces it."""
        try:
            descriptor = _open(self.path)
            try:
                os.pwrite(
                    descriptor, b"%d %d\n%b" % (mark.restored_at, len(mark.note), mark.note), 0
                )
            finally:
                os.close(descriptor)
        except OSError as error:  # the entries are durable by now, and their caller must hear so
            self.warn(str(error))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Two copies of one store have two write locks, and only this in common."""
        import fcntl

        with ExitStack() as undo:
            try:
                descriptor = _open(self.path)
                undo.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                undo.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a child may share it
            except OSError as error:
                self.warn(str(error))
            yield

    def warn(self, why: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            event = {"event": "restore_may_go_unseen", "level": "warning", "why": why}
            logging.getLogger("replaycert").warning(json.dumps(event | {"file": str(self.path)}))


def _own_folder() -> list[Path]:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111 (`Path` raises for a user with no home)
    return [Path(state, "replaycert")] if Path(state).is_absolute() else []


def _first_usable(paths: list[Path]) -> Path:
    """One that exists comes first, so that a home that turns writable loses nothing."""
    for path in [each for each in paths if os.access(each, os.F_OK)] + paths:
        with suppress(OSError):
            os.close(_open(path))
            return path
    return paths[-1]


def _open(path: Path) -> int:
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
    try:
        return os.open(path, flags, 0o600)
    except FileNotFoundError:
        private_folder(path.parent)
        return os.open(path, flags, 0o600)
