"""An outcome: what a caller is told about a run."""

from typing import Any

import msgspec

from replaycert.abi.action import Action
from replaycert.certs.entries import Status
from replaycert.certs.gates import Certificate
from replaycert.certs.protocol import Protocol
from replaycert.certs.terms import ModelIdentity
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Ids


class Outcome(Record, frozen=True, kw_only=True):
    run_id: str
    status: Status
    reason: str | None
    """The gate or check that failed, why the run abstained, or `unsteered`."""
    detail: str | None
    """The reason as a sentence."""
    tier: int
    """The tier that certified, or the last one tried: 0 if no finder ran, or after a crash."""
    text: str | None
    """The certified answer. Only a commit releases it."""
    continuation: str | None
    """Text after the answer, if any was asked for. Nothing certifies it."""
    target: str
    prompt_ids: Ids
    candidates: tuple[str, ...]
    candidate_ids: tuple[Ids, ...]
    action: Action | None
    """The witness, or a rejected action."""
    certificate: Certificate | None
    """The gates of `action`. After an abstention, those of the last proposal."""
    protocol: Protocol
    model: ModelIdentity

    def to_dict(self) -> dict[str, Any]:
        """The outcome as JSON values. Digests are hexadecimal."""
        document: dict[str, Any] = to_json_values(self)
        return document


def to_json_values(value: object) -> Any:
    match value:
        case bytes():
            return value.hex()
        case Action():
            energy = value.energy if value.is_finite else None
            return to_json_values(
                {"digest": value.digest, "energy": energy, "layers": value.layers}
            )
        case msgspec.Struct():
            return to_json_values(msgspec.structs.asdict(value))
        case dict():
            return {key: to_json_values(item) for key, item in value.items()}
        case tuple() | list():
            return [to_json_values(item) for item in value]
    return value
