"""What entries refer to, checked against its digest and read in the version of its entry."""

from collections.abc import Callable, Iterator

from replaycert.abi.action import Action
from replaycert.certs.cell import Cell
from replaycert.certs.entries import (
    RELEASE,
    Commit,
    Decision,
    Entry,
    Observation,
    Progress,
    Release,
    Seal,
    Start,
)
from replaycert.certs.events import TRAJECTORY, Event, Trial
from replaycert.certs.study import INPUTS, STUDY_EVENT, StudyEvent
from replaycert.certs.terms import SUBJECT, Subject
from replaycert.errors import EvidenceError
from replaycert.wire.encoding import Domain, digest


class Blobs:
    def __init__(self, fetch: Callable[[bytes], bytes | None]) -> None:
        self.fetch = fetch

    def read(self, domain: Domain, name: bytes) -> bytes:
        data = self.fetch(name)
        if data is None:
            raise EvidenceError("blob", f"the {domain} {name.hex()} is missing")
        if digest(domain, data) != name:
            check = "action" if domain == "action" else "blob"
            raise EvidenceError(check, f"the {domain} {name.hex()} is not what was logged")
        return data

    def action(self, name: bytes) -> Action:
        return Action.from_blob(self.read("action", name))

    def subject(self, name: bytes, version: int) -> Subject:
        return SUBJECT.read(self.read("subject", name), version)

    def events(self, entry: Progress | Decision | Commit) -> tuple[Event, ...]:
        return TRAJECTORY.read(self.read("trajectory", entry.trajectory), entry.version)

    def release(self, commit: Commit) -> Release | None:
        if commit.release is None:
            return None
        return RELEASE.read(self.read("release", commit.release), commit.version)

    def inputs(self, seal: Seal) -> Iterator[tuple[Cell, ...]]:
        """A study's cells, a megabyte or so at a time."""
        for name in seal.inputs:
            yield INPUTS.read(self.read("inputs", name), seal.version).cells

    def study_event(self, entry: Observation) -> StudyEvent:
        return STUDY_EVENT.read(self.read("observation", entry.record), entry.version)

    def references(self, entry: Entry) -> Iterator[tuple[Domain, bytes]]:
        """Every blob that an entry needs."""
        match entry:
            case Start():
                yield "subject", entry.terms.subject
            case Progress() | Decision() | Commit():
                yield "trajectory", entry.trajectory
                for event in self.events(entry):
                    if isinstance(event, Trial):
                        yield "action", event.action
            case Seal():
                yield "plan", entry.plan
                for name in entry.inputs:
                    yield "inputs", name
            case Observation():
                yield "observation", entry.record
        if isinstance(entry, Commit) and entry.release:
            yield "release", entry.release
