"""The ledger: the one writer of runs. It enforces commit-once and closes what a crash left open."""

import secrets
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from blake3 import blake3

from replaycert.audit.checkpoint import Signer
from replaycert.audit.key_file import load_signer, make_signer
from replaycert.audit.owners import Owner
from replaycert.audit.proofs import prove_run
from replaycert.audit.run import Run
from replaycert.audit.run_audit import RunAudit, audit_commit
from replaycert.audit.store import DATABASE, Store
from replaycert.certs.context import Subject, Terms
from replaycert.certs.encoding import Domain, digest, encode
from replaycert.certs.entries import (
    INTERRUPTED,
    Attempt,
    Commit,
    Decision,
    Entry,
    Progress,
    Release,
    Start,
    Verdict,
)
from replaycert.certs.events import Logged, Trial
from replaycert.errors import BadInput, StoreError

KEY_FILE = "signing.key"
EVENTS_PER_ENTRY = 1000


class Batch:
    """Entries and blobs that become durable together."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.entries: list[Entry] = []
        self.blobs: dict[bytes, bytes] = {}

    def keep(self, domain: Domain, data: bytes) -> bytes:
        self.blobs[name := digest(domain, data)] = data
        return name

    def keep_events(self, events: Sequence[Logged]) -> bytes:
        for _, action in events:
            if action:
                self.keep("action", action.blob)
        return self.keep("trajectory", encode([event for event, _ in events]))

    def decide(self, run_id: str, step: int, events: Sequence[Logged], verdict: Verdict) -> None:
        trajectory = self.keep_events(events)
        self.entries.append(
            Decision(run_id=run_id, step=step, time=now(), trajectory=trajectory, verdict=verdict)
        )
        self._store.set_owner(run_id, None)

    def commit(
        self, run_id: str, step: int, final: Trial | None, verdict: Verdict, release: Release | None
    ) -> None:
        entry = Commit(
            run_id=run_id,
            step=step,
            time=now(),
            trajectory=self.keep("trajectory", encode([final] if final else [])),
            verdict=verdict,
            release=self.keep("release", encode(release)) if release else None,
        )
        self.entries.append(entry)


class Ledger:
    def __init__(self, folder: Path, key_file: Path | None = None) -> None:
        self.is_closed = False
        is_new = not (folder / DATABASE).exists()
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.store = Store(folder, may_create=True)
            self._signer = self._unlock(key_file or folder / KEY_FILE)
            self._owner = Owner(folder / "owners")
        except (OSError, StoreError) as error:
            if isinstance(error, StoreError) and not is_new:
                raise
            raise BadInput(f"cannot keep a store in {folder}: {error}") from error
        self.recover()

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            try:
                self._close_runs_of({self._owner.name})
            finally:
                self._owner.leave()
                self.store.close()

    @contextmanager
    def writing(self) -> Iterator[Batch]:
        """Fill a batch under the write lock. It is signed and durable when the block ends."""
        with self.store.transaction():
            yield (batch := Batch(self.store))
            if batch.entries:
                self.store.append(self._signer, batch.entries, batch.blobs)

    def start(
        self,
        terms: Terms,
        subject: Subject,
        attempt: Attempt | None = None,
        run_id: str | None = None,
    ) -> "OpenRun":
        run_id = run_id or secrets.token_hex(16)
        with self.writing() as batch:
            batch.keep("subject", encode(subject))
            start = Start(run_id=run_id, step=0, time=now(), terms=terms, attempt=attempt)
            batch.entries.append(start)
            self.store.set_owner(run_id, self._owner.name)
        return OpenRun(self, start)

    def commit(
        self, run_id: str, final: Trial | None, verdict: Verdict, release: Release | None
    ) -> None:
        """Log the attempt to commit, unless another has been logged first."""
        with self.writing() as batch:
            run = Run.find(self.store, run_id)
            if run.verdict and run.verdict.status == "certified":
                batch.commit(run_id, len(run.entries), final, verdict, release)

    def derive(self, data: bytes) -> bytes:
        """32 bytes that stand for `data` in this log, which only the key's holder can compute."""
        secret = blake3(self._signer.secret().encode(), derive_key_context="replaycert v1 derived")
        return blake3(data, key=secret.digest()).digest()

    def require_signed(self, run_id: str) -> None:
        """Refuse a run whose entries were edited by someone without the key."""
        note, proofs = prove_run(self.store, run_id)
        deque(proofs.checked(self._signer.verifier.open(note)), maxlen=0)

    def recover(self) -> None:
        """Close as `interrupted` every open run whose process has ended."""
        owners = set(self.store.open_runs().values())
        self._close_runs_of({owner for owner in owners if not self._owner.sees_alive(owner)})

    def _close_runs_of(self, owners: set[str]) -> None:
        if owners.intersection(self.store.open_runs().values()):
            with self.writing() as batch:
                for run_id, owner in self.store.open_runs().items():
                    if owner in owners:
                        step = len(self.store.entries_of(run_id))
                        batch.decide(run_id, step, [], INTERRUPTED)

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

    def __init__(self, ledger: Ledger, start: Start) -> None:
        self.id = start.run_id
        self._ledger = ledger
        self._terms = start.terms
        self._events: list[Logged] = []
        # Where each step's stretch of events begins. Only the store knows which step is next,
        # because an interrupt can arrive between a write and any note of it.
        self._first_event = {1: 0}

    def record(self, logged: Logged, *, goes_on: bool) -> None:
        """Keep an event. If the run goes on after a trial, that miss is made durable at once."""
        self._events.append(logged)
        if goes_on and (logged.action or len(self._events) % EVENTS_PER_ENTRY == 0):
            with self._ledger.writing() as batch:
                step, unwritten = self._next_step()
                trajectory = batch.keep_events(unwritten)
                entry = Progress(run_id=self.id, step=step, time=now(), trajectory=trajectory)
                batch.entries.append(entry)

    def decide(
        self, reason: str, final: Trial | None = None, release: Release | None = None
    ) -> Verdict:
        """Audit what was recorded and log its verdict. No caller's verdict is taken on trust.

        With a final replay, a certified run is committed in the same transaction.
        """
        audit = RunAudit(self._terms)
        for logged in self._events:
            audit.see(*logged)
        verdict = audit.conclude(reason)
        with self._ledger.writing() as batch:
            if self.id in self._ledger.store.open_runs():
                step, unwritten = self._next_step()
                batch.decide(self.id, step, unwritten, verdict)
                if final and audit.witness:
                    verdict = audit_commit(audit.witness, final)
                    released = release if verdict.status == "committed" else None
                    batch.commit(self.id, step + 1, final, verdict, released)
        return verdict

    def interrupt(self) -> None:
        """Close the run as a crash would have left it, unless it has been decided."""
        with self._ledger.writing() as batch:
            if self.id in self._ledger.store.open_runs():
                batch.decide(self.id, self._next_step()[0], [], INTERRUPTED)

    def _next_step(self) -> tuple[int, list[Logged]]:
        step = len(self._ledger.store.entries_of(self.id))
        self._first_event[step + 1] = len(self._events)
        return step, self._events[self._first_event[step] :]


def now() -> int:
    return time.time_ns() // 1_000_000
