"""Which process an open run belongs to.

An owner holds a lock on a file of its own. The system drops that lock when the process ends,
however it ends, so no clock or process id has to be trusted.
"""

import secrets
from pathlib import Path

from filelock import FileLock, Timeout


class Owner:
    def __init__(self, folder: Path) -> None:
        self.name = secrets.token_hex(16)
        self._folder = folder
        folder.mkdir(exist_ok=True)
        self._lock = self._lock_of(self.name)
        self._lock.acquire()

    def sees_alive(self, name: str) -> bool:
        if name == self.name:
            return True
        lock = self._lock_of(name)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return True
        _remove(lock)
        return False

    def leave(self) -> None:
        _remove(self._lock)

    def _lock_of(self, name: str) -> FileLock:
        return FileLock(self._folder / f"{name.encode().hex()[:64]}.lock", thread_local=False)


def _remove(lock: FileLock) -> None:
    Path(lock.lock_file).unlink(missing_ok=True)
    lock.release()
