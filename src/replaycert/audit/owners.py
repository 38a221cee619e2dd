"""Which process an open run belongs to.

An owner holds a lock on a file of its own. The system drops that lock when the process ends,
however it ends, so no clock or process id has to be trusted. Each also shares a lock on the store's
folder, so that one whose file was deleted is taken for alive until no other writer is.
"""

import secrets
from pathlib import Path

from filelock import FileLock, Timeout

from replaycert.audit.path_lock import PathLock


class Owner:
    def __init__(self, store: Path) -> None:
        self.name = secrets.token_hex(16)
        self._folder = store / "owners"
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._lock = self._lock_of(self.name)
        self._lock.acquire()
        self._among_writers = PathLock(store)
        self._among_writers.share()

    def sees_alive(self, name: str) -> bool:
        """Ask it under the store's write lock, so that no two writers ask at once."""
        if name == self.name:
            return True
        lock = self._lock_of(name)
        if not Path(lock.lock_file).exists():
            is_alone = self._among_writers.take()
            self._among_writers.share()
            return not is_alone
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return True
        lock.release()
        return False

    def forget(self, name: str) -> None:
        """Only once its runs are durably closed, or it would be taken for alive."""
        Path(self._lock_of(name).lock_file).unlink(missing_ok=True)

    def leave(self) -> None:
        self._lock.release()
        self._among_writers.close()

    def _lock_of(self, name: str) -> FileLock:
        return FileLock(self._folder / f"{name.encode().hex()[:64]}.lock", thread_local=False)
