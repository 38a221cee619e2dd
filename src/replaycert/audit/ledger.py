"""The ledger: the one writer of runs. It derives every verdict, and all text, that it signs."""

import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from blake3 import blake3
from msgspec.structs import asdict

from replaycert.audit.batch import Batch
from replaycert.audit.checkpoint import Checkpoint, Signer
from replaycert.audit.commit import FinalReplay, derive_commit
from replaycert.audit.key_file import load_signer, make_signer
from replaycert.audit.merkle import check_consistency, prove_consistency
from replaycert.audit.owners import Owner
from replaycert.audit.path_lock import require_platform
from replaycert.audit.private_file import private_folder
from replaycert.audit.proofs import prove_run
from replaycert.audit.run_audit import RunAudit
from replaycert.audit.start import check_start
from replaycert.audit.store import DATABASE, Store
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.entries import (
    INTERRUPTED,
    Attempt,
    Commit,
    Decision,
    Progress,
    Release,
    RunEntry,
    Segment,
    Start,
    Verdict,
)
from replaycert.certs.events import Logged, Trial
from replaycert.certs.terms import Subject, Terms
from replaycert.errors import BadInput, EvidenceError, RolledBack, StoreError
from replaycert.wire.codec import LATEST

KEY_FILE = "signing.key"
EVENTS_PER_ENTRY = 1000


class Ledger:
    def __init__(self, folder: Path, key_file: Path | None = None) -> None:
        require_platform()
        self.is_closed = False
        self._waiting: deque[Batch] = deque()
        self._turn = threading.Lock()
        is_new = not (folder / DATABASE).exists()
        try:
            private_folder(folder)
            self.store = Store(folder, may_create=True)
            self._signer = self._unlock(key_file or folder / KEY_FILE)
            self._opened = lru_cache(maxsize=2)(self._signer.verifier.open)
            self._seen = self._checkpoint()
            """The latest that this process knows to have been signed."""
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
                if self._owner.name in self.store.open_runs().values():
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
    ) -> "OpenRun":
        if terms.version != LATEST:
            raise EvidenceError("binding", f"only format version {LATEST} is written")
        check_start(terms, subject)
        start = Start(
            run_id=run_id or secrets.token_hex(16),
            step=0,
            time=now(),
            terms=terms,
            attempt=attempt,
        )
        with self._writing() as batch:
            batch.keep("subject", subject.blob)
            batch.entries.append(start)
            self.store.set_owner(start.id, self._owner.name)
        return OpenRun(self, start, subject)

    def commit(self, run_id: str, final: FinalReplay | None) -> None:
        """Log the one attempt to commit a certified run, unless another has been logged first.

        Only this and a segment release text. With no final replay, it can only close a run whose
        stored evidence is damaged.
        """
        with self._transaction():
            self._commit(run_id, final)

    def signed_run(self, run_id: str) -> StoredRun:
        """A run, refused if its entries were edited by someone without the key."""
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
        secret = blake3(self._signer.secret().encode(), derive_key_context="replaycert v1 derived")
        return blake3(data, key=secret.digest()).digest()

    def recover(self) -> None:
        """Close as `interrupted` every open run whose process has ended."""
        if set(self.store.open_runs().values()) - {self._owner.name}:
            self._close_runs(lambda owner: not self._owner.sees_alive(owner))

    def try_writing(self, grows: bool) -> None:
        """Raise what a write would now, and change nothing."""
        with self.store.trial_write(grows):
            self._seen = self._extension_of_seen()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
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

    @contextmanager
    def _writing(self) -> Iterator[Batch]:
        """Fill a batch under the write lock, and sign whatever it then holds."""
        with self._transaction():
            batch = Batch()
            yield batch
            self._append(batch)

    def _write_with_others(self, batch: Batch) -> None:
        """Threads that wait for the store share one durable write. If it fails, each tries alone."""
        self._waiting.append(batch)
        with self._turn:
            if not batch.is_written:
                others = [self._waiting.popleft() for _ in range(len(self._waiting))]
                others = [each for each in others if each is not batch]
                try:
                    self._write([batch, *others])
                except Exception:
                    if not others:
                        raise
                    self._write([batch])

    def _write(self, batches: Sequence[Batch]) -> None:
        with self._writing() as shared:
            for each in batches:
                shared.entries += each.entries
                shared.blobs |= each.blobs
        for each in batches:
            each.is_written = True

    def _commit(self, run_id: str, final: FinalReplay | None) -> None:
        run = self.signed_run(run_id)
        if run.verdict is None or run.verdict.status != "certified":
            return
        run.require_newest_format()
        self._require_no_hidden_entry(run_id)
        release: Release | None = None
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
        batch = Batch()
        entry = Commit(
            run_id=run.id,
            step=len(run.entries),
            time=now(),
            trajectory=batch.keep_trajectory(trials),
            verdict=verdict,
            release=batch.keep_release(release) if release else None,
        )
        batch.entries.append(entry)
        self._append(batch)

    def _decide(self, decision: Decision, batch: Batch) -> None:
        batch.entries.append(decision)
        self._append(batch)
        self.store.set_owner(decision.id, None)

    def _interrupt(self, run_id: str, step: int) -> None:
        """This also closes a run that an earlier release left open."""
        decision = Decision(
            run_id=run_id, step=step, time=now(), trajectory=None, verdict=INTERRUPTED
        )
        self._decide(decision, Batch())

    def _append(self, batch: Batch) -> None:
        if batch.entries:
            self.store.append(self._signer, batch.entries, batch.blobs)

    def _close_runs(self, has_ended: Callable[[str], bool]) -> None:
        """`has_ended` is asked of each owner."""
        with self._transaction():
            listed = self.store.open_runs()
            ended = set(filter(has_ended, set(listed.values())))
            for run_id in (run_id for run_id, owner in listed.items() if owner in ended):
                if self.store.is_open(run_id):
                    run = StoredRun.of(self.store, run_id)
                    self._require_no_hidden_entry(run_id)
                    self._interrupt(run.id, len(run.entries))
                else:  # the entries say so, and they are what is signed
                    self.store.set_owner(run_id, None)
        for owner in ended:
            self._owner.forget(owner)

    def _require_no_hidden_entry(self, run_id: str) -> None:
        last = max(position for position, _ in self.store.entries_of(run_id))
        self.store.require_last_of_its_run(last, run_id, self._signer.verifier)

    def _unlock(self, key_file: Path) -> Signer:
        if self.store.is_new:
            with self.store.transaction():
                if self.store.is_new:
                    self._create(key_file)
        if not key_file.exists():
            raise BadInput(f"the store's signing key is not at {key_file}. Name it with --key-file")
        signer = load_signer(key_file)
        if str(signer.verifier) != str(self.store.verifier()):
            raise BadInput(f"{key_file} is not the key that signs the store in {self.store.folder}")
        return signer

    def _create(self, key_file: Path) -> None:
        # Two logs under one key need two origins, or each would look like a rewrite of the other.
        suffix = f"/{secrets.token_hex(8)}" if key_file.exists() else ""
        if not suffix:
            make_signer(key_file)
        signer = load_signer(key_file)
        self.store.create(signer, signer.verifier.name + suffix)


