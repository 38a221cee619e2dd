"""A job: a run that is logged as its caller steps it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from replaycert.audit.commit import FinalReplay
from replaycert.audit.ledger import Ledger
from replaycert.audit.piece_reader import PieceReader
from replaycert.audit.run_audit import Certified
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.outcome import Outcome, Piece
from replaycert.engine.engine import Engine
from replaycert.errors import BadInput, StoreError
from replaycert.runtime.diagnostics import log
from replaycert.runtime.requests import CheckedRequest
from replaycert.runtime.run import Run, RunStage, RunUpdate, SearchProgress


class Job:
    """Made by `Runtime.start`. Iterate over it to see its progress, or ask for its `result`."""

    def __init__(
        self,
        engine: Engine,
        request: CheckedRequest,
        ledger: Ledger,
        deadline: float | None,
        run_id: str | None = None,
    ) -> None:
        self._run = Run(engine, request, deadline)
        self._ledger = ledger
        self._open = ledger.start(
            self._run.terms, request.subject, run_id=run_id, token=request.token
        )
        self._unlogged_reason: str | None = None
        self._is_abandoned = False
        self._stepping = threading.RLock()
        self.run_id = self._open.id
        self._reader = PieceReader(self.run_id, ledger.store.blobs)
        self._run.log = log.bind(run_id=self.run_id)
        self._run.log.info("run_started", protocol=request.protocol.name)

    @property
    def progress(self) -> SearchProgress:
        return self._run.progress

    @property
    def has_begun(self) -> bool:
        return self._run.has_begun

    @property
    def witness(self) -> Certified | None:
        return self._run.certified

    @property
    def awaits_commit(self) -> bool:
        """Whether it has a witness, and only its commit is left."""
        return self._run.stage is RunStage.AWAITING_COMMIT

    @property
    def released(self) -> int:
        """How many characters its segments have released."""
        return self._open.released

    @property
    def rows(self) -> int:
        """How many the model has run for it."""
        return self._run.client.rows

    @property
    def done(self) -> bool:
        return self._run.stage is RunStage.ENDED and self._unlogged_reason is None

    def step(self) -> bool:
        """Do one replay or one segment of a reply, or answer one probe query.

        Returns whether there is more to do. Threads that share the job take turns.
        """
        with self._turn():
            if self._is_abandoned:
                self._run.forgo_commit()
            if self._unlogged_reason is not None:
                self._decide()
            elif not self.done:
                update, error = self._run.step()
                self._log(update)
                if error:
                    raise error
            return not self.done

    def cancel(self) -> None:
        """Abstain at the next step. Any thread may call this."""
        self._run.cancel()

    def postpone(self, deadline: float) -> None:
        """Move its deadline to so many seconds from now."""
        self._run.postpone(deadline)

    def abandon(self) -> None:
        """Cancel, and release nothing more, even if it has been certified. From any thread."""
        self._run.cancel()
        self._is_abandoned = True

    def forgo_commit(self) -> None:
        """Let later steps log the decision and no commit, even of a certified run."""
        self._run.forgo_commit()

    def is_stopping(self) -> bool:
        """Whether the run has been cancelled or is past its deadline."""
        return self._run.is_stopping()

    def new_pieces(self) -> list[Piece]:
        """What the log has released of its text since the last call. It takes no step."""
        with self._turn():
            return self._reader.read(self._ledger.store)

    def next_pieces(self) -> list[Piece]:
        """Step until it releases more. There are none once it has ended."""
        released = self.released
        while self.step() and self.released == released:
            pass
        return self.new_pieces()

    def result(self) -> Outcome:
        while self.step():
            pass
        with self._turn():
            return StoredRun.of(self._ledger.store, self.run_id).outcome()

    def __iter__(self) -> Iterator[SearchProgress]:
        while self.step():
            yield self.progress

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._stepping:
            try:
                yield
            except StoreError as error:
                if self._ledger.is_closed:
                    raise BadInput(f"the runtime was closed during run {self.run_id}") from error
                raise

    def _log(self, update: RunUpdate) -> None:
        self._open.record(update.events)
        if update.final:
            has_failed = update.final.release is None  # which is evidence, wanted or not
            if has_failed or not self._is_abandoned:
                commit_and_log(self._ledger, self.run_id, update.final)
        elif update.stop_reason:
            self._unlogged_reason = update.stop_reason
            self._decide()
        elif self._run.stage is RunStage.SEARCHING and not self._is_abandoned:
            self._save_progress()

    def _save_progress(self) -> None:
        try:
            self._open.save_progress()
        except BaseException as error:
            self._unlogged_reason = self._run.abandon(error)
            self._decide()
            raise

    def _decide(self) -> None:
        """If the store refuses the decision, the next step tries again."""
        if self._unlogged_reason is not None:
            self._open.decide(self._unlogged_reason)
            self._unlogged_reason = None


def commit_and_log(ledger: Ledger, run_id: str, final: FinalReplay | None) -> StoredRun:
    """Returns the run as the store then holds it."""
    ledger.commit(run_id, final)
    run = StoredRun.of(ledger.store, run_id)
    if run.commit:
        verdict = run.commit.verdict
        log.info("commit_decided", run_id=run.id, status=verdict.status, reason=verdict.reason)
    return run
