"""Copying a store, or one run of it, to a folder that a stranger can verify."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from replaycert.audit.proofs import prove_run
from replaycert.audit.run import Blobs, Run
from replaycert.audit.store import Store
from replaycert.audit.tiles import blob_path, write_file, write_tiles
from replaycert.certs.encoding import PRIVATE, Domain, decode, encode
from replaycert.certs.entries import (
    ENTRY,
    Commit,
    Decision,
    Entry,
    Observation,
    Progress,
    Seal,
    Start,
)
from replaycert.certs.events import Trial
from replaycert.errors import BadInput

PROOFS = "proofs"


def export(store: Store, target: Path, run_id: str | None = None, redact: bool = False) -> int:
    """Write the folder whole or not at all. Returns how many entries it holds."""
    try:
        if target.exists() and any(target.iterdir()):
            raise BadInput(f"{target} is not empty. Export to a new folder")
        target = target.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
            count = _write(store, draft := Path(scratch, "export"), run_id, redact)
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
        note, proofs = prove_run(store, Run.find(store, run_id).id)
        write_file(folder, PROOFS, encode(proofs))
        entries, count = (included.entry for included in proofs.entries), len(proofs.entries)
    write_file(folder, "checkpoint", note)
    blobs = Blobs(store.blob)
    for data in entries:
        for domain, name in references(decode(data, ENTRY), blobs):
            if not (redact and domain in PRIVATE) and not (folder / blob_path(name)).exists():
                write_file(folder, blob_path(name), blobs.read(domain, name))
    return count


def references(entry: Entry, blobs: Blobs) -> Iterator[tuple[Domain, bytes]]:
    match entry:
        case Start():
            yield "subject", entry.terms.subject
        case Progress() | Decision() | Commit():
            yield "trajectory", entry.trajectory
            events = blobs.events(entry.trajectory)
            yield from (("action", event.action) for event in events if isinstance(event, Trial))
        case Seal():
            yield "plan", entry.plan
            yield from (("inputs", name) for name in entry.inputs)
        case Observation():
            yield "observation", entry.record
    if isinstance(entry, Commit) and entry.release:
        yield "release", entry.release
