"""All the text that a log has released, read quickly: a reply costs one small blob.

The entries are proved against the checkpoint, and each blob against its digest. No run is audited.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import msgspec
from msgspec import Struct

from replaycert.audit.period import Period
from replaycert.certs.entries import RELEASE
from replaycert.certs.terms import Subject
from replaycert.errors import BadInput
from replaycert.verify.signed_log import SignedLog
from replaycert.wire.codec import version_of
from replaycert.wire.encoding import decode_part
from replaycert.wire.v1 import Digest, Time


class _ReplyRule(Struct):
    thinks: bool = False


class _ReplyTerms(Struct):
    subject: Digest
    rule: _ReplyRule | None = None


class _ReplyEntry(Struct):
    """As much of any entry as leads to a reply. These keys are the same in every format."""

    kind: str
    version: int
    time: Time
    run_id: str = ""
    terms: _ReplyTerms | None = None
    release: Digest | None = None


_ENTRY = msgspec.msgpack.Decoder(_ReplyEntry)


class PastReply(NamedTuple):
    run_id: str
    version: int
    subject: bytes
    thinks: bool
    releases: list[bytes]
    """That of its commit, or else those of its segments."""


class PastReplies:
    """Newest first. A run that released nothing, or was erased, has none."""

    def __init__(self, log: SignedLog, period: Period, limit: int | None = None) -> None:
        self._blobs = log.blobs()
        if self._blobs.is_redacted:
            raise BadInput("this export withholds its replies. Ask for one that is not redacted")
        runs = _runs_in(log, period)
        released = (each for each in reversed(runs.values()) if each.releases)
        kept = (each for each in released if each.run_id not in self._blobs.erased)
        self._replies = list(islice(kept, limit))

    def __len__(self) -> int:
        return len(self._replies)

    def __iter__(self) -> Iterator[PastReply]:
        return iter(self._replies)

    def text_of(self, reply: PastReply) -> str:
        """With any reasoning, calls and uncertified continuation."""
        stored = (self._blobs.read("release", name) for name in reply.releases)
        releases = (RELEASE.read(data, reply.version) for data in stored)
        return "".join(each.text + each.continuation for each in releases)

    def subject_of(self, reply: PastReply) -> Subject:
        """It holds the prompt and the whole policy, so it is slow to read."""
        return self._blobs.subject(reply.subject, reply.version)


def _runs_in(log: SignedLog, period: Period) -> dict[str, PastReply]:
    runs: dict[str, PastReply] = {}
    for _, data in log.entries(again=True):
        version_of(data)
        entry = decode_part(data, _ENTRY)
        if entry.terms and period.holds(entry.time):
            thinks = entry.terms.rule is not None and entry.terms.rule.thinks
            run = PastReply(entry.run_id, entry.version, entry.terms.subject, thinks, [])
            runs[entry.run_id] = run
        elif entry.release and entry.run_id in runs:
            releases = runs[entry.run_id].releases
            if entry.kind == "commit":
                releases.clear()
            releases.append(entry.release)
    return runs
