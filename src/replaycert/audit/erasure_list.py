"""The ids of a log's erased runs, kept beside its high-water mark, where no restore reaches."""

import os
from collections.abc import Sequence
from pathlib import Path

from replaycert.audit.high_water import HighWater
from replaycert.errors import StoreError


class ErasureList:
    def __init__(self, high_water: HighWater) -> None:
        self._warn = high_water.warn
        self._ids = high_water.path.with_suffix(".erased")
        self._due = high_water.path.with_suffix(".restoring")

    def add(self, ids: Sequence[str]) -> None:
        """Once they are erased. A line break comes first, so a torn write spoils no later one."""
        try:
            _append(self._ids, "".join(f"\n{each}" for each in ids).encode())
        except OSError as error:  # the text is gone by now, and the caller must hear so
            self._warn(str(error))

    def read(self) -> set[str]:
        try:
            return set(self._ids.read_text("ascii", errors="replace").split())
        except FileNotFoundError:
            return set()
        except OSError as error:
            raise StoreError(f"cannot read {self._ids}: {error.strerror}") from error

    @property
    def is_due(self) -> bool:
        """Whether a restore brought runs back that are not all erased again."""
        return os.access(self._due, os.F_OK)

    def set_due(self, is_due: bool) -> None:
        try:
            if is_due:
                _append(self._due, b"")
            else:
                self._due.unlink(missing_ok=True)
        except OSError as error:
            raise StoreError(f"cannot write {self._due}: {error.strerror}") from error


def _append(path: Path, data: bytes) -> None:
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
    with os.fdopen(os.open(path, flags, 0o600), "ab") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
