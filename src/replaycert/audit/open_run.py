"""A run between its start and its decision. Its verdict and its text are derived here."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy

from msgspec.structs import asdict, replace

from replaycert.audit.batch import Batch
from replaycert.audit.commit import FinalReplay
from replaycert.audit.period import now
from replaycert.audit.run_audit import RunAudit
from replaycert.audit.stored_run import StoredRun
from replaycert.audit.writer import LogWriter
from replaycert.certs.entries import INTERRUPTED, Decision, Progress, Release, Segment, Start
from replaycert.certs.events import Logged, Trial
from replaycert.certs.statement import Released, stated_digest
from replaycert.certs.terms import Subject
from replaycert.errors import EvidenceError

EVENTS_PER_ENTRY = 1000


class OpenRun:
    def __init__(
        self,
        writer: LogWriter,
        start: Start,
        subject: Subject,
        commit: Callable[[FinalReplay | None], None],
    ) -> None:
        """`commit` appends this run's, within a transaction."""
        self.id = start.run_id
        self._writer, self._store, self._commit = writer, writer.store, commit
        # A cell's JSON can be edited in place, and what is signed must follow from what was logged.
        self._terms, self._subject = start.terms, replace(subject, cell=deepcopy(subject.cell))
        self._events: list[Logged] = []
        self._audit, self._audited = self._new_audit(), 0
        # Only the store knows which step is next, because an interrupt can arrive between a write
        # and any note of it.
        self._before_step = {1: (0, 0)}
        """How many events had been written, and how many characters released."""
        self._saved = 0
        self.released = 0
        """How many characters its segments are known to have released."""

    def record(self, events: Sequence[Logged]) -> None:
        """Keep events for the next entry."""
        self._events += events

    def save_progress(self) -> None:
        """For a run that goes on: make a segment, a miss or a long stretch durable now."""
        unsaved = self._events[self._saved :]
        if len(unsaved) < EVENTS_PER_ENTRY and not any(each.action for each in unsaved):
            return
        self._catch_up()
        if self._audit.verdict is None:  # or else the decision will hold them
            self._writer.write(self._progress)
            self._saved, self.released = len(self._events), len(self._audit.text_so_far)

    def decide(self, reason: str) -> None:
        """Audit what was recorded and log its verdict. `reason` counts only if that gives none."""
        self._writer.write(lambda: self._decide(reason))

    def decide_and_commit(self, reason: str, final: FinalReplay | None) -> None:
        """Both in one transaction, so that a certified run is never left without its commit."""

        def both() -> None:
            self._decide(reason)
            self._commit(final)

        self._writer.write(both)

    def interrupt(self) -> None:
        """Close the run as a crash would have left it, unless it has been decided."""
        with self._writer.transaction():
            if self._store.is_open(self.id):
                interrupt(self._writer, StoredRun.of(self._store, self.id))

    def _progress(self) -> None:
        if not self._store.is_open(self.id):
            return  # it was closed as interrupted, and nothing may follow that
        batch, (step, unwritten, text) = Batch(), self._next_step()
        entry = Progress(
            run_id=self.id,
            step=step,
            time=now(),
            trajectory=batch.keep_trajectory([logged.event for logged in unwritten]),
            trials=batch.keep_trials(unwritten, self._terms, self._subject),
        )
        if text:
            release = batch.keep_release(Release(self._subject.salt, text, "", ()))
            entry = Segment(**asdict(entry), release=release)
        batch.entries.append(entry)
        self._writer.append(batch)

    def _decide(self, reason: str) -> None:
        if not self._store.is_open(self.id):
            return
        self._catch_up()
        batch, (step, unwritten, _) = Batch(), self._next_step()
        verdict, (_, characters) = self._audit.conclude(reason), self._before_step[step]
        released = Released(verdict, self._audit.text_so_far[:characters], self._audit.topic)
        decision = Decision(
            run_id=self.id,
            step=step,
            time=now(),
            trajectory=batch.keep_trajectory([logged.event for logged in unwritten]),
            verdict=verdict,
            trials=batch.keep_trials(unwritten, self._terms, self._subject),
            statement=stated_digest(self._terms, self._subject, released),
        )
        _close(self._writer, decision, batch)

    def _catch_up(self) -> None:
        try:
            for logged in self._events[self._audited :]:
                _require_whole(logged)
                self._audit.see(logged.event, logged.action, logged.reply)
                self._audited += 1
        except BaseException:  # an event that was half seen must not be seen twice
            self._audit, self._audited = self._new_audit(), 0
            raise

    def _new_audit(self) -> RunAudit:
        return RunAudit(self._terms, self._terms.binding, self._subject)

    def _next_step(self) -> tuple[int, list[Logged], str]:
        """With the audited events and the certified text that the store does not yet hold."""
        step, text = self._store.steps(self.id), self._audit.text_so_far
        written, released = self._before_step[step]
        self._before_step[step + 1] = self._audited, len(text)
        return step, self._events[written : self._audited], text[released:]


def interrupt(writer: LogWriter, run: StoredRun) -> None:
    """Within a transaction. This also closes a run that an earlier release left open."""
    statement = None
    if run.start.version >= 3:
        with suppress(EvidenceError):  # a run with damaged evidence must still be closed
            released = Released(INTERRUPTED, run.partial_text or "")
            statement = stated_digest(run.terms, run.subject, released)
    decision = Decision(
        run_id=run.id,
        step=len(run.entries),
        time=now(),
        trajectory=None,
        verdict=INTERRUPTED,
        statement=statement,
    )
    _close(writer, decision, Batch())


def _close(writer: LogWriter, decision: Decision, batch: Batch) -> None:
    batch.entries.append(decision)
    writer.append(batch)
    writer.store.index.set_owner(decision.id, None)


def _require_whole(logged: Logged) -> None:
    """Only a reader of a redacted export may audit a trial without all that it names."""
    trial = logged.event
    if not isinstance(trial, Trial):
        return
    miss = logged.miss.digest if logged.miss else None
    if miss != trial.miss or (trial.reply and not (logged.action and logged.reply)):
        raise EvidenceError("blob", "a trial came without the evidence that it names")
