"""Going on from an older copy of a store: the loss is logged, and later erasures are repeated."""

from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from replaycert.audit.erasure import Erased, Eraser
from replaycert.audit.ledger import Ledger
from replaycert.audit.store import Store
from replaycert.audit.writer import LogWriter
from replaycert.certs.entries import Restore
from replaycert.errors import StoreError


class AcceptedRestore(NamedTuple):
    entry: Restore | None
    """None if no signed entry is known to be lost."""
    erasure: Erased
    is_log_known: bool
    """False if the signer's state has no record of this log, as on a new machine."""


def accept_restore(store: Store, key_file: Path | None, state: Path | None) -> AcceptedRestore:
    """If it is cut off, no other ledger opens the store until it has been run again."""
    writer = LogWriter(store, key_file, state)
    is_log_known, erasures = writer.guard.has_mark, writer.guard.erasures
    listed, erased = erasures.read(), store.blobs.erased
    back = [each for each in reversed(store.ids()) if each in listed and each not in erased]
    if back:
        erasures.set_due(True)
    entry, done = writer.accept_restore(), Erased()
    if back:  # a ledger also closes the runs that were open when the copy was made
        with closing(Ledger(store.folder, key_file, state, is_restoring=True)) as ledger:
            eraser = Eraser(ledger, finds_quotes=False)
            eraser.erase_runs(back)
            done = eraser.finish()
    if "open" in done.kept.values():
        raise StoreError("a writer still has a run that must be erased. Stop it, and try again")
    erasures.set_due(False)
    return AcceptedRestore(entry, done, is_log_known)
