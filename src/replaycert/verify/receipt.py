"""Checking a receipt with the verifier key alone."""

import json
from pathlib import Path
from typing import Any, Literal

from replaycert.audit.checkpoint import Verifier
from replaycert.audit.proofs import RunProofs
from replaycert.audit.receipt import MAX_RECEIPT_BYTES, Receipt
from replaycert.certs.cell import Cell
from replaycert.certs.entries import CommitAttempt, Decision, Status, read_entry
from replaycert.certs.json_values import to_json_values
from replaycert.certs.sent import body_digest
from replaycert.certs.statement import (
    GivenReply,
    NamedPolicy,
    NamedProtocol,
    SaltedRequest,
    cell_digest,
)
from replaycert.certs.terms import ModelIdentity
from replaycert.errors import BadInput, EvidenceError
from replaycert.file_access import read_whole
from replaycert.verify.earlier_key import open_across_rotations
from replaycert.wire.encoding import Record

GATES = "the gates, and that the model gave this reply: a receipt holds no evidence of either"
REQUEST = "which request this answers: give it with --request"
NO_REQUEST = "which request this answers: a run under a policy names one only through a daemon"


class VerifiedReceipt(Record, frozen=True, kw_only=True):
    status: Literal["verified"] = "verified"
    origin: str
    run_id: str
    time: int
    """When the run ended, in milliseconds since 1970, as its writer says."""
    outcome: Status
    reason: str | None
    model: ModelIdentity
    protocol: NamedProtocol
    policy: NamedPolicy | None
    reply: GivenReply
    request_checked: bool
    not_checked: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = to_json_values(self)
        return document


def read_receipt(path: Path) -> bytes:
    return read_whole(path, MAX_RECEIPT_BYTES, "a receipt")


def check_receipt(
    data: bytes, key: Verifier, request: str | None = None, later: bytes | None = None
) -> VerifiedReceipt:
    """`request` is JSON text. A `later` checkpoint leads back from a key newer than the receipt."""
    receipt = Receipt.from_bytes(data)
    checkpoint, _, of_the_key = open_across_rotations(receipt.checkpoint.encode(), key, later)
    [(_, stored)] = RunProofs(entries=(receipt.ending,)).checked(checkpoint)
    entry, statement = read_entry(stored), receipt.statement
    if not isinstance(entry, Decision | CommitAttempt) or entry.statement != statement.digest:
        raise EvidenceError("statement", "the receipt states what the log did not record")
    not_checked = [GATES, *of_the_key]
    if request is not None:
        _require_answers(statement.request, request)
    else:
        not_checked.append(REQUEST if statement.request else NO_REQUEST)
    return VerifiedReceipt(
        origin=checkpoint.origin,
        run_id=entry.run_id,
        time=entry.time,
        outcome=entry.verdict.status,
        reason=entry.verdict.reason,
        model=statement.model,
        protocol=statement.protocol,
        policy=statement.policy,
        reply=statement.reply,
        request_checked=request is not None,
        not_checked=tuple(not_checked),
    )


def _require_answers(stated: SaltedRequest | None, text: str) -> None:
    if stated is None:
        raise BadInput(f"this receipt does not say {NO_REQUEST}")
    unsalted = body_digest(text)  # which refuses what is not JSON
    if stated.kind == "cell":
        unsalted = cell_digest(Cell.parse(json.loads(text)))
    if not stated.is_of(unsalted):
        raise EvidenceError("request", "the receipt answers another request than this one")
