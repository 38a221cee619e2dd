"""Signed writes to a store. Threads that wait for it share one transaction, and so one sync."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from replaycert.audit.batch import Batch
from replaycert.audit.checkpoint import MAX_ROTATIONS, Checkpoint, Verifier
from replaycert.audit.fork_guard import ForkGuard
from replaycert.audit.key_file import (
    KEY_FILE,
    SigningKey,
    find_key,
    kept_file,
    settle_key,
    stage_key,
)
from replaycert.audit.path_lock import require_platform
from replaycert.audit.period import now
from replaycert.audit.store import Store
from replaycert.certs.entries import Restore, Rotation
from replaycert.errors import BadInput, KeyRotated, StoreError


@dataclass
class _Waiting:
    work: Callable[[], None]
    is_waiting: bool = True


class LogWriter:
    def __init__(
        self, store: Store, key_file: Path | None = None, state: Path | None = None
    ) -> None:
        require_platform()
        self.store = store
        self.key_file = key_file or store.folder / KEY_FILE
        self.key = self._unlock()
        self.guard = ForkGuard(store, self.key.signer.verifier, self.key_file, state)
        self._is_key_settled = False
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
            self.store.append(self.key.signer, batch.entries, batch.blobs)

    def try_writing(self, grows: bool) -> None:
        """Raise what a write would now, and change nothing."""
        with self.store.trial_write(grows), self.guard.locked():
            self.guard.check()
            self._follow_the_key()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._unchecked_transaction():
            self.guard.check()
            self._follow_the_key()
            yield

    def rotate_key(self) -> Rotation:
        with self.transaction():
            rotation = self._rotate_to(self.key.successor())
        self._finish_rotation()
        return rotation

    def accept_restore(self) -> Restore | None:
        """Log what the store has lost, if anything, so that it can be written again."""
        with self._unchecked_transaction():
            mark = self.guard.lost()
            if mark is None:
                return None
            self._follow_the_key()
            lost, kept = self.guard.checkpoint_of(mark), self.guard.checkpoint()
            restore = Restore(
                step=self.store.steps(Restore.kind()),
                time=max(now(), mark.restored_at + 1),  # whatever the clock has done
                lost_size=lost.size,
                lost_root=lost.root,
            )
            self.store.append(self.key.signer, [restore], {})
            is_retired = str(self.key.signer.verifier) in (each.old for each in lost.handovers)
            if is_retired:
                self._rotate_to(self._unused_key_of(lost, kept) or self.key.successor())
        if is_retired:
            self._finish_rotation()
        return restore

    @contextmanager
    def _unchecked_transaction(self) -> Iterator[None]:
        with ExitStack() as until_recorded:
            with self.store.transaction():
                until_recorded.enter_context(self.guard.locked())
                yield
                signed = self.guard.present()
            self.guard.record(signed)

    def _unlock(self) -> SigningKey:
        if key := find_key(self.key_file, self.store.verifier()):
            return key
        if not self.key_file.exists():
            where = f"the store's signing key is not at {self.key_file}"
            raise BadInput(f"{where}. Name it with --key-file")
        retired = kept_file(self.key_file, self.store.verifier())
        raise BadInput(
            f"{self.key_file} is not the key that signs the store in {self.store.folder}. Name "
            "that with --key-file. If the store is a copy from before a rotation, put the old "
            f"key back as {retired}"
        )

    def _follow_the_key(self) -> None:
        """Another process may have rotated it, and may have died before it moved the new one."""
        current = self.guard.checkpoint().signer(self.guard.first_key)
        if str(current) != str(self.key.signer.verifier):
            self.key, self._is_key_settled = self._rotated_key(current), False
        if not self._is_key_settled:
            self._is_key_settled = True
            with suppress(OSError):  # it is found where it lies
                settle_key(self.key_file, current)

    def _rotated_key(self, current: Verifier) -> SigningKey:
        rotated = f"the log's key was rotated to {current.name}"
        try:
            key = find_key(self.key_file, current)
        except BadInput as error:
            raise KeyRotated(f"{rotated}, but {error}") from error
        if key is None:
            raise KeyRotated(f"{rotated}. Nothing is written until {self.key_file} holds that key")
        return key

    def _rotate_to(self, successor: SigningKey) -> Rotation:
        """Last in a transaction."""
        step = self.store.steps(Rotation.kind())
        if step >= MAX_ROTATIONS:
            raise BadInput(f"a log's key can be rotated {MAX_ROTATIONS:,} times at most")
        old, new = self.key.signer, successor.signer
        rotation = Rotation(step=step, time=now(), old=str(old.verifier), new=str(new.verifier))
        stage_key(self.key_file, successor)
        self.store.append(old, [rotation], {}, successor=new)
        return rotation

    def _finish_rotation(self) -> None:
        try:
            with self.transaction():
                settle_key(self.key_file, self.key.signer.verifier)
        except OSError as error:
            raise StoreError(
                f"the key was rotated, but the new one is not yet moved to {self.key_file}: "
                f"{error.strerror}. Keep the files beside it. The next writer finishes the move"
            ) from error

    def _unused_key_of(self, lost: Checkpoint, kept: Checkpoint) -> SigningKey | None:
        """The lost log's newest key, which auditors may hold, if it has outlived the restore."""
        newest = lost.signer(self.guard.first_key)
        if any(str(newest) in (each.old, each.new) for each in kept.handovers):
            return None
        return find_key(self.key_file, newest)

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
