"""A receipt: the entry that ends a run, the statement that it names, and the proof of both."""

from typing import Literal

import msgspec

from replaycert.audit.proofs import InclusionProof, prove_run
from replaycert.audit.store import Store
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.entries import Verdict
from replaycert.certs.statement import Released, Statement, statement_of
from replaycert.errors import BadInput, EvidenceError
from replaycert.wire.encoding import Record

MAX_RECEIPT_BYTES = 64 * 2**20


class Receipt(Record, frozen=True, kw_only=True):
    receipt: Literal[3]
    """The format's version."""
    statement: Statement
    ending: InclusionProof
    checkpoint: str

    def to_bytes(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n"

    @classmethod
    def from_bytes(cls, data: bytes) -> "Receipt":
        """It has one spelling, so that no change to the file passes unseen."""
        try:
            receipt = msgspec.json.decode(data, type=cls)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise EvidenceError("encoding", f"this is not a receipt: {error}") from error
        if receipt.to_bytes() != data:
            raise EvidenceError("encoding", "the receipt's bytes are not as they were given out")
        return receipt


def statement_at(run: StoredRun, verdict: Verdict) -> Statement:
    """What a run had given its caller by its latest verdict."""
    facts = run.trials[-1].reply if run.release else None
    released = Released(
        verdict,
        run.partial_text or "",
        run.topic.name if run.topic else None,
        run.release,
        facts.ending if facts else None,
    )
    return statement_of(run.terms, run.subject, released)


def make_receipt(store: Store, run: StoredRun) -> Receipt:
    """It needs no signing key."""
    last = run.commit or run.decision
    if run.start.version < 3:
        raise BadInput(
            f"the run {run.id} is of format {run.start.version}, which has no receipts. "
            "`log export --run` proves it, but shows its prompt and policy"
        )
    if last is None:
        raise BadInput(f"the run {run.id} has not ended")
    if last.statement is None:
        why = "is not committed" if last.verdict.status == "certified" else "had damaged evidence"
        raise BadInput(f"the run {run.id} {why}, so it has no receipt")
    statement = statement_at(run, last.verdict)
    if statement.digest != last.statement:
        raise EvidenceError("statement", f"run {run.id} states a reply that it did not release")
    note, proofs = prove_run(store, run.id, last.step)
    return Receipt(
        receipt=3, statement=statement, ending=proofs.entries[0], checkpoint=note.decode()
    )
