"""A lock on a file or folder that is there for its own sake, and so is not tidied away."""

import os
import sys
from contextlib import ExitStack, closing
from pathlib import Path

from replaycert.errors import BadInput


def require_platform() -> None:
    if sys.platform == "win32":
        raise BadInput("a store cannot be written on Windows. Use WSL, with the store inside it")


class PathLock:
    """The system drops it when the process ends, however it ends."""

    def __init__(self, path: Path, access: int = os.O_RDONLY) -> None:
        self._descriptor = os.open(path, access)

    @classmethod
    def awaited(cls, path: Path) -> "PathLock":
        """Held alone, on a file that each holder may replace by a rename."""
        import fcntl

        while True:
            with ExitStack() as undo:
                lock = undo.enter_context(closing(cls(path, os.O_RDWR)))  # as NFS needs
                fcntl.flock(lock._descriptor, fcntl.LOCK_EX)
                if os.path.samestat(os.fstat(lock._descriptor), path.stat()):
                    undo.pop_all()
                    return lock

    def share(self) -> None:
        import fcntl  # Windows lacks it, and only reads stores

        fcntl.flock(self._descriptor, fcntl.LOCK_SH)

    def take(self) -> bool:
        """Whether nobody else holds it. If somebody does, this may have lost its own share."""
        import fcntl

        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # as on NFS, where it would need the path open for writing
            return True
        return True

    def close(self) -> None:
        os.close(self._descriptor)
