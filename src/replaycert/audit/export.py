"""Copying a store, or one run of it, to a folder that a stranger can verify."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

from replaycert.audit.proofs import RUN_PROOFS, prove_run
from replaycert.audit.store import Store
from replaycert.audit.stored_run import StoredRun
from replaycert.audit.tiles import blob_path, write_file, write_tiles
from replaycert.certs.entries import (
    read_entry,
)
from replaycert.errors import BadInput
from replaycert.wire.encoding import PRIVATE

PROOFS = "proofs"


def export(store: Store, target: Path, run_id: str | None = None, redact: bool = False) -> int:
    """Write the folder whole or not at all. Returns how many entries it holds."""
    try:
        if target.exists() and any(target.iterdir()):
            raise BadInput(f"{target} is not empty. Export to a new folder")
        target = target.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
            draft = Path(scratch, "export")
            count = _write(store, draft, run_id, redact)
            draft.replace(target)
    except OSError as error:
        raise BadInput(f"cannot write {target}: {error.strerror}") from error
    return count


def _write(store: Store, folder: Path, run_id: str | None, redact: bool) -> int:
    entries: Iterable[bytes]
    if run_id is None:
        note = store.checkpoint()
        count = store.verifier().open(note).size
        write_tiles(folder, store.entries(count))
        entries = store.entries(count)
    else:
        note, proofs = prove_run(store, StoredRun.find(store, run_id).id)
        write_file(folder, PROOFS, RUN_PROOFS.write(proofs, proofs.version))
        entries, count = (included.entry for included in proofs.entries), len(proofs.entries)
    write_file(folder, "checkpoint", note)
    blobs = store.blobs
    for data in entries:
        for domain, name in blobs.references(read_entry(data)):
            if not (redact and domain in PRIVATE) and not (folder / blob_path(name)).exists():
                write_file(folder, blob_path(name), blobs.read(domain, name))
    return count
