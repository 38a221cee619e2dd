"""Whether each run in a log was properly authorised. No recorded verdict is believed."""

from collections import Counter
from dataclasses import dataclass

from replaycert.abi.action import Action
from replaycert.audit.blobs import Blobs
from replaycert.audit.commit import FinalReplay, derive_commit
from replaycert.audit.run_audit import Certified, RunAudit
from replaycert.audit.start import check_start
from replaycert.certs.entries import (
    INTERRUPTED,
    CommitAttempt,
    Decision,
    Erasure,
    Progress,
    Release,
    RunEntry,
    Segment,
    Start,
    Verdict,
    stored_binding,
)
from replaycert.certs.events import Trial
from replaycert.certs.reply import Reply
from replaycert.certs.statement import Released, stated_digest
from replaycert.certs.summary import summarise
from replaycert.certs.terms import Subject, Terms
from replaycert.errors import EvidenceError
from replaycert.rules.refusal import REASONS
from replaycert.verify.stated import RedactedRun
from replaycert.verify.utilities import LoggedUtilities
from replaycert.wire.encoding import encode

PRIVATE_CHECKS = "action", "numbers", "reply", "segment", "validator"
"""Those that a rule's trial can fail on its private evidence alone."""


@dataclass(slots=True)
class _Live:
    """A run that is open, or is certified and not yet committed."""

    terms: Terms
    version: int
    stage: RunAudit | Certified | RedactedRun
    blobs: Blobs
    step: int = 1
    released: str = ""
    """The text of its segments."""


class RunVerifier:
    """Takes a log's run entries in order. Of a run that has ended, it keeps only the id."""

    def __init__(
        self, blobs: Blobs, lacks_replies: bool = False, utilities: LoggedUtilities | None = None
    ) -> None:
        """A daemon's proof `lacks_replies`, but for one that a commit has released."""
        self.has_unchecked_replies = False
        self.has_unchecked_gates = False
        self._lacks_replies = lacks_replies
        self._utilities = utilities or LoggedUtilities()
        self.statuses: Counter[str] = Counter()
        self.interrupted = 0
        self._blobs = blobs
        self._live: dict[str, _Live] = {}
        self._ended: set[str] = set()
        self._partial: set[str] = set()
        self.erased: set[str] = set()

    @property
    def partial(self) -> int:
        """How many have released segments, and not the whole reply."""
        return len(self._partial)

    def see(self, entry: RunEntry, data: bytes) -> None:
        """`data` is the entry as it is stored."""
        match entry:
            case Start():
                self._start(entry, stored_binding(data))
            case Progress() | Decision():
                self._search(entry)
            case CommitAttempt():
                self._commit(entry)

    def see_erasure(self, erasure: Erasure, is_whole_log: bool) -> None:
        """Part of a log may lack some of the runs that it names."""
        for run_id in erasure.runs:
            live = self._live.pop(run_id, None)  # so that its certificate cannot be committed
            is_known = live is not None or run_id in self._ended
            if run_id in self.erased:
                raise EvidenceError("erasure", f"run {run_id} is erased twice")
            if (live and not _is_certified(live.stage)) or (is_whole_log and not is_known):
                raise EvidenceError("erasure", f"run {run_id} is erased before its decision")
            self._ended.add(run_id)
            if is_known:
                self.erased.add(run_id)

    def _start(self, start: Start, binding: bytes) -> None:
        terms = start.terms
        if start.run_id in self._live or start.run_id in self._ended or start.step != 0:
            raise EvidenceError("order", f"run {start.id} starts twice")
        if start.attempt and start.id in self._blobs.erased:
            raise EvidenceError("erasure", f"run {start.id} is erased, and a study rests on it")
        blobs = self._blobs.of(start.id)
        subject = _subject(blobs, terms.subject, start.version)
        check_start(terms, subject)
        self._utilities.see_protocol(terms.protocol)
        stage: RunAudit | RedactedRun
        if subject is None and start.version >= 3:
            stage = RedactedRun(terms)
            self.has_unchecked_gates |= self._blobs.is_redacted
        else:
            stage = RunAudit(terms, binding, subject)
        self._live[start.run_id] = _Live(terms, start.version, stage, blobs)
        self.statuses["open"] += 1

    def _search(self, entry: Progress | Decision) -> None:
        live = self._live.get(entry.run_id)
        if live is None or _is_certified(live.stage):
            raise EvidenceError("order", f"run {entry.id} is not open")
        _take_step(live, entry)
        if isinstance(live.stage, RedactedRun):
            live.stage.see(entry)
            self._utilities.see_summaries(live.terms, entry.trials)
        elif isinstance(live.stage, RunAudit):
            self._audit(live, live.stage, entry)
        if isinstance(entry, Segment):
            self._partial.add(entry.run_id)
        if isinstance(entry, Decision):
            self._move("open", entry)

    def _audit(self, live: _Live, audit: RunAudit, entry: Progress | Decision) -> None:
        summaries = []
        for event in live.blobs.events(entry):
            if isinstance(event, Trial):
                action, reply = self._evidence_of(event, live)
                audit.see(event, action, reply)
                self._utilities.see_trial(live.terms, event.fp32, event.bf16)
                self.has_unchecked_replies |= audit.is_blind and live.blobs is self._blobs
                if entry.version >= 3:
                    summaries.append(summarise(audit.terms, event, action))
            else:
                audit.see(event)
        if isinstance(entry, Decision):
            # What only private evidence shows cannot be derived without it, and admits nothing.
            if not (audit.is_blind and _is_private_verdict(entry.verdict)):
                _require_same(entry, audit.conclude(entry.verdict.reason))
            if audit.certified and entry.verdict.status == "certified":
                live.stage = audit.certified
        elif isinstance(entry, Segment):
            self._release(live, audit, entry)
        elif entry.version >= 3 and audit.verdict is not None:
            raise EvidenceError("order", f"run {entry.id} has a verdict, and is logged as going on")
        if encode(summaries) != encode(entry.trials):
            detail = f"run {entry.id} states other gates or sizes than its evidence gives"
            raise EvidenceError("verdict", detail)
        if isinstance(entry, Decision) and entry.statement and audit.subject:
            released = Released(entry.verdict, live.released, audit.topic)
            _require_stated(entry, live.terms, audit.subject, released)

    def _release(self, live: _Live, audit: RunAudit, segment: Segment) -> None:
        text, subject = audit.text_so_far[len(live.released) :], audit.subject
        due = Release(subject.salt, text, "", ()) if subject and text else None
        if audit.verdict is not None or live.blobs.release(segment) != due:
            detail = f"run {segment.id} releases text that no segment certifies"
            raise EvidenceError("release", detail)
        live.released += text

    def _evidence_of(self, trial: Trial, live: _Live) -> tuple[Action | None, Reply | None]:
        blobs, version = live.blobs, live.version
        if blobs.is_redacted:
            return None if trial.reply else blobs.action_of(trial, version), None
        blobs.miss(trial)
        is_unreleased = (
            self._lacks_replies and trial.reply and blobs.fetch(trial.reply.digest) is None
        )
        return blobs.action_of(trial, version), None if is_unreleased else blobs.reply(
            trial, version
        )

    def _commit(self, commit: CommitAttempt) -> None:
        live = self._live.get(commit.run_id)
        if live is None or not _is_certified(live.stage):
            raise EvidenceError("commit_once", f"run {commit.id} has no uncommitted certificate")
        _take_step(live, commit)
        if isinstance(live.stage, RedactedRun):
            live.stage.see_commit(commit)
        elif isinstance(live.stage, Certified):
            _require_same(commit, self._derive_commit(live, live.stage, commit))
        if (commit.release is not None) != (commit.verdict.status == "committed"):
            raise EvidenceError("release", "a release goes with `committed`, and nothing else")
        if commit.statement and isinstance(live.stage, Certified):
            self._check_statement(live, live.stage, commit)
        if commit.release:
            self._partial.discard(commit.run_id)
        self._move("certified", commit)

    def _check_statement(self, live: _Live, certified: Certified, commit: CommitAttempt) -> None:
        subject = _subject(live.blobs, live.terms.subject, live.version)
        if subject:
            whole = live.blobs.release(commit)
            released = Released.at_commit(commit.verdict, live.released, whole, certified.reply)
            _require_stated(commit, live.terms, subject, released)

    def _derive_commit(self, live: _Live, certified: Certified, commit: CommitAttempt) -> Verdict:
        match live.blobs.events(commit):
            case [Trial() as trial]:
                is_shown = commit.release is not None and not live.blobs.is_redacted
                final = FinalReplay(trial, live.blobs.release(commit) if is_shown else None)
                subject = (
                    _subject(live.blobs, live.terms.subject, live.version) if is_shown else None
                )
                return derive_commit(certified, subject, final)[0]
            case []:  # the stored evidence was found damaged before anything was replayed
                return Verdict("failed_closed", commit.verdict.reason, certified.tier)
            case _:
                raise EvidenceError("order", "a commit holds one final replay and nothing else")

    def _move(self, status: str, entry: Decision | CommitAttempt) -> None:
        self.statuses[status] -= 1
        self.statuses[entry.verdict.status] += 1
        if entry.verdict == INTERRUPTED:
            self.interrupted += 1
        if entry.verdict.status != "certified":
            del self._live[entry.run_id]
            self._ended.add(entry.run_id)