class OpenRun:
    """A run between its start and its decision."""

    def __init__(self, ledger: Ledger, start: Start, subject: Subject) -> None:
        self._subject = subject
        self.id = start.run_id
        self._ledger = ledger
        self._start = start
        self._events: list[Logged] = []
        # Where each step's stretch of events begins. Only the store knows which step is next,
        # because an interrupt can arrive between a write and any note of it.
        self._first_event = {1: 0}
        self._audit, self._audited = RunAudit(start.terms, start.terms.binding, subject), 0
        self._released = {1: 0}
        """How much of the reply's text had been released before each step."""

    def record(self, events: Sequence[Logged]) -> None:
        """Keep events for the next entry."""
        self._events += events

    def save_progress(self) -> None:
        """For a run that goes on: make a segment, a miss or a long stretch durable now."""
        unwritten = self._events[self._first_event[max(self._first_event)] :]
        if len(unwritten) < EVENTS_PER_ENTRY and not any(each.action for each in unwritten):
            return
        audit, batch = self._audit_so_far(), Batch()
        if audit.verdict is not None:
            return  # the decision will hold them
        step, unwritten = self._next_step()
        entry = Progress(
            run_id=self.id,
            step=step,
            time=now(),
            trajectory=batch.keep_trajectory([logged.event for logged in unwritten]),
            trials=batch.keep_trials(unwritten, self._start.terms, self._subject),
        )
        self._released[step + 1] = len(audit.text_so_far)
        if text := audit.text_so_far[self._released[step] :]:
            release = batch.keep_release(Release(self._subject.salt, text, "", ()))
            entry = Segment(**asdict(entry), release=release)
        batch.entries.append(entry)
        self._ledger._write_with_others(batch)

    def decide(self, reason: str) -> None:
        """Audit what was recorded and log its verdict. `reason` counts only if that gives none."""
        with self._ledger._transaction():
            self._decide(reason)

    def decide_and_commit(self, reason: str, final: FinalReplay | None) -> None:
        """Both in one transaction, so that a certified run is never left without its commit."""
        with self._ledger._transaction():
            self._decide(reason)
            self._ledger._commit(self.id, final)

    def interrupt(self) -> None:
        """Close the run as a crash would have left it, unless it has been decided."""
        with self._ledger._transaction():
            if self._is_open():
                step, _ = self._next_step()
                self._ledger._interrupt(self.id, step)

    def _decide(self, reason: str) -> None:
        if not self._is_open():
            return
        audit = self._audit_so_far()
        step, unwritten = self._next_step()
        batch = Batch()
        decision = Decision(
            run_id=self.id,
            step=step,
            time=now(),
            trajectory=batch.keep_trajectory([logged.event for logged in unwritten]),
            verdict=audit.conclude(reason),
            trials=batch.keep_trials(unwritten, self._start.terms, self._subject),
        )
        self._ledger._decide(decision, batch)

    def _audit_so_far(self) -> RunAudit:
        for logged in self._events[self._audited :]:
            _require_whole(logged)
            self._audit.see(logged.event, logged.action, logged.reply)
            self._audited += 1
        return self._audit

    def _is_open(self) -> bool:
        return self._ledger.store.is_open(self.id)

    def _next_step(self) -> tuple[int, list[Logged]]:
        step = self._ledger.store.steps(self.id)
        self._first_event[step + 1] = len(self._events)
        return step, self._events[self._first_event[step] :]


def _require_whole(logged: Logged) -> None:
    """Only a reader of a redacted export may audit a trial without all that it names."""
    trial = logged.event
    if not isinstance(trial, Trial):
        return
    miss = logged.miss.digest if logged.miss else None
    if miss != trial.miss or (trial.reply and not (logged.action and logged.reply)):
        raise EvidenceError("blob", "a trial came without the evidence that it names")


def now() -> int:
    return time.time_ns() // 1_000_000
