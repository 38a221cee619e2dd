"""Whether a log's entries are those that its checkpoint signs, and extend an earlier one."""

from collections.abc import Iterable, Iterator

from replaycert.audit.checkpoint import Checkpoint
from replaycert.audit.merkle import Frontier
from replaycert.audit.proofs import RUN_PROOFS
from replaycert.audit.store import Store
from replaycert.audit.tiles import Tiles
from replaycert.certs.entries import MAX_PROOFS_BYTES
from replaycert.errors import EvidenceError


def signed_entries(
    log: Store | Tiles, checkpoint: Checkpoint, since: Checkpoint | None = None, again: bool = False
) -> Iterator[tuple[int, bytes]]:
    """Each entry and its index. They are proved only once the iterator has run out.

    `again` is for a second reading, which proves the entries but not the stored hashes.
    """
    if since and since.origin != checkpoint.origin:
        raise EvidenceError("since", f"the earlier checkpoint is of another log, {since.origin}")
    if since and since.size > checkpoint.size:
        cut = f"it had {since.size} entries and has {checkpoint.size}"
        raise EvidenceError("since", f"the log was truncated, or this copy of it is older: {cut}")
    tree = Frontier()
    for index, entry in enumerate(log.entries(checkpoint.size)):
        nodes = tree.append(entry)
        if not again and not all(map(log.holds, nodes)):
            raise EvidenceError("root", "the entry or its stored hash was altered", index)
        if since and since.size == tree.size and since.root != tree.root:
            raise EvidenceError("since", f"the log's first {since.size} entries were rewritten")
        yield index, entry
    if tree.root != checkpoint.root:
        raise EvidenceError("root", "the entries are not those that the checkpoint signs")


def included_entries(
    files: Tiles, names: Iterable[str], checkpoint: Checkpoint
) -> Iterator[tuple[int, bytes]]:
    """Those in some files of proofs, each proved before it is given."""
    index = -1
    for name in names:
        proofs = RUN_PROOFS.read(files.require("inclusion", name, MAX_PROOFS_BYTES), 1)
        yield from proofs.checked(checkpoint, after=index)
        index = proofs.entries[-1].index
