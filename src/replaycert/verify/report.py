"""What a verification found, and what it left unchecked."""

from typing import Any, Literal

from replaycert.audit.entry_range import Completeness
from replaycert.audit.period import Period
from replaycert.certs.custom_utility import CustomUtility
from replaycert.certs.entries import Restore
from replaycert.certs.json_values import to_json_values
from replaycert.certs.protocol import Protocol
from replaycert.certs.terms import ModelIdentity
from replaycert.rules.policy import Policy
from replaycert.verify.replays import ReplayLevel
from replaycert.wire.encoding import Record


class ProtocolInForce(Record, frozen=True):
    protocol: Protocol
    digest: bytes
    runs: int
    laxer: tuple[str, ...]
    """Each setting that admits more than the shipped protocol of the same Utility."""
    studies: int = 0


class UtilityFound(Record, frozen=True):
    """A user's own."""

    utility: CustomUtility
    checked: tuple[str, ...]
    """The conditions that its class derived again from the logged scores."""
    not_checked: tuple[str, ...]
    """Those that any trial only states."""


class PolicyInForce(Record, frozen=True):
    name: str
    digest: bytes
    runs: int
    policy: Policy | None
    """None if it is withheld."""


class StudyFound(Record, frozen=True):
    study_id: str
    kind: str
    model: str
    protocol: str | None
    cells: int
    needs: str | None
    """What its plan asks of a Pass. None if that is withheld, and its verdict is only as signed."""
    skipped: int = 0
    status: str = "sealed"
    """`unfinished` once a run has begun, and then the verdict as it was recomputed."""
    reasons: tuple[str, ...] = ()
    retried: int = 0
    not_rehashed: int = 0
    replayed: ReplayLevel | None = None
    """The level that its steps reached, if they were measured again."""


class DetectionChance(Record, frozen=True):
    """If this many runs or more were false, the draw would have met one with at least `chance`."""

    false_runs: int
    share: float
    """Of the runs that can be replayed."""
    chance: float


class ReplaySample(Record, frozen=True, kw_only=True):
    """The runs that were replayed, where only some were asked for."""

    named: tuple[str, ...]
    drawn: tuple[str, ...]
    """At random and without replacement, from those that can be replayed and were not named."""
    replayable: int
    erased: int
    without_numbers: int
    """Open or failed closed. Like the erased, they are in no draw, which says nothing of them."""
    catches: tuple[DetectionChance, ...]


class Verification(Record, frozen=True, kw_only=True):
    status: Literal["verified", "inconclusive"]
    origin: str
    size: int
    """How many entries the checkpoint covers."""
    entries: int
    """How many of them were checked."""
    runs: dict[str, int]
    """By status. `open` counts runs with no verdict yet."""
    interrupted: int
    """How many of those that failed closed were only cut off."""
    partial: int
    """How many released part of a reply in segments, and have not committed the whole."""
    erased: int = 0
    """How many of the runs were erased, and so were not checked."""
    studies: tuple[StudyFound, ...]
    protocols: tuple[ProtocolInForce, ...]
    utilities: tuple[UtilityFound, ...] = ()
    policies: tuple[PolicyInForce, ...] = ()
    period: Period | None = None
    """The one that an export is of."""
    complete: Completeness | None = None
    """Whether that export is proved to hold all of it."""
    reaches: int | None = None
    """The time of the latest entry in its range of the log."""
    restores: tuple[Restore, ...] = ()
    """Each time that the operator accepted the loss of signed entries."""
    keys: tuple[str, ...] = ()
    """Every verifier key that the log has had, in order."""
    models: tuple[ModelIdentity, ...]
    replayed: dict[str, int]
    """Runs by the level that their replay reached."""
    sample: ReplaySample | None = None
    inconclusive: tuple[str, ...]
    """The runs whose gates miss here, and the studies that end otherwise, within drift."""
    not_checked: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = to_json_values(self)
        return document
