"""The entries of the log.

A run is a start, any progress and segments, a decision and at most one commit. A study is a seal,
any observations and at most one conclusion; its runs name it in their starts. A `LogEntry` belongs
to neither, and records what was done to the log itself.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from replaycert.certs.summary import TrialSummary
from replaycert.certs.terms import Terms
from replaycert.wire import v3
from replaycert.wire.codec import LATEST, Codec, version_of
from replaycert.wire.encoding import Record, decode_part, digest
from replaycert.wire.v1 import Count, Digest, EntryV1, Id, Ids, ReleaseV1, Time
from replaycert.wire.v2 import EntryV2
from replaycert.wire.v3 import EntryV3

MAX_ENTRY_BYTES = 65_535
MAX_BLOB_BYTES = 256 * 2**20
MAX_PROOFS_BYTES = 16 * 2**20
"""Of one part of an export."""

Status = Literal["certified", "committed", "abstained", "rejected", "failed_closed"]


class Verdict(Record, frozen=True):
    status: Status
    reason: Annotated[str, Meta(max_length=100)] | None = None
    """The gate or check that failed, why the run abstained, or `unsteered`."""
    tier: Count = 0
    action: Digest | None = None
    """The witness, if there is one."""


INTERRUPTED = Verdict("failed_closed", "interrupted")
TRANSIENT = "cancelled", "deadline", "memory"
"""The reasons to abstain that are not in the request, so that another try could succeed."""


class Attempt(Record, frozen=True):
    """Which item of which study a run belongs to, and which try at it this is."""

    study: Id
    item: Count
    number: Count


class TokenTerms(Record, frozen=True):
    """What is public of the named bearer token that asked a daemon for a run."""

    name: v3.TokenName
    id: Id
    """Drawn with the token, so that a later one of the same name is another."""


class RunEntry(Record, frozen=True, kw_only=True, tag_field="kind"):
    version: int = LATEST
    run_id: Id
    step: Count
    """The entry's place within its run, from 0, so that a missing one shows."""
    time: Time

    @property
    def id(self) -> str:
        return self.run_id


class Start(RunEntry, frozen=True, kw_only=True, tag="start"):
    terms: Terms
    attempt: Attempt | None
    token: TokenTerms | None = None
    """Whose run it is. None for the operator's, as all are before format version 3."""


class Progress(RunEntry, frozen=True, kw_only=True, tag="progress"):
    """The next stretch of the trajectory, so that a crash loses no proposal that missed."""

    trajectory: Digest
    trials: tuple[TrialSummary, ...] = ()
    """What is public of the trials in it, from format version 3."""


class Segment(Progress, frozen=True, kw_only=True, tag="segment"):
    """Releases the next part of a reply. The run's commit releases the whole of it."""

    release: Digest


class Decision(RunEntry, frozen=True, kw_only=True, tag="decision"):
    trajectory: Digest | None
    """None if nothing happened after the last entry."""
    verdict: Verdict
    trials: tuple[TrialSummary, ...] = ()
    statement: Digest | None = None
    """Of what its receipt states, from format version 3. None if it is left to the commit."""


class CommitAttempt(RunEntry, frozen=True, kw_only=True, tag="commit"):
    """The one attempt to commit a certified run. It ends `committed` or `failed_closed`."""

    trajectory: Digest
    verdict: Verdict
    release: Digest | None
    statement: Digest | None = None


class Release(Record, frozen=True):
    """The text that a commit or a segment released. It is salted like the subject."""

    salt: Digest
    text: str
    continuation: str
    """Further text, generated with no more writes. Nothing certifies it."""
    continuation_ids: Ids


class StudyEntry(Record, frozen=True, kw_only=True, tag_field="kind"):
    version: int = LATEST
    study_id: Id
    step: Count
    time: Time

    @property
    def id(self) -> str:
        return self.study_id


class Heading(Record, frozen=True):
    """What is public of a study's plan."""

    kind: str
    model: str
    cells: Count


class Seal(StudyEntry, frozen=True, kw_only=True, tag="seal"):
    """Fixes what a study will do and how it will be judged, before any of it runs."""

    plan: Digest
    inputs: tuple[Digest, ...]
    """The study's text, in private blobs."""
    heading: Heading | None = None
    """From format version 3. Before it, the plan itself was public."""


class Observation(StudyEntry, frozen=True, kw_only=True, tag="observation"):
    record: Digest


class Conclusion(StudyEntry, frozen=True, kw_only=True, tag="conclusion"):
    status: Literal["pass", "fail", "invalid", "fitted", "measured"]
    reasons: tuple[str, ...]


class LogEntry(Record, frozen=True, kw_only=True, tag_field="kind"):
    """A store files it under its kind, so `entries_of(Restore.kind())` gives every restore."""

    version: int = LATEST
    step: Count
    """How many of its kind the log holds before it."""
    time: Time

    @classmethod
    def kind(cls) -> str:
        return str(cls.__struct_config__.tag)

    @property
    def id(self) -> str:
        return self.kind()


class Restore(LogEntry, frozen=True, kw_only=True, tag="restore"):
    """The operator accepts that the log no longer extends a checkpoint that was signed."""

    lost_size: int
    lost_root: Digest


class Rotation(LogEntry, frozen=True, kw_only=True, tag="rotation"):
    """The verifier key `new` signs every checkpoint that covers this entry."""

    old: str
    new: str


class Erasure(LogEntry, frozen=True, kw_only=True, tag="erasure"):
    """The private blobs of these runs are gone, and none of them has a later entry."""

    runs: tuple[Id, ...]


Entry = (
    (Start | Progress | Segment | Decision | CommitAttempt)
    | (Seal | Observation | Conclusion)
    | (Restore | Rotation | Erasure)
)

ENTRY = Codec[Entry](Entry, {1: EntryV1, 2: EntryV2, 3: EntryV3})
RELEASE = Codec[Release](Release, {1: ReleaseV1})


class _StoredTerms(msgspec.Struct):
    terms: msgspec.Raw


_STORED_TERMS = msgspec.msgpack.Decoder(_StoredTerms)


def read_entry(data: bytes) -> Entry:
    return ENTRY.read(data, version_of(data))


def write_entry(entry: Entry) -> bytes:
    return ENTRY.write(entry, entry.version)


def stored_binding(start: bytes) -> bytes:
    """The digest of a run's terms, over the very bytes that its start holds."""
    return digest("binding", bytes(decode_part(start, _STORED_TERMS).terms))