def _subject(blobs: Blobs, name: bytes, version: int) -> Subject | None:
    return None if blobs.is_redacted else blobs.subject(name, version)


def _is_certified(stage: RunAudit | Certified | RedactedRun) -> bool:
    return (
        stage.certified is not None
        if isinstance(stage, RedactedRun)
        else isinstance(stage, Certified)
    )


def _is_private_verdict(verdict: Verdict) -> bool:
    if verdict.status == "abstained" and verdict.action is None:
        return verdict.reason in REASONS
    is_failure = verdict.status == "failed_closed" and verdict.action is None
    return is_failure and verdict.reason in PRIVATE_CHECKS


def _take_step(live: _Live, entry: RunEntry) -> None:
    if entry.step != live.step:
        raise EvidenceError("order", f"run {entry.id} skips or repeats its step {live.step}")
    only_closes_it = isinstance(entry, Decision) and entry.trajectory is None
    if entry.version != live.version and not only_closes_it:
        raise EvidenceError("order", f"run {entry.id} changes its format version")
    live.step += 1


def _require_same(entry: Decision | CommitAttempt, derived: Verdict) -> None:
    if entry.verdict != derived:
        raise EvidenceError(
            "verdict",
            f"run {entry.id} is logged as {_spell(entry.verdict)}, "
            f"but its evidence gives {_spell(derived)}",
        )


def _require_stated(
    entry: Decision | CommitAttempt, terms: Terms, subject: Subject, released: Released
) -> None:
    if entry.statement != stated_digest(terms, subject, released):
        raise EvidenceError("statement", f"run {entry.id} states a reply that it did not release")


def _spell(verdict: Verdict) -> str:
    details = [verdict.reason] if verdict.reason else []
    details.append(f"tier {verdict.tier}")
    if verdict.action:
        details.append(f"action {verdict.action.hex()[:12]}")
    return f"{verdict.status} ({', '.join(details)})"
