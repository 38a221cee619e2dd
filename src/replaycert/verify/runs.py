"""Whether each run in a log was properly authorised. No recorded verdict is believed."""

from collections import Counter
from dataclasses import dataclass

from replaycert.audit.run import Blobs
from replaycert.audit.run_audit import RunAudit, Witness, audit_commit
from replaycert.certs.context import Subject
from replaycert.certs.entries import (
    INTERRUPTED,
    Commit,
    Decision,
    Progress,
    RunEntry,
    Start,
    Verdict,
)
from replaycert.certs.events import Trial
from replaycert.errors import EvidenceError


@dataclass(slots=True)
class _Live:
    """A run that is open, or is certified and not yet committed."""

    subject: bytes
    stage: RunAudit | Witness
    step: int = 1


class Runs:
    """Takes a log's run entries in order. Of a run that has ended, it keeps only the id."""

    def __init__(self, blobs: Blobs, allow_redacted: bool) -> None:
        self.statuses: Counter[str] = Counter()
        self.withheld = self.interrupted = 0
        self._blobs = blobs
        self._allow_redacted = allow_redacted
        self._live: dict[str, _Live] = {}
        self._ended: set[str] = set()

    def see(self, entry: RunEntry) -> None:
        if isinstance(entry, Start):
            return self._start(entry)
        live = self._live.get(entry.run_id)
        if isinstance(entry, Commit):
            if live is None or not isinstance(live.stage, Witness):
                raise EvidenceError("commit_once", f"run {entry.id} has no unspent certificate")
            self._take_step(live, entry)
            return self._commit(entry, live.stage, live.subject)
        if live is None or not isinstance(live.stage, RunAudit):
            raise EvidenceError("order", f"run {entry.id} is not open")
        self._take_step(live, entry)
        if isinstance(entry, Progress | Decision):
            for event in self._blobs.events(entry.trajectory):
                action = self._blobs.action(event.action) if isinstance(event, Trial) else None
                live.stage.see(event, action)
        if isinstance(entry, Decision):
            _require_same(entry, live.stage.conclude(entry.verdict.reason))
            self._move("open", entry)
            live.stage = live.stage.witness or live.stage
        return None

    def _start(self, start: Start) -> None:
        terms = start.terms
        if start.run_id in self._live or start.run_id in self._ended or start.step != 0:
            raise EvidenceError("order", f"run {start.id} starts twice")
        if not terms.layers[0] < terms.layers[1] < terms.layers[2] < terms.model.depth:
            raise EvidenceError("binding", "the port layers do not fit the model")
        if terms.protocol.utility == "select" and len(terms.utility.lengths) < 2:
            raise EvidenceError("binding", "a `select` Utility has no rival")
        if subject := self._subject(terms.subject):
            is_whole = subject.prompt_ids and len(subject.cell.answers) == len(
                subject.candidate_ids
            )
            if not is_whole or subject.utility != terms.utility:
                raise EvidenceError("binding", "the Utility is not that of the run's subject")
        self._live[start.run_id] = _Live(terms.subject, RunAudit(terms))
        self.statuses["open"] += 1

    def _commit(self, commit: Commit, witness: Witness, subject_digest: bytes) -> None:
        match self._blobs.events(commit.trajectory):
            case [Trial() as final]:
                _require_same(commit, audit_commit(witness, final))
            case []:  # the stored evidence was found damaged before anything was replayed
                _require_same(commit, Verdict("failed_closed", commit.verdict.reason, witness.tier))
            case _:
                raise EvidenceError("order", "a commit holds one final replay and nothing else")
        if (commit.release is not None) != (commit.verdict.status == "committed"):
            raise EvidenceError("release", "text is released by a commit, and by nothing else")
        if commit.release and not self.is_withheld(commit.release):
            release, subject = self._blobs.release(commit.release), self._subject(subject_digest)
            if subject and (release.salt, release.text) != (subject.salt, subject.target):
                raise EvidenceError("release", "the released text is not the certified target")
        self._move("certified", commit)

    def _subject(self, name: bytes) -> Subject | None:
        return None if self.is_withheld(name) else self._blobs.subject(name)

    def is_withheld(self, name: bytes) -> bool:
        if self._blobs.fetch(name) is not None:
            return False
        if not self._allow_redacted:
            advice = "If the export is meant to be redacted, pass --allow-redacted"
            raise EvidenceError("blob", f"the private blob {name.hex()} is missing. {advice}")
        self.withheld += 1
        return True

    def _move(self, status: str, entry: Decision | Commit) -> None:
        self.statuses[status] -= 1
        self.statuses[entry.verdict.status] += 1
        self.interrupted += entry.verdict == INTERRUPTED
        if entry.verdict.status != "certified":
            del self._live[entry.run_id]
            self._ended.add(entry.run_id)

    @staticmethod
    def _take_step(live: _Live, entry: RunEntry) -> None:
        if entry.step != live.step:
            raise EvidenceError("order", f"run {entry.id} skips or repeats its step {live.step}")
        live.step += 1


def _require_same(entry: Decision | Commit, derived: Verdict) -> None:
    if entry.verdict != derived:
        raise EvidenceError(
            "verdict",
            f"run {entry.id} is logged as {_spell(entry.verdict)}, "
            f"but its evidence gives {_spell(derived)}",
        )


def _spell(verdict: Verdict) -> str:
    action = verdict.action and f"action {verdict.action.hex()[:12]}"
    details = filter(None, (verdict.reason, f"tier {verdict.tier}", action))
    return f"{verdict.status} ({', '.join(map(str, details))})"
