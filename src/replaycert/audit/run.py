"""One run as the log holds it, with its blobs checked against their digests as they are read."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from replaycert.abi.action import Action
from replaycert.audit.run_audit import CHECKS, RunAudit, Witness
from replaycert.audit.store import Store
from replaycert.certs.context import Subject
from replaycert.certs.encoding import Domain, decode, digest
from replaycert.certs.entries import (
    ENTRY,
    RELEASE,
    SUBJECT,
    Commit,
    Decision,
    Entry,
    Progress,
    Release,
    Start,
    Verdict,
)
from replaycert.certs.events import TRAJECTORY, Event, Trial
from replaycert.certs.gates import Certificate, certify
from replaycert.certs.outcome import Outcome
from replaycert.certs.reasons import explain
from replaycert.errors import BadInput, EvidenceError, NoSuchRun

SHORTEST_PREFIX = 6


class Blobs:
    def __init__(self, fetch: Callable[[bytes], bytes | None]) -> None:
        self.fetch = fetch

    def read(self, domain: Domain, name: bytes) -> bytes:
        if (data := self.fetch(name)) is None:
            raise EvidenceError("blob", f"the {domain} {name.hex()} is missing")
        if digest(domain, data) != name:
            check = "action" if domain == "action" else "blob"
            raise EvidenceError(check, f"the {domain} {name.hex()} is not what was logged")
        return data

    def events(self, name: bytes) -> tuple[Event, ...]:
        return decode(self.read("trajectory", name), TRAJECTORY)

    def action(self, name: bytes) -> Action:
        return Action.from_blob(self.read("action", name))

    def subject(self, name: bytes) -> Subject:
        return decode(self.read("subject", name), SUBJECT)

    def release(self, name: bytes) -> Release:
        return decode(self.read("release", name), RELEASE)


class Run:
    def __init__(self, entries: Sequence[Entry], blobs: Blobs) -> None:
        if not isinstance(start := next(iter(entries), None), Start):
            raise EvidenceError("order", "the run has no start")
        self.entries = entries
        self.blobs = blobs
        self.start = start
        self.id = start.run_id
        self.terms = start.terms
        self.decision = next((e for e in entries if isinstance(e, Decision)), None)
        self.commit = next((e for e in entries if isinstance(e, Commit)), None)

    @classmethod
    def find(cls, store: Store, run_id: str) -> "Run":
        """The run with this id, or the only one whose id begins so."""
        if not isinstance(run_id, str) or len(prefix := run_id.strip().lower()) < SHORTEST_PREFIX:
            raise BadInput(f"a run id is text of {SHORTEST_PREFIX} or more characters: {run_id!r}")
        matches = store.ids(prefix, limit=2) if prefix.isascii() else []
        if not matches and any(study.startswith(prefix) for study in store.studies()):
            raise NoSuchRun(f"{run_id!r} is a study, not a run. `verify` lists a log's studies")
        if len(matches) != 1:
            how_many = "more than one run" if matches else "no run"
            raise NoSuchRun(f"{how_many} in {store.folder} has the id {run_id!r}")
        return cls.of(store, matches[0])

    @classmethod
    def of(cls, store: Store, run_id: str) -> "Run":
        entries = [decode(data, ENTRY) for _, data in store.entries_of(run_id)]
        return cls(entries, Blobs(store.blob))

    @property
    def verdict(self) -> Verdict | None:
        """The latest one, or None while the run is open."""
        last = self.commit or self.decision
        return last.verdict if last else None

    def as_decided(self) -> "Run":
        """The run as it stood before any commit."""
        return Run([entry for entry in self.entries if entry is not self.commit], self.blobs)

    @cached_property
    def subject(self) -> Subject:
        return self.blobs.subject(self.terms.subject)

    @cached_property
    def release(self) -> Release | None:
        name = self.commit and self.commit.release
        return self.blobs.release(name) if name else None

    def events(self) -> Iterator[Event]:
        """The trajectory up to the decision."""
        for entry in self.entries:
            if isinstance(entry, Progress | Decision):
                yield from self.blobs.events(entry.trajectory)

    @cached_property
    def trials(self) -> list[Trial]:
        return [event for event in self.events() if isinstance(event, Trial)]

    def action(self, trial: Trial) -> Action:
        return Action.from_blob(self.blobs.read("action", trial.action), self.terms.layers)

    def certificate(self, trial: Trial) -> Certificate:
        return certify(self.terms, self.action(trial), trial.fp32, trial.bf16)

    def proposals(self) -> list[tuple[Trial, str | None]]:
        """Each action that was replayed, with the first gate or check that it failed."""
        verdict = self.decision and self.decision.verdict
        judged: list[tuple[Trial, str | None]] = []
        for trial in self.trials:
            try:
                judged.append((trial, self.certificate(trial).failed))
            except (ValueError, IndexError):  # its numbers do not fit the Utility
                judged.append((trial, verdict.reason if verdict else "numbers"))
        return judged

    def witness(self) -> Witness:
        """Audit the stored evidence again, since it has been out of our hands."""
        audit = RunAudit(self.terms)
        for event in self.events():
            audit.see(event, self.action(event) if isinstance(event, Trial) else None)
        if audit.witness is None or audit.verdict != self.verdict:
            raise EvidenceError("verdict", CHECKS["verdict"])
        return audit.witness

    def outcome(self) -> Outcome:
        if (verdict := self.verdict) is None:
            raise BadInput(f"the run {self.id} has not ended")
        subject = action = certificate = None
        if verdict.status == "failed_closed":
            with suppress(EvidenceError):  # damaged evidence may be the very reason
                subject = self.subject
        else:
            subject = self.subject
            if self.trials:
                certificate = self.certificate(self.trials[-1])
                action = None if verdict.status == "abstained" else self.action(self.trials[-1])
        release = self.release
        return Outcome(
            run_id=self.id,
            status=verdict.status,
            reason=verdict.reason,
            detail=CHECKS.get(verdict.reason or "")
            or explain(verdict, self.terms, action, certificate),
            tier=verdict.tier,
            text=release.text if release else None,
            continuation=release.continuation if release and release.continuation_ids else None,
            target=subject.target if subject else "",
            prompt_ids=subject.prompt_ids if subject else (),
            candidates=subject.cell.answers if subject else (),
            candidate_ids=subject.candidate_ids if subject else (),
            action=action,
            certificate=certificate,
            protocol=self.terms.protocol,
            model=self.terms.model,
        )
