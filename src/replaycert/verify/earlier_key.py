"""Opening a receipt's or an export's checkpoint, which may be older than the auditor's key."""

from typing import NamedTuple

from replaycert.audit.checkpoint import Checkpoint, Verifier
from replaycert.errors import EvidenceError

RETIRED = "that the key which signed this has not leaked: it is retired, and could still forge it"


class OpenedCheckpoint(NamedTuple):
    checkpoint: Checkpoint
    key: Verifier
    """One that opens it."""
    not_checked: tuple[str, ...] = ()


def open_across_rotations(note: bytes, key: Verifier, later: bytes | None) -> OpenedCheckpoint:
    """The handovers in a `later` checkpoint lead back from `key` to those before it."""
    if later is None:
        try:
            return OpenedCheckpoint(key.open(note), key)
        except EvidenceError as error:
            if error.check != "signature":
                raise
            advice = "If the key was made after this, give a later checkpoint with --checkpoint"
            raise EvidenceError("signature", f"{error.detail}. {advice}") from error
    latest = key.open(later)
    earlier = latest.open_earlier(note, key)
    if earlier != latest and (earlier.origin != latest.origin or earlier.size >= latest.size):
        raise EvidenceError("checkpoint", "the one given is not a later one of the same log")
    is_retired = earlier.handovers != latest.handovers
    return OpenedCheckpoint(earlier, latest.first_key(key), (RETIRED,) if is_retired else ())
