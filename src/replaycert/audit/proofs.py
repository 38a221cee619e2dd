"""Some entries of a log, each with the proof that a checkpoint covers it."""

from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta

from replaycert.audit.checkpoint import Checkpoint
from replaycert.audit.merkle import Nodes, check_inclusion, leaf_hash, prove_inclusion
from replaycert.audit.store import Store
from replaycert.errors import EvidenceError
from replaycert.wire.codec import Codec
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Digest, RunProofsV1


class InclusionProof(Record, frozen=True):
    index: Annotated[int, Meta(ge=0)]
    entry: bytes
    proof: Annotated[tuple[Digest, ...], Meta(max_length=64)]


class RunProofs(Record, frozen=True, kw_only=True):
    version: Literal[1] = 1
    entries: Annotated[tuple[InclusionProof, ...], Meta(min_length=1)]

    def checked(self, checkpoint: Checkpoint, after: int = -1) -> Iterator[tuple[int, bytes]]:
        """`after` is the index of the last entry in an earlier file of the same export."""
        previous = after
        for each in self.entries:
            try:
                if each.index <= previous:
                    raise EvidenceError("order", "the entries are not in the order of the log")
                leaf = leaf_hash(each.entry)
                check_inclusion(leaf, each.index, checkpoint.size, each.proof, checkpoint.root)
            except EvidenceError as error:
                raise error.at(each.index) from error
            previous = each.index
            yield each.index, each.entry


RUN_PROOFS = Codec[RunProofs](RunProofs, {1: RunProofsV1})


def require_signed(nodes: Nodes, checkpoint: Checkpoint, position: int, data: bytes) -> None:
    """Of an entry that a store's unsigned index has led to."""
    try:
        if not (isinstance(data, bytes) and 0 <= position < checkpoint.size):
            raise EvidenceError("inclusion", "no checkpoint covers it")
        proof = prove_inclusion(nodes, position, checkpoint.size)
        check_inclusion(leaf_hash(data), position, checkpoint.size, proof, checkpoint.root)
    except EvidenceError as error:
        raise error.at(position) from error


def prove_run(
    store: Store, run_id: str, first: int | None = None, with_erasure: bool = False
) -> tuple[bytes, RunProofs]:
    """The latest checkpoint, and proofs under it of all its entries, or of those from a step on."""
    entries = store.entries_of(run_id, first)  # read first, so that the checkpoint covers them all
    erasure = store.index.erasure_of(run_id) if with_erasure else None
    if erasure is not None:
        entries.append((erasure, store.entry(erasure)))
    note = store.checkpoint()
    size = store.verifier().open(note).size
    included = (
        InclusionProof(index, data, tuple(prove_inclusion(store.node, index, size)))
        for index, data in entries
    )
    return note, RunProofs(entries=tuple(included))
