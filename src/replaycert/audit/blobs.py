"""What entries refer to, checked against its digest and read in the version of its entry."""

from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator

from replaycert.abi.abi import Abi
from replaycert.abi.action import Action
from replaycert.certs.cell import Cell
from replaycert.certs.entries import (
    RELEASE,
    CommitAttempt,
    Decision,
    Entry,
    Observation,
    Progress,
    Release,
    Seal,
    Segment,
    Start,
)
from replaycert.certs.events import TRAJECTORY, Event, Trial
from replaycert.certs.reply import MISS, REPLY, WRITES, Miss, Reply
from replaycert.certs.study import INPUTS, STUDY_EVENT, StudyEvent
from replaycert.certs.terms import SUBJECT, Subject
from replaycert.errors import EvidenceError
from replaycert.wire.encoding import Domain, digest, is_private
from replaycert.wire.v3 import SALT_BYTES


class Blobs:
    def __init__(
        self,
        fetch: Callable[[bytes], bytes | None],
        is_redacted: bool = False,
        erased: Container[str] = (),
    ) -> None:
        self.fetch = fetch
        self.is_redacted = is_redacted
        """Whether every private blob is withheld. If not, a missing one is damage."""
        self.erased = erased
        """The ids of the runs that the log says were erased."""

    def of(self, run_id: str) -> "Blobs":
        """As one run sees them. To one that was erased, they are redacted."""
        return Blobs(self.fetch, True, (run_id,)) if run_id in self.erased else self

    def read(self, domain: Domain, name: bytes) -> bytes:
        data = self.fetch(name)
        if data is None:
            raise EvidenceError("blob", f"the {domain} {name.hex()} is missing")
        if digest(domain, data) != name:
            check = "action" if domain == "action" else "blob"
            raise EvidenceError(check, f"the {domain} {name.hex()} is not what was logged")
        return data

    def record(self, domain: Domain, name: bytes, version: int) -> bytes:
        """A trajectory, a plan or an observation, without the salt before it."""
        data = self.read(domain, name)
        return data[SALT_BYTES:] if version >= 3 else data

    def action(
        self, name: bytes, version: int, has_rule: bool = False, abi: Abi | None = None
    ) -> Action:
        if _domain_of_action(version, has_rule) == "action":
            blob = self.read("action", name)
        else:
            blob = WRITES.read(self.read("writes", name), 2).action
        return Action.from_blob(blob, abi.layers, abi.positions) if abi else Action.from_blob(blob)

    def action_of(self, trial: Trial, version: int, abi: Abi | None = None) -> Action:
        return self.action(trial.action, version, trial.reply is not None, abi)

    def reply(self, trial: Trial, version: int) -> Reply | None:
        return REPLY.read(self.read("reply", trial.reply.digest), version) if trial.reply else None

    def miss(self, trial: Trial) -> Miss | None:
        return MISS.read(self.read("miss", trial.miss), 2) if trial.miss else None

    def subject(self, name: bytes, version: int) -> Subject:
        return SUBJECT.read(self.read("subject", name), version)

    def events(self, entry: Progress | Decision | CommitAttempt) -> tuple[Event, ...]:
        if entry.trajectory is None:
            return ()
        data = self.record("trajectory", entry.trajectory, entry.version)
        return TRAJECTORY.read(data, entry.version)

    def release(self, entry: CommitAttempt | Segment) -> Release | None:
        if entry.release is None:
            return None
        return RELEASE.read(self.read("release", entry.release), entry.version)

    def inputs(self, seal: Seal) -> Iterator[tuple[Cell, ...]]:
        """A study's cells, a megabyte or so at a time."""
        for name in seal.inputs:
            yield INPUTS.read(self.read("inputs", name), seal.version).cells

    def study_event(self, entry: Observation) -> StudyEvent:
        return STUDY_EVENT.read(
            self.record("observation", entry.record, entry.version), entry.version
        )

    def held(self, entry: Entry) -> Iterator[tuple[Domain, bytes, bytes]]:
        """The domain, name and bytes of each blob of an entry, but for those that are withheld."""
        own = self.of(entry.id)
        for domain, name in own.references(entry):
            if not (own.is_redacted and is_private(domain, entry.version)):
                yield domain, name, self.read(domain, name)

    def require_whole(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            deque(self.held(entry), maxlen=0)

    def references(self, entry: Entry) -> Iterator[tuple[Domain, bytes]]:
        """Every blob that an entry needs. One that names others comes before them."""
        match entry:
            case Start():
                yield "subject", entry.terms.subject
            case CommitAttempt(
                release=None
            ):  # a final replay that differed keeps no blob of its own
                yield "trajectory", entry.trajectory
            case Progress() | Decision() | CommitAttempt() if entry.trajectory:
                yield "trajectory", entry.trajectory
                if not (self.is_redacted and is_private("trajectory", entry.version)):
                    for event in self.events(entry):
                        yield from _named_by(event, entry.version)
            case Seal():
                yield "plan", entry.plan
                for name in entry.inputs:
                    yield "inputs", name
            case Observation():
                yield "observation", entry.record
        if isinstance(entry, CommitAttempt | Segment) and entry.release:
            yield "release", entry.release


def _domain_of_action(version: int, has_rule: bool) -> Domain:
    return "writes" if has_rule or version >= 3 else "action"


def _named_by(trial: Event, version: int) -> Iterator[tuple[Domain, bytes]]:
    if not isinstance(trial, Trial):
        return
    yield _domain_of_action(version, trial.reply is not None), trial.action
    if trial.reply:
        yield "reply", trial.reply.digest
    if trial.miss:
        yield "miss", trial.miss
