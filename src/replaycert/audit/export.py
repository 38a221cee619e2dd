"""Copying a store, or one run or period of it, to a folder that a stranger can verify."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from replaycert.audit.blobs import Blobs
from replaycert.audit.entry_range import Coverage, check_edges, find_range, proved_range
from replaycert.audit.merkle import prove_inclusion
from replaycert.audit.period import PERIOD_EXPORT, Period, PeriodExport
from replaycert.audit.proofs import RUN_PROOFS, InclusionProof, RunProofs, prove_run
from replaycert.audit.store import Store
from replaycert.audit.store_index import ErasedRuns
from replaycert.audit.stored_run import StoredRun
from replaycert.audit.tiles import blob_path, write_file, write_range, write_tiles
from replaycert.audit.time_order import outline_of
from replaycert.certs.entries import Seal, Start, read_entry
from replaycert.errors import BadInput
from replaycert.file_access import trying_to
from replaycert.wire.encoding import is_private

PROOFS = "proofs"
PERIOD = "period"
ENTRIES_PER_PART = 240
"""So many of the largest entries, with the longest proofs, fit in a reader's 16 MiB."""


class Exported(NamedTuple):
    entries: int
    exposed: list[str]
    """If it is redacted, its runs and studies of formats 1 and 2, whose numbers are public."""
    erased: int
    """How many of its runs were erased."""
    coverage: Coverage | None = None
    """Of a period."""


def part_path(number: int) -> str:
    return f"parts/{number}"


def export(store: Store, target: Path, run_id: str | None = None, redact: bool = False) -> Exported:
    """Write the whole log, or one run."""
    entries: Iterable[bytes]
    with _whole_or_not_at_all(target) as folder:
        if run_id is None:
            note = store.checkpoint()
            count = store.verifier().open(note).size
            write_tiles(folder, store.entries(count))
            entries = store.entries(count)
        else:
            note, proofs = prove_run(store, StoredRun.whole_id(store, run_id), with_erasure=True)
            write_file(folder, PROOFS, RUN_PROOFS.write(proofs, proofs.version))
            entries, count = (included.entry for included in proofs.entries), len(proofs.entries)
        write_file(folder, "checkpoint", note)
        exposed, erased = _write_blobs(store, note, folder, entries, redact)
    return Exported(count, exposed, erased)


def export_period(store: Store, target: Path, period: Period, redact: bool = False) -> Exported:
    """Write the range of the log that holds a period, with the blobs of its runs alone."""
    note = store.checkpoint()
    checkpoint = store.verifier().open(note)
    first, end, runs, erasures = find_range(store.entries(checkpoint.size), period)
    entries = partial(store.entries, end, first)
    with _whole_or_not_at_all(target) as folder:
        write_range(folder, entries())
        beyond = [at for at in erasures if at >= end]
        stated = PeriodExport(
            period=period,
            parts=_write_parts(store, folder, beyond, checkpoint.size),
            stretch=proved_range(store.node, first, end, checkpoint.size),
        )
        write_file(folder, PERIOD, PERIOD_EXPORT.write(stated, stated.version))
        write_file(folder, "checkpoint", note)
        of_its_runs = (data for data in entries() if outline_of(data).run_id in runs)
        exposed, erased = _write_blobs(store, note, folder, of_its_runs, redact)
    coverage = check_edges(enumerate(entries(), first), period, checkpoint)
    return Exported(end - first + len(beyond), exposed, erased, coverage)


def _write_parts(store: Store, folder: Path, positions: Sequence[int], size: int) -> int:
    """Each entry with its own proof. Returns how many files they fill."""
    node = lru_cache(maxsize=1024)(store.node)
    firsts = range(0, len(positions), ENTRIES_PER_PART)
    for number, first in enumerate(firsts):
        included = tuple(
            InclusionProof(at, store.entry(at), tuple(prove_inclusion(node, at, size)))
            for at in positions[first : first + ENTRIES_PER_PART]
        )
        proofs = RunProofs(entries=included)
        write_file(folder, part_path(number), RUN_PROOFS.write(proofs, proofs.version))
    return len(firsts)


@contextmanager
def _whole_or_not_at_all(target: Path) -> Iterator[Path]:
    with trying_to("write", target):
        if target.exists() and any(target.iterdir()):
            raise BadInput(f"{target} is not empty. Export to a new folder")
        target = target.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
            draft = Path(scratch, "export")
            yield draft
            draft.replace(target)


def _write_blobs(
    store: Store, note: bytes, folder: Path, entries: Iterable[bytes], redact: bool
) -> tuple[list[str], int]:
    """Returns the runs and studies that redacting leaves exposed, and how many were erased.

    A withheld blob is read too, so that redacting never hides damage.
    """
    size = store.verifier().open(note).size

    def covered_erasure(run_id: str) -> int | None:
        position = store.index.erasure_of(run_id)
        return position if position is not None and position < size else None

    blobs, exposed, erased = Blobs(store.blob, erased=ErasedRuns(covered_erasure)), [], 0
    for entry in map(read_entry, entries):
        if redact and isinstance(entry, Start | Seal) and entry.version < 3:
            exposed.append(entry.id)
        if isinstance(entry, Start) and entry.id in blobs.erased:
            erased += 1
        for domain, name, data in blobs.held(entry):
            is_withheld = redact and is_private(domain, entry.version)
            if not is_withheld and not (folder / blob_path(name)).exists():
                write_file(folder, blob_path(name), data)
    return exposed, erased
