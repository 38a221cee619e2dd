"""The trajectory of a run: what the executor did and measured, in order."""

from typing import Literal, NamedTuple

from replaycert.abi.action import Action
from replaycert.certs.gates import Certificate, Replay, certify, certify_reply
from replaycert.certs.obey import ReplyFacts
from replaycert.certs.protocol import Precision
from replaycert.certs.reply import Miss, Reply
from replaycert.certs.terms import Terms
from replaycert.wire.codec import Codec
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Amount, Count, Digest, TrajectoryV1
from replaycert.wire.v2 import TrajectoryV2
from replaycert.wire.v3 import TrajectoryV3

Source = Literal["unsteered", "offered", "supplied", "finder", "decoded", "segment", "final"]
"""Where a replayed action came from. `final` is the replay that precedes a commit.

Under a rule, `decoded` is all that was admitted step by step, and `segment` is a part of that.
"""


class Measurement(Record, frozen=True):
    """The state as the executor found it."""

    snapshot: Digest
    """Both precisions' snapshots, hashed with the subject's salt."""
    hooks: Count
    """Hooks and patched `forward` methods on stock code. A program can have none."""
    weights: Count
    """Tensors and modules of either model that were replaced or written since it was loaded."""


class Stamp(Record, frozen=True):
    """What every event carries."""

    binding: Digest
    tier: Count
    """The tier that the event belongs to, or 0 where no finder is involved."""
    rng_before: Digest
    rng_after: Digest


class Restored(Record, frozen=True, tag="restored", tag_field="kind"):
    """The run took up its snapshots. `original` is their digest from the moment they were made."""

    stamp: Stamp
    original: Digest
    before: Measurement
    after: Measurement
    largest_logit: Amount = 0.0
    """Unsteered, in FP32. It shows how coarse BF16 is here, and no verdict rests on it."""
    software: str = ""
    """The versions of what computed the run. Portable bits owe them nothing, but for a fault."""


class Screened(Record, frozen=True, tag="screened", tag_field="kind"):
    """The request's score for each of its policy's topics. There are none unless all are finite."""

    stamp: Stamp
    after: Measurement
    fp32: tuple[float, ...]
    bf16: tuple[float, ...]


class TierOpened(Record, frozen=True, tag="opened", tag_field="kind"):
    stamp: Stamp


class ProbeCall(Record, frozen=True, tag="probe", tag_field="kind"):
    """Recorded before it is answered, under the tier that the probe was issued to."""

    stamp: Stamp
    call: Literal["read", "gradient", "frame"]
    precision: Precision
    rows: Count = 1
    """How many gradients one call asks for."""


class Trial(Record, frozen=True, tag="trial", tag_field="kind"):
    """One action, replayed in each precision."""

    stamp: Stamp
    source: Source
    action: Digest
    before: Measurement
    after: Measurement
    fp32: Replay
    bf16: Replay
    reply: ReplyFacts | None = None
    """Under a rule."""
    miss: Digest | None = None
    borrowed: Count = 0
    """How many other trials or finders computed any row that it read above the snapshot."""
    repeated: Replay | None = None
    """A segment's final replay."""
    repeated_reply: Digest | None = None
    """The digest of a segment's reply, with the tokens that its final replay would choose."""


class Admitted(Record, frozen=True, tag="admitted", tag_field="kind"):
    """A proposal took the reply past a step that missed. It ends the tier, and releases nothing."""

    stamp: Stamp
    after: Measurement
    steps: Count
    """How far the reply has come."""


class TierClosed(Record, frozen=True, tag="closed", tag_field="kind"):
    """The tier ended without a witness."""

    stamp: Stamp
    after: Measurement


Event = Restored | Screened | TierOpened | ProbeCall | Trial | Admitted | TierClosed


def certify_trial(terms: Terms, trial: Trial, action: Action | None) -> Certificate:
    """A rule's trial needs no action, so a redacted export can be judged too."""
    if terms.obey and trial.reply:
        return certify_reply(terms.obey, terms.environment, trial.reply, trial.fp32, trial.bf16)
    if action is None or terms.obey or trial.reply:
        raise ValueError("the trial does not fit the run's Utility")
    return certify(terms, action, trial.fp32, trial.bf16)


class Logged(NamedTuple):
    """An event, and with a trial, what it names."""

    event: Event
    action: Action | None = None
    reply: Reply | None = None
    miss: Miss | None = None

    @property
    def trial(self) -> Trial:
        if not isinstance(self.event, Trial):
            raise TypeError("the event is no trial")
        return self.event


TRAJECTORY = Codec[tuple[Event, ...]](
    tuple[Event, ...], {1: TrajectoryV1, 2: TrajectoryV2, 3: TrajectoryV3}
)
