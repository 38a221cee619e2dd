"""Opening a store or an export of any kind, and proving its entries against its checkpoint."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal

from replaycert.audit.blobs import Blobs
from replaycert.audit.checkpoint import Checkpoint, Verifier
from replaycert.audit.export import PERIOD, PROOFS, part_path
from replaycert.audit.period import PERIOD_EXPORT, Period, PeriodExport
from replaycert.audit.proofs import RUN_PROOFS
from replaycert.audit.store import DATABASE, Store
from replaycert.audit.tiles import Tiles
from replaycert.certs.entries import MAX_PROOFS_BYTES, Entry, Start, read_entry
from replaycert.errors import BadInput, EvidenceError, NewerFormat
from replaycert.verify.tree import signed_entries
from replaycert.wire.encoding import is_private

MAX_PERIOD_BYTES = 1024

Extent = Literal["whole", "one run", "period"]


class SignedLog:
    """Making one checks the signature of the checkpoint, and nothing else."""

    def __init__(self, files: Store | Tiles, key: Verifier) -> None:
        self.files = files
        self.key = key
        self.checkpoint = key.open(files.checkpoint())
        self.extent: Extent = "whole"
        self._stated: PeriodExport | None = None
        if isinstance(files, Store):
            return
        if (files.folder / PROOFS).exists():
            self.extent = "one run"
        elif (files.folder / PERIOD).exists() or (files.folder / part_path(0)).exists():
            self.extent = "period"
            data = files.require("inclusion", PERIOD, MAX_PERIOD_BYTES)
            self._stated = PERIOD_EXPORT.read(data, 2)

    @property
    def period(self) -> Period | None:
        """The one that an export says it is of."""
        return self._stated.period if self._stated else None

    def entries(
        self, since: Checkpoint | None = None, again: bool = False
    ) -> Iterator[tuple[int, bytes]]:
        """Each entry and its index. Interpret none until the iterator has once run out."""
        if isinstance(self.files, Store) or self.extent == "whole":
            return signed_entries(self.files, self.checkpoint, since, again)
        if since:
            holds = "one run" if self.extent == "one run" else "one period"
            raise BadInput(f"--since needs a whole log, and this export holds {holds}")
        return self._included(self.files)

    def blobs(self) -> Blobs:
        return Blobs(lru_cache(maxsize=8)(self.files.blob), self._is_redacted())

    def _is_redacted(self) -> bool:
        """An export that holds no private blob at all. If it holds some, it must hold every one."""
        if isinstance(self.files, Store):
            return False
        blobs, names_any = Blobs(self.files.blob, is_redacted=True), False
        for _, data in self.entries(again=True):
            with suppress(EvidenceError, NewerFormat):  # whoever reads it will say what is wrong
                entry = read_entry(data)
                for domain, name in blobs.references(entry):
                    if is_private(domain, entry.version):
                        if blobs.fetch(name) is not None:
                            return False
                        names_any = True
        return names_any

    def require_in_period(self, entry: Entry) -> None:
        if self.period and isinstance(entry, Start) and not self.period.holds(entry.time):
            raise EvidenceError("period", f"the export is of runs that started {self.period}")

    def _included(self, files: Tiles) -> Iterator[tuple[int, bytes]]:
        names = map(part_path, range(self._stated.parts)) if self._stated else [PROOFS]
        index = -1
        for name in names:
            proofs = RUN_PROOFS.read(files.require("inclusion", name, MAX_PROOFS_BYTES), 1)
            yield from proofs.checked(self.checkpoint, after=index)
            index = proofs.entries[-1].index


@contextmanager
def open_log(folder: Path, key: Verifier | None) -> Iterator[SignedLog]:
    if is_export(folder):
        if key is None:
            raise BadInput("an export needs --key: a key found inside it would prove nothing")
        yield SignedLog(Tiles(folder), key)
    elif (folder / DATABASE).exists():
        with closing(Store(folder)) as store:
            yield SignedLog(store, key or store.verifier())
    else:
        raise BadInput(
            f"{folder} is neither a store nor an export. A study's evidence is in its store"
        )


def is_export(folder: Path) -> bool:
    """A store's owner may well keep a file named `checkpoint` in it."""
    if any((folder / part).exists() for part in ("tile", "blobs", PROOFS, part_path(0))):
        return True
    return (folder / "checkpoint").exists() and not (folder / DATABASE).exists()
