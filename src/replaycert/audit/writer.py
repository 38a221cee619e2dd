"""Signed writes to a store. Threads that wait for it share one transaction, and so one sync."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

from replaycert.audit.batch import Batch
from replaycert.audit.checkpoint import Checkpoint, Signer
from replaycert.audit.merkle import check_consistency, prove_consistency
from replaycert.audit.store import Store
from replaycert.errors import EvidenceError, RolledBack


@dataclass
class _Waiting:
    work: Callable[[], None]
    is_waiting: bool = True


class Writer:
    def __init__(self, store: Store, signer: Signer) -> None:
        self.store = store
        self._signer = signer
        self._opened = lru_cache(maxsize=2)(signer.verifier.open)
        self._seen = self._checkpoint()
        """The latest that this process knows to have been signed."""
        self._queue: deque[_Waiting] = deque()
        self._turn = threading.Lock()

    def write(self, work: Callable[[], None]) -> None:
        """Do `work` in a transaction, and return once what it appended is durable.

        It may be called on another thread, and called again if the work of another has failed.
        """
        own = _Waiting(work)
        try:
            self._queue.append(own)
            with self._turn:
                if own.is_waiting:
                    self._lead(own)
        finally:
            own.is_waiting = False

    def append(self, batch: Batch) -> None:
        """Within a transaction."""
        if batch.entries:
            self.store.append(self._signer, batch.entries, batch.blobs)

    def try_writing(self, grows: bool) -> None:
        """Raise what a write would now, and change nothing."""
        with self.store.trial_write(grows):
            self._seen = self._extension_of_seen()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self.store.transaction():
            self._seen = self._extension_of_seen()
            yield
            signed = self._checkpoint()
        self._seen = max(self._seen, signed, key=lambda checkpoint: checkpoint.size)

    def _checkpoint(self) -> Checkpoint:
        return self._opened(self.store.checkpoint())

    def _extension_of_seen(self) -> Checkpoint:
        """The store's checkpoint. A log that was put back could spend a certificate twice."""
        old, new = self._seen, self._checkpoint()
        try:
            if old.size and new != old:
                sizes = old.size, new.size
                proof = prove_consistency(self.store.node, *sizes) if old.size < new.size else []
                check_consistency(*sizes, proof, old.root, new.root)
        except EvidenceError as error:
            raise RolledBack(
                f"the store in {self.store.folder} no longer holds the {old.size:,} entries that "
                "were signed in it. Nothing more is written until the longer log is put back"
            ) from error
        return new

    def _lead(self, own: _Waiting) -> None:
        """If the shared write fails, each thread tries alone, and so meets only its own error."""
        queued = [self._queue.popleft() for _ in range(len(self._queue))]
        others = [each for each in queued if each.is_waiting and each is not own]
        try:
            self._write_all([own, *others])
        except Exception:
            if not others:
                raise
            self._write_all([own])

    def _write_all(self, group: Sequence[_Waiting]) -> None:
        with self.transaction():
            for each in group:
                each.work()
        for each in group:
            each.is_waiting = False
