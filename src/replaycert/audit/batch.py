"""Entries and blobs that become durable together."""

import secrets
from collections.abc import Sequence

from replaycert.certs.entries import RELEASE, Entry, Release
from replaycert.certs.events import TRAJECTORY, Event, Logged, Trial
from replaycert.certs.reply import Writes
from replaycert.certs.summary import TrialSummary, summarise
from replaycert.certs.terms import Subject, Terms
from replaycert.wire.codec import LATEST
from replaycert.wire.encoding import Domain, digest
from replaycert.wire.v3 import SALT_BYTES


class Batch:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.blobs: dict[bytes, bytes] = {}

    def keep(self, domain: Domain, data: bytes) -> bytes:
        name = digest(domain, data)
        self.blobs[name] = data
        return name

    def keep_salted(self, domain: Domain, record: bytes) -> bytes:
        """For a record with no salt of its own."""
        return self.keep(domain, secrets.token_bytes(SALT_BYTES) + record)

    def keep_release(self, release: Release) -> bytes:
        return self.keep("release", RELEASE.write(release, LATEST))

    def keep_trajectory(self, events: Sequence[Event]) -> bytes:
        return self.keep_salted("trajectory", TRAJECTORY.write(tuple(events), LATEST))

    def keep_trials(
        self, events: Sequence[Logged], terms: Terms, subject: Subject
    ) -> tuple[TrialSummary, ...]:
        """Keep what the trials among these name. Returns what is public of them."""
        summaries = []
        for event, action, reply, miss in events:
            if action:
                self.keep("writes", Writes.blob_of(action, subject.salt))
            if reply:
                self.keep("reply", reply.blob)
            if miss:
                self.keep("miss", miss.blob)
            if isinstance(event, Trial):
                summaries.append(summarise(terms, event, action))
        return tuple(summaries)
