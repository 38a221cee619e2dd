"""One run as the log holds it, with its blobs checked against their digests as they are read."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile

from replaycert.abi.action import Action
from replaycert.audit.blobs import Blobs
from replaycert.audit.checks import CHECKS
from replaycert.audit.reply_check import why_refused, why_too_far, why_too_far_by_facts
from replaycert.audit.run_audit import Certified, RunAudit
from replaycert.audit.segments import joined, parts_of
from replaycert.audit.store import Store
from replaycert.certs.entries import (
    CommitAttempt,
    Decision,
    Entry,
    Progress,
    Release,
    Segment,
    Start,
    Verdict,
    read_entry,
    stored_binding,
)
from replaycert.certs.events import (
    Admitted,
    Event,
    Logged,
    Restored,
    Screened,
    Trial,
    certify_trial,
)
from replaycert.certs.gates import Certificate
from replaycert.certs.misses import closeness, why_missed
from replaycert.certs.outcome import Outcome, SteeredStep
from replaycert.certs.reasons import coarseness, describe
from replaycert.certs.reply import Reply
from replaycert.certs.summary import TrialSummary, summarise
from replaycert.certs.terms import Subject
from replaycert.errors import BadInput, EvidenceError, NoSuchRun, RunErased
from replaycert.lazy import cached_property
from replaycert.rules.reasoning import ReasoningSplitter
from replaycert.rules.refusal import REASONS
from replaycert.rules.topic import Topic, first_flagged
from replaycert.wire.codec import LATEST

SHORTEST_PREFIX = 6


def prefix_of(run_id: str) -> str:
    prefix = run_id.strip().lower() if isinstance(run_id, str) else ""
    if len(prefix) < SHORTEST_PREFIX:
        raise BadInput(f"a run id is text of {SHORTEST_PREFIX} or more characters: {run_id!r}")
    return prefix


def require_not_erased(store: Store, run_id: str) -> None:
    if run_id in store.blobs.erased:
        raise RunErased(run_id)


class StoredRun:
    def __init__(self, entries: Sequence[Entry], blobs: Blobs, binding: bytes = b"") -> None:
        """`binding` is that of its stored start. Without it, the run cannot be audited again."""
        start = entries[0] if entries else None
        if not isinstance(start, Start):
            raise EvidenceError("order", "the run has no start")
        self.entries = entries
        self.blobs = blobs
        self._binding = binding
        self.start = start
        self.id = start.run_id
        self.terms = start.terms
        self.segments = [entry for entry in entries if isinstance(entry, Segment)]
        self.decision = next((e for e in entries if isinstance(e, Decision)), None)
        self.commit = next((e for e in entries if isinstance(e, CommitAttempt)), None)

    @classmethod
    def find(cls, store: Store, run_id: str) -> "StoredRun":
        """The run with this id, or the only one whose id begins so."""
        return cls.of(store, cls.whole_id(store, run_id))

    @staticmethod
    def whole_id(store: Store, run_id: str) -> str:
        prefix = prefix_of(run_id)
        matches = store.ids(prefix, limit=2) if prefix.isascii() else []
        if not matches and any(study.startswith(prefix) for study in store.index.studies()):
            raise NoSuchRun(f"{run_id!r} is a study, not a run. `log show` shows it")
        if len(matches) != 1:
            how_many = "more than one run" if matches else "no run"
            raise NoSuchRun(f"{how_many} in {store.folder} has the id {run_id!r}")
        return matches[0]

    @classmethod
    def of(cls, store: Store, run_id: str) -> "StoredRun":
        require_not_erased(store, run_id)
        return cls.read([data for _, data in store.entries_of(run_id)], store.blobs)

    @classmethod
    def read(cls, stored: Sequence[bytes], blobs: Blobs) -> "StoredRun":
        entries = [read_entry(data) for data in stored]
        has_start = bool(entries) and isinstance(entries[0], Start)
        return cls(entries, blobs, stored_binding(stored[0]) if has_start else b"")

    @property
    def verdict(self) -> Verdict | None:
        """The latest one, or None while the run is open."""
        last = self.commit or self.decision
        return last.verdict if last else None

    def require_newest_format(self) -> None:
        """Only that is written, so no other run can be committed."""
        if self.start.version < LATEST:
            raise BadInput(
                f"the certificate of run {self.id} is of an earlier release, and cannot be "
                "committed. Certify its action afresh: save it with `replaycert log show "
                f"{self.id[:8]} --save-action FILE`, and give `run` the same cell and --action FILE"
            )

    def as_decided(self) -> "StoredRun":
        """The run as it stood before any commit."""
        entries = [entry for entry in self.entries if entry is not self.commit]
        return StoredRun(entries, self.blobs, self._binding)

    @cached_property
    def subject(self) -> Subject:
        return self.blobs.subject(self.terms.subject, self.start.version)

    @cached_property
    def release(self) -> Release | None:
        return self.blobs.release(self.commit) if self.commit else None

    @cached_property
    def partial_text(self) -> str | None:
        """What its segments released, unless a commit has released the whole reply."""
        if not self.segments or (self.commit and self.commit.release):
            return None
        return "".join(each.text for each in map(self.blobs.release, self.segments) if each)

    def events(self) -> Iterator[Event]:
        """The trajectory up to the decision."""
        return self._events_in(self.entries)

    @cached_property
    def screened(self) -> Screened | None:
        """The request's scores, if its policy has topics."""
        return next((each for each in self.events() if isinstance(each, Screened)), None)

    @property
    def topic(self) -> Topic | None:
        """The one that it abstained for."""
        if self.verdict is None or self.verdict.reason != "topic" or self.screened is None:
            return None
        return first_flagged(self.subject.topics, self.screened.fp32, self.screened.bf16)

    @property
    def fallback(self) -> str | None:
        """What its policy has to say, if it abstained."""
        if self.verdict is None or self.verdict.status != "abstained" or not self.subject.policy:
            return None
        return self.subject.policy.policy.fallback_for(self.topic.name if self.topic else None)

    @cached_property
    def trials(self) -> list[Trial]:
        """Without segments, which are parts of a later one."""
        return _without_segments(self.events())

    @cached_property
    def replayed(self) -> list[Logged]:
        """Each trial with what it names. Segments that no witness covers come last, as one."""
        has_witness = self.decision is not None and self.decision.verdict.action is not None
        segments = None if has_witness else self._segments_in(self.entries)
        return [*map(self._logged, self.trials), *([segments] if segments else [])]

    @cached_property
    def released(self) -> Logged | None:
        """The trial whose text was released: the witness, or else its segments as one."""
        if self.commit and self.commit.release:
            return self._logged(self.trials[-1])
        last = self.segments[-1].step if self.segments else 0
        return self._segments_in(self.entries[: last + 1])

    def _events_in(self, entries: Sequence[Entry]) -> Iterator[Event]:
        for entry in entries:
            if isinstance(entry, Progress | Decision):
                yield from self.blobs.events(entry)

    def _segments_in(self, entries: Sequence[Entry]) -> Logged | None:
        trials = (event for event in self._events_in(entries) if isinstance(event, Trial))
        found = [self._logged(trial) for trial in trials if trial.source == "segment"]
        return joined(found) if found else None

    def _logged(self, trial: Trial) -> Logged:
        return Logged(trial, self.action(trial), self.reply(trial))

    def action(self, trial: Trial) -> Action:
        return self.blobs.action_of(trial, self.start.version, self.terms.abi)

    @property
    def last_action(self) -> Action:
        """The last that was replayed, which for a certified run is its witness."""
        return self.action(self.trials[-1])

    def reply(self, trial: Trial) -> Reply | None:
        return self.blobs.reply(trial, self.start.version)

    def certificate(self, trial: Trial) -> Certificate:
        return certify_trial(self.terms, trial, None if trial.reply else self.action(trial))

    @cached_property
    def summaries(self) -> list[TrialSummary]:
        """What is public of each action that was replayed."""
        if self.start.version < 3:
            return [
                summarise(self.terms, trial, None if trial.reply else self.action(trial))
                for trial in self.trials
            ]
        stretches = [entry for entry in self.entries if isinstance(entry, Progress | Decision)]
        return [each for entry in stretches for each in entry.trials if each.source != "segment"]

    def certified(self) -> Certified:
        """Audit the stored evidence again, since it has been out of our hands."""
        audit = RunAudit(self.terms, self._binding, self.subject)
        for event in self.events():
            if isinstance(event, Trial):
                audit.see(event, self.action(event), self.reply(event))
            else:
                audit.see(event)
        if audit.certified is None or audit.verdict != self.verdict:
            raise EvidenceError("verdict", CHECKS["verdict"])
        return audit.certified

    def _detail(
        self, verdict: Verdict, action: Action | None, certificate: Certificate | None
    ) -> str | None:
        if verdict.status in ("abstained", "rejected") and verdict.reason in REASONS:
            return self._why_refused(verdict)
        sentence = CHECKS.get(verdict.reason or "")
        sentence = sentence or describe(verdict, self.terms, action, certificate)
        if self.topic:
            return f"{sentence}: {self.topic.name}"
        if verdict.status not in ("abstained", "rejected"):
            return sentence
        sentences = [sentence]
        has_own_finder = self.terms.shape and any(t.is_custom for t in self.terms.protocol.tiers)
        is_unproposed = all(trial.source != "finder" for trial in self._latest_trials)
        if verdict.reason == "exhausted" and has_own_finder and is_unproposed:
            sentences.append("No finder yielded `probe.propose(action)`")
        if self.start.version > 1 and self._latest_trials:
            closest = max(self._latest_trials, key=lambda each: closeness(self.certificate(each)))
            miss, tried = self.blobs.miss(closest), self.action(closest)
            sentences.append(why_missed(self.terms, closest, tried, miss))
        first = next(iter(self.events()), None)
        if verdict.status == "abstained" and isinstance(first, Restored):
            sentences.append(coarseness(first.largest_logit, self.terms.protocol))
        return ". ".join(filter(None, sentences))

    @cached_property
    def _latest_trials(self) -> list[Trial]:
        """Since the last admission. Earlier ones missed at steps that the reply then got past."""
        later = takewhile(lambda event: not isinstance(event, Admitted), [*self.events()][::-1])
        return _without_segments(later)[::-1]

    def _why_refused(self, verdict: Verdict) -> str:
        sentence = describe(verdict, self.terms, None, None)
        obey, last, refusal = self.terms.obey, [*self.events()][-1], None
        if obey and isinstance(last, Trial) and self.reply(last):
            refused = self.replayed[-1] if last.source == "segment" else self._logged(last)
            _, action, reply = parts_of(refused)
            refusal = why_too_far(obey, action, reply) or why_refused(
                self.subject, obey, action, reply
            )
        elif obey and isinstance(last, Trial) and last.reply:  # a proof withholds the reply
            refusal = why_too_far_by_facts(obey, last.reply)
        return f"{sentence}: {refusal.cause}" if refusal else str(sentence)

    def outcome(self) -> Outcome:
        verdict = self.verdict
        if verdict is None:
            raise BadInput(f"the run {self.id} has not ended")
        subject = action = certificate = released = None
        if verdict.status == "failed_closed":
            with suppress(EvidenceError):  # damaged evidence may be the very reason
                subject = self.subject
            with suppress(EvidenceError):
                released = self.partial_text
        else:
            subject, released = self.subject, self.partial_text
            if self._latest_trials:
                certificate = self.certificate(self._latest_trials[-1])
                action = None if verdict.status == "abstained" else self.last_action
        release = self.release
        reply = self.reply(self.trials[-1]) if release else None
        reasoning, text = self.subject.parts_of(release.text) if release else ("", None)
        if released and subject:
            reasoning, released = ReasoningSplitter(subject.reasoning_tags).read(released)
        answer = (released or None) if text is None else text
        steered = None
        if reply and action:
            steered = SteeredStep.all_of(reply, action, self.subject, in_answer=True)
        return Outcome(
            run_id=self.id,
            status=verdict.status,
            reason=verdict.reason,
            detail=self._detail(verdict, action, certificate),
            tier=verdict.tier,
            text=text,
            reasoning=reasoning or None,
            continuation=release.continuation if release and release.continuation_ids else None,
            target=subject.target if subject else "",
            prompt_ids=subject.prompt_ids if subject else (),
            candidates=subject.cell.answers if subject else (),
            candidate_ids=subject.candidate_ids if subject else (),
            action=action,
            certificate=certificate,
            protocol=self.terms.protocol,
            model=self.terms.model,
            rule=subject.cell.rule if subject else None,
            reply_ids=reply.ids if reply else None,
            steered=steered,
            ending=reply.ending if reply else None,
            subject_token=self.terms.subject_token,
            policy=self.terms.policy,
            topic=self.topic.name if self.topic else None,
            fallback=self.fallback if self.topic else None,
            sampling=subject.cell.sampling if subject else None,
            logprobs=reply.logprobs or None if reply else None,
            released=released or None,
            appended=subject.appended_to(answer) if subject and answer is not None else None,
        )


def _without_segments(events: Iterable[Event]) -> list[Trial]:
    return [each for each in events if isinstance(each, Trial) and each.source != "segment"]
