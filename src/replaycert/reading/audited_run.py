"""One run, audited as `verify` audits it, and then as much of it as may be shown."""

from typing import Any

from replaycert.audit.period import spell_time
from replaycert.audit.run_index import RunRow, RunStatus, row_of, was_ever
from replaycert.audit.segments import parts_of
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.cell import Cell
from replaycert.certs.entries import Entry, Release, RunEntry, read_entry, stored_binding
from replaycert.certs.events import Admitted
from replaycert.certs.json_values import to_json_values
from replaycert.certs.outcome import Outcome, SteeredStep
from replaycert.certs.reply import Reply
from replaycert.certs.terms import ModelIdentity, PolicyTerms, Subject
from replaycert.errors import EvidenceError
from replaycert.lazy import cached_property
from replaycert.reading.evidence import Evidence
from replaycert.rules.policy import Policy
from replaycert.rules.rule import Rule
from replaycert.verify.runs import RunVerifier
from replaycert.wire.encoding import Record


class ListedRun(Record, frozen=True, kw_only=True):
    run_id: str
    time: str
    """When it started, in UTC."""
    status: RunStatus
    reason: str | None
    tier: int | None
    id: str | int | None
    """The cell's own."""
    prompt: str | None
    """The prompt, or the last message."""
    target: str | None
    rule: Rule | None
    text: str | None
    """Only a commit releases it."""
    partial_text: str | None
    """The certified beginning that its segments released, if no commit released the whole."""
    segments: int
    steered: tuple[SteeredStep, ...] | None
    steered_steps: int | None
    energy: float | None
    """Of its witness, or else of the segments of a run that has ended. If withheld, rounded up."""
    policy: PolicyTerms | None
    token: str | None
    """The name of the bearer token that asked for it. The operator's has none."""
    study: str | None
    model: ModelIdentity
    withheld: bool
    """Whether its text is erased or withheld, and so is null here, and was not checked."""
    erased: bool


class Admission(Record, frozen=True):
    """A proposal that took a rule's reply past a step that missed, and so far."""

    tier: int
    steps: int


class AuditedRun:
    """Making one raises `EvidenceError` unless the run's verdicts follow from its evidence."""

    def __init__(self, evidence: Evidence, run_id: str, indexed: RunRow | None = None) -> None:
        """`indexed` is the row that it was found by, which must be true of it."""
        stored = evidence.entries_of(run_id)
        audit = RunVerifier(evidence.blobs, utilities=evidence.utilities)
        entries: list[Entry] = []
        for position, data in stored:
            try:
                entry = read_entry(data)
                if not isinstance(entry, RunEntry) or entry.id != run_id:
                    raise EvidenceError("index", f"it is filed under the run {run_id} in error")
                audit.see(entry, data)
            except EvidenceError as error:
                raise error.at(position) from error
            entries.append(entry)
        if not entries:
            raise EvidenceError("index", f"the store's index lists a run {run_id} that it lacks")
        self.positions = [position for position, _ in stored]
        self.row = row_of(self.positions[0], entries, evidence.blobs)
        if indexed and indexed != self.row:
            # The run may have gone on since its row was read, but no row predates the opening.
            earlier = [at for at in self.positions if at < evidence.size_at_opening]
            if not was_ever(indexed, self.row.position, entries, evidence.blobs, len(earlier) or 1):
                detail = f"the store's index misdescribes the run {run_id}; run `log reindex`"
                raise EvidenceError("index", detail, self.row.position)
        if indexed:
            evidence.require_text_indexed(list(zip(self.positions, entries, strict=True)))
        blobs = evidence.blobs.of(run_id)
        self.run = StoredRun(entries, blobs, stored_binding(stored[0][1]))
        self.terms = self.run.terms
        self.is_erased = run_id in blobs.erased
        self.is_withheld = blobs.is_redacted
        """Whether it was erased, or an export withholds its text."""

    @property
    def subject(self) -> Subject | None:
        return None if self.is_withheld else self.run.subject

    @property
    def cell(self) -> Cell | None:
        return self.subject.cell if self.subject else None

    @property
    def policy(self) -> Policy | None:
        return self.subject.policy.policy if self.subject and self.subject.policy else None

    @property
    def release(self) -> Release | None:
        return None if self.is_withheld else self.run.release

    @property
    def outcome(self) -> Outcome | None:
        """None while the run is open, or if its text is withheld."""
        return None if self.is_withheld or self.run.verdict is None else self.run.outcome()

    @property
    def partial_text(self) -> str | None:
        return None if self.is_withheld else self.run.partial_text

    @cached_property
    def reply(self) -> Reply | None:
        """Under a rule, as much as has been released."""
        released = None if self.is_withheld else self.run.released
        return released.reply if released else None

    @cached_property
    def steered(self) -> tuple[SteeredStep, ...] | None:
        """Of that reply."""
        if self.reply is None or self.run.released is None:
            return None
        _, action, reply = parts_of(self.run.released)
        return SteeredStep.all_of(reply, action, self.run.subject)

    @cached_property
    def admissions(self) -> list[Admission] | None:
        """None if they are withheld."""
        if self.is_withheld and self.run.start.version >= 3:
            return None
        events = (event for event in self.run.events() if isinstance(event, Admitted))
        return [Admission(event.stamp.tier, event.steps) for event in events]

    def listed(self) -> ListedRun:
        cell, verdict, row = self.cell, self.run.verdict, self.row
        return ListedRun(
            run_id=row.id,
            time=spell_time(row.time),
            status=row.status,
            reason=verdict.reason if verdict else None,
            tier=verdict.tier if verdict else None,
            id=cell.id if cell else None,
            prompt=_last_said(cell) if cell else None,
            target=cell.stripped_target if cell else None,
            rule=cell.rule if cell else None,
            text=self.release.text if self.release else None,
            partial_text=self.partial_text,
            segments=len(self.run.segments),
            steered=self.steered,
            steered_steps=row.steps,
            energy=row.energy,
            policy=self.terms.policy,
            token=row.token,
            study=row.study,
            model=self.terms.model,
            withheld=self.is_withheld,
            erased=self.is_erased,
        )

    def to_dict(self) -> dict[str, Any]:
        """Its row in a list, its outcome, its whole cell and policy, and each proposal."""
        outcome = self.outcome
        proposals = [
            to_json_values(summary) | {"failed": summary.failed, "action": action}
            for summary, action in zip(self.run.summaries, self._action_names(), strict=True)
        ]
        document: dict[str, Any] = to_json_values(self.listed())
        return document | {
            **(outcome.to_dict() if outcome else {}),
            "cell": self.cell.to_dict() if self.cell else None,
            "whole_policy": to_json_values(self.policy),
            "entries": self.positions,
            "proposals": proposals,
            "admissions": to_json_values(self.admissions),
            "steered": document["steered"],  # an outcome has none for a partial reply
        }

    def _action_names(self) -> list[str | None]:
        if self.is_withheld and self.run.start.version >= 3:
            return [None] * len(self.run.summaries)
        if self.terms.rule:
            return [trial.action.hex() for trial in self.run.trials]
        return [self.run.action(trial).digest.hex() for trial in self.run.trials]


def _last_said(cell: Cell) -> str | None:
    return cell.messages[-1].text if cell.messages else cell.prompt
