"""The ledger: the one writer of runs. It derives every verdict, and all text, that it signs."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from blake3 import blake3

from replaycert.audit.batch import Batch
from replaycert.audit.checkpoint import Signer
from replaycert.audit.commit import FinalReplay, derive_commit
from replaycert.audit.key_file import KEY_FILE, make_key, read_key
from replaycert.audit.open_run import OpenRun, interrupt
from replaycert.audit.owners import Owner
from replaycert.audit.path_lock import require_platform
from replaycert.audit.period import now
from replaycert.audit.private_file import private_folder
from replaycert.audit.proofs import prove_run
from replaycert.audit.start import check_start
from replaycert.audit.store import DATABASE, Store
from replaycert.audit.stored_run import StoredRun, require_not_erased
from replaycert.audit.writer import LogWriter
from replaycert.certs.entries import (
    Attempt,
    CommitAttempt,
    Release,
    RunEntry,
    Start,
    TokenTerms,
    Verdict,
)
from replaycert.certs.events import Trial
from replaycert.certs.statement import Released, stated_digest
from replaycert.certs.terms import Subject, Terms
from replaycert.errors import BadInput, EvidenceError, StoreError
from replaycert.wire.codec import LATEST


class Ledger:
    def __init__(
        self,
        folder: Path,
        key_file: Path | None = None,
        state: Path | None = None,
        *,
        is_restoring: bool = False,
    ) -> None:
        require_platform()
        self.is_closed = False
        is_new = not (folder / DATABASE).exists()
        try:
            private_folder(folder)
            self.store = Store(folder, may_create=True)
            self._create_if_new(key_file or folder / KEY_FILE)
            self._writer = LogWriter(self.store, key_file, state)
            self._writer.guard.require_no_loss()
            if not is_restoring:
                self._writer.guard.require_no_erasure_due()
            self.erasures = self._writer.guard.erasures
            self._owner = Owner(folder)
        except (OSError, StoreError) as error:
            if isinstance(error, StoreError) and not is_new:
                raise
            raise BadInput(f"cannot keep a store in {folder}: {error}") from error
        self.recover()

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            try:
                if self._owner.name in self.store.index.open_runs().values():
                    self._close_runs(lambda owner: owner == self._owner.name)
                self._owner.forget(self._owner.name)
            finally:
                self._owner.leave()
                self.store.close()

    @contextmanager
    def writing(self) -> Iterator[Batch]:
        """Fill a batch with a study's entries. It is signed and durable when the block ends."""
        with self._writing() as batch:
            yield batch
            if any(isinstance(entry, RunEntry) for entry in batch.entries):
                raise EvidenceError("order", "only the ledger makes the entries of a run")

    def start(
        self,
        terms: Terms,
        subject: Subject,
        attempt: Attempt | None = None,
        run_id: str | None = None,
        token: TokenTerms | None = None,
    ) -> OpenRun:
        if terms.version != LATEST:
            raise EvidenceError("binding", f"only format version {LATEST} is written")
        check_start(terms, subject)
        start = Start(
            run_id=run_id or secrets.token_hex(16),
            step=0,
            time=now(),
            terms=terms,
            attempt=attempt,
            token=token,
        )
        batch = Batch()
        batch.keep("subject", subject.blob)
        batch.entries.append(start)

        def begin() -> None:
            self.store.index.set_owner(start.id, self._owner.name)
            self._writer.append(batch)

        self._writer.write(begin)
        return OpenRun(self._writer, start, subject, partial(self._commit, start.id))

    def commit(self, run_id: str, final: FinalReplay | None) -> None:
        """Log the one attempt to commit a certified run, unless another has been logged first.

        Only this and a segment release text. With no final replay, it can only close a run whose
        stored evidence is damaged.
        """
        self._writer.write(lambda: self._commit(run_id, final))

    def signed_run(self, run_id: str) -> StoredRun:
        """A run, refused if its entries were edited by someone without the key."""
        require_not_erased(self.store, run_id)
        note, proofs = prove_run(self.store, run_id)
        proved = proofs.checked(self._signer.verifier.open(note))
        run = StoredRun.read([data for _, data in proved], self.store.blobs)
        if [(each.id, each.step) for each in run.entries] != [
            (run_id, n) for n in range(len(run.entries))
        ]:
            raise EvidenceError("index", f"the store misfiles the run {run_id}; run `verify`")
        return run

    def derive(self, data: bytes) -> bytes:
        """32 bytes that stand for `data` in this log, which only the key's holder can compute."""
        return blake3(data, key=self._writer.key.deriving).digest()

    def recover(self) -> None:
        """Close as `interrupted` every open run whose process has ended."""
        if set(self.store.index.open_runs().values()) - {self._owner.name}:
            self._close_runs(lambda owner: not self._owner.sees_alive(owner))

    def try_writing(self, grows: bool) -> None:
        """Raise what a write would now, and change nothing."""
        self._writer.try_writing(grows)

    @contextmanager
    def _writing(self) -> Iterator[Batch]:
        """Fill a batch under the write lock, and sign whatever it then holds."""
        with self._writer.transaction():
            batch = Batch()
            yield batch
            self._writer.append(batch)

    def _commit(self, run_id: str, final: FinalReplay | None) -> None:
        run = self.signed_run(run_id)
        if run.verdict is None or run.verdict.status != "certified":
            return
        run.require_newest_format()
        self._require_no_hidden_entry(run_id)
        release: Release | None = None
        statement: bytes | None = None
        trials: list[Trial] = []
        try:
            certified, subject = run.certified(), run.subject
        except EvidenceError as damage:
            verdict = Verdict("failed_closed", damage.check, run.verdict.tier)
        else:
            if final is None:
                raise EvidenceError("final_replay", "a commit needs a final replay, and has none")
            verdict, release = derive_commit(certified, subject, final)
            trials = [final.trial]
            with suppress(EvidenceError):  # damage to a segment's release leaves it no receipt
                segments = "" if release else run.partial_text or ""
                released = Released.at_commit(verdict, segments, release, certified.reply)
                statement = stated_digest(run.terms, subject, released)
        batch = Batch()
        entry = CommitAttempt(
            run_id=run.id,
            step=len(run.entries),
            time=now(),
            trajectory=batch.keep_trajectory(trials),
            verdict=verdict,
            release=batch.keep_release(release) if release else None,
            statement=statement,
        )
        batch.entries.append(entry)
        self._writer.append(batch)

    def _close_runs(self, has_ended: Callable[[str], bool]) -> None:
        """`has_ended` is asked of each owner."""
        with self._writer.transaction():
            listed = self.store.index.open_runs()
            ended = set(filter(has_ended, set(listed.values())))
            for run_id in (run_id for run_id, owner in listed.items() if owner in ended):
                if self.store.is_open(run_id):
                    run = StoredRun.of(self.store, run_id)
                    self._require_no_hidden_entry(run_id)
                    interrupt(self._writer, run)
                else:  # the entries say so, and they are what is signed
                    self.store.index.set_owner(run_id, None)
        for owner in ended:
            self._owner.forget(owner)

    def _require_no_hidden_entry(self, run_id: str) -> None:
        last = max(position for position, _ in self.store.entries_of(run_id))
        self.store.require_last_of_its_run(last, run_id, self._signer.verifier)

    @property
    def _signer(self) -> Signer:
        return self._writer.key.signer

    def _create_if_new(self, key_file: Path) -> None:
        if self.store.is_new:
            with self.store.transaction():
                if self.store.is_new:
                    self._create(key_file)

    def _create(self, key_file: Path) -> None:
        # Two logs under one key need two origins, or each would look like a rewrite of the other.
        suffix = f"/{secrets.token_hex(8)}" if key_file.exists() else ""
        if not suffix:
            make_key(key_file)
        signer = read_key(key_file).signer
        self.store.create(signer, signer.verifier.name + suffix)
