"""Work that several runs would repeat: one does it, and the others wait for that one."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from replaycert.engine.scheduler import POLL_SECONDS, SchedulerHandle, Stopped

T = TypeVar("T")

MOST_KEPT = 64


class SingleFlight:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._held: list[Any] = []

    @contextmanager
    def claim(
        self, client: SchedulerHandle, what: T, overlaps: Callable[[T], bool]
    ) -> Iterator[None]:
        """Wait while another run holds a claim that overlaps this one."""
        with self._changed:
            while any(map(overlaps, self._held)):
                if client.is_stopped():
                    raise Stopped
                self._changed.wait(POLL_SECONDS)
            self._held.append(what)
        try:
            yield
        finally:
            with self._changed:
                self._held.remove(what)
                self._changed.notify_all()


class Memo:
    def __init__(self, most_kept: int = MOST_KEPT) -> None:
        self._most_kept = most_kept
        self._claims, self._lock = SingleFlight(), threading.Lock()
        self._kept: OrderedDict[Hashable, Any] = OrderedDict()

    def get(self, client: SchedulerHandle, key: Hashable, compute: Callable[[], T]) -> T:
        with self._claims.claim(client, key, key.__eq__):
            with self._lock:
                kept: T | None = self._kept.pop(key, None)
            found = compute() if kept is None else kept
            with self._lock:
                self._kept[key] = found
                if len(self._kept) > self._most_kept:
                    self._kept.popitem(last=False)
        return found

    def clear(self) -> None:
        with self._lock:
            self._kept.clear()
