"""Whether a store still extends all that was signed in its log. If not, nothing more is signed."""

import shlex
from contextlib import AbstractContextManager
from functools import lru_cache
from pathlib import Path

from replaycert.audit.checkpoint import Checkpoint, Verifier
from replaycert.audit.erasure_list import ErasureList
from replaycert.audit.high_water import HighWater, Mark
from replaycert.audit.key_file import KEY_FILE
from replaycert.audit.merkle import check_consistency, prove_consistency
from replaycert.audit.proofs import prove_run
from replaycert.audit.store import Store
from replaycert.certs.entries import Restore, read_entry
from replaycert.errors import EvidenceError, RolledBack


class ForkGuard:
    """It knows what this process has seen signed, and what the high-water mark says."""

    def __init__(
        self, store: Store, key: Verifier, key_file: Path, state: Path | None = None
    ) -> None:
        self._store, self._key_file = store, key_file
        self.first_key = key.open(store.checkpoint()).first_key(key)
        self._opened = lru_cache(maxsize=4)(self.first_key.open)
        self._seen = self.present()
        self._high_water = HighWater(self.checkpoint().origin, store.folder, state)
        self.erasures = ErasureList(self._high_water)

    @property
    def has_mark(self) -> bool:
        return self._mark() is not None

    def checkpoint(self) -> Checkpoint:
        return self._opened(self._store.checkpoint())

    def locked(self) -> AbstractContextManager[None]:
        """Enter it under the store's write lock, and leave it after the commit and `record`."""
        return self._high_water.locked()

    def lost(self) -> Mark | None:
        """The mark, if the store does not extend it and nobody has accepted that."""
        mark = self._mark()  # read first, since the store is never behind it
        if mark is None or self._extends(mark) or self._is_accepted(mark):
            return None
        return mark

    def checkpoint_of(self, mark: Mark) -> Checkpoint:
        return self._opened(mark.note)

    def require_no_loss(self) -> None:
        """A log that was put back could spend a certificate twice."""
        if lost := self.lost():
            raise self._refusal(lost)

    def require_no_erasure_due(self) -> None:
        if self.erasures.is_due:
            raise RolledBack(
                f"the store in {self._store.folder} was restored from an older copy, and holds "
                f"runs that had been erased. Erase them again with `{self._command_to_accept()}`"
            )

    def check(self) -> None:
        """Before a write, while it is `locked`."""
        if self._extends(self._seen):
            self.require_no_loss()
            self._seen = self.present()
            return
        if self._is_accepted(self._seen):  # but this process may have open runs that the log lost
            raise RolledBack(
                f"the store in {self._store.folder} was restored from an older copy while this "
                "process had it open. Start it again"
            )
        lost = self.lost()
        if lost is None:  # the mark went back too, and a restart must not forget
            self._high_water.write(self._seen)
        raise self._refusal(lost or self._seen)

    def record(self, mark: Mark) -> None:
        """Once it is durable."""
        self._seen = mark
        self._high_water.write(mark)

    def present(self) -> Mark:
        """The store as it now stands."""
        latest = self._latest_restore()
        return Mark(self._store.checkpoint(), latest.time if latest else 0)

    def _mark(self) -> Mark | None:
        mark = self._high_water.read()
        try:
            if mark:
                self._opened(mark.note)
        except EvidenceError as error:  # as after a power cut, which must not lock an honest store
            self._high_water.warn(f"it is damaged: {error.detail}")
            return None
        return mark

    def _extends(self, mark: Mark) -> bool:
        old, new = self._opened(mark.note), self.checkpoint()
        if old.origin != new.origin or old.handovers != new.handovers[: len(old.handovers)]:
            return False
        try:
            if old.size and new != old:
                sizes = old.size, new.size
                proof = prove_consistency(self._store.node, *sizes) if old.size < new.size else []
                check_consistency(*sizes, proof, old.root, new.root)
        except EvidenceError:
            return False
        return True

    def _is_accepted(self, mark: Mark) -> bool:
        """By a restore that came after the mark. Another user may have logged it."""
        latest = self._latest_restore()
        if latest is None or latest.time <= mark.restored_at:
            return False
        note, proofs = prove_run(self._store, Restore.kind(), first=latest.step)
        is_signed = latest in [read_entry(data) for _, data in proofs.checked(self._opened(note))]
        return is_signed and latest.lost_size >= self._opened(mark.note).size

    def _latest_restore(self) -> Restore | None:
        stored = self._store.entries_of(Restore.kind())
        latest = read_entry(stored[-1][1]) if stored else None
        return latest if isinstance(latest, Restore) else None

    def _command_to_accept(self) -> str:
        folder = self._store.folder.absolute()
        command = ["replaycert", "log", "accept-restore", "--store", str(folder)]
        command += ["--state", str(self._high_water.path.parent)]
        if self._key_file.absolute() != folder / KEY_FILE:
            command += ["--key-file", str(self._key_file.absolute())]
        return shlex.join(command)

    def _refusal(self, lost: Mark) -> RolledBack:
        return RolledBack(
            f"the store in {self._store.folder} no longer holds the "
            f"{self._opened(lost.note).size:,} entries that were signed in its log: it is an older "
            "copy, or another copy has been written to. To sign it would fork the log. Put the "
            "newer log back, or accept the loss, which is logged, with "
            f"`{self._command_to_accept()}`"
        )
