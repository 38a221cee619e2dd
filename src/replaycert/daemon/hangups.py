"""SIGHUP, which asks for a reload. One that comes before the daemon listens is kept for it."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Self


class SighupListener:
    """Enter it on the main thread."""

    def __init__(self) -> None:
        self._received = SimpleQueue[bool]()  # a signal handler may put into this kind

    def __enter__(self) -> Self:
        self._earlier = signal.signal(signal.SIGHUP, lambda *_: self._received.put(True))
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGHUP, self._earlier)

    @contextmanager
    def answered_by(self, reload: Callable[[], None]) -> Iterator[None]:
        """One at a time, on a thread that no request waits on."""

        def answer() -> None:
            while self._received.get():
                reload()

        thread = threading.Thread(target=answer, name="reload")
        thread.start()
        try:
            yield
        finally:
            self._received.put(False)
            thread.join()
