"""Opening a store or an export of any kind, and proving its entries against its checkpoint."""

from collections.abc import Container, Iterator
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal

from replaycert.audit.blobs import Blobs
from replaycert.audit.checkpoint import Checkpoint, Verifier
from replaycert.audit.entry_range import Coverage
from replaycert.audit.export import PERIOD, PROOFS, part_path
from replaycert.audit.period import Period
from replaycert.audit.store import DATABASE, Store
from replaycert.audit.tiles import Tiles
from replaycert.certs.entries import read_entry
from replaycert.errors import BadInput, EvidenceError, NewerFormat
from replaycert.verify.earlier_key import OpenedCheckpoint, open_across_rotations
from replaycert.verify.erasures import erased_by, erased_in
from replaycert.verify.period_log import PeriodLog
from replaycert.verify.tree import included_entries, signed_entries
from replaycert.wire.encoding import is_private

Extent = Literal["whole", "one run", "period"]


class SignedLog:
    """Making one checks the signature of the checkpoint, and nothing else."""

    def __init__(self, files: Store | Tiles, key: Verifier, later: bytes | None = None) -> None:
        """A `later` checkpoint lets a key open an export that was made before it."""
        self.files = files
        note = files.checkpoint()
        self.checkpoint, self.key, self.not_checked = (
            OpenedCheckpoint(key.open(note), key)
            if isinstance(files, Store)
            else open_across_rotations(note, key, later)
        )
        self.extent: Extent = "whole"
        self._of_period: PeriodLog | None = None
        if isinstance(files, Store):
            return
        if (files.folder / PROOFS).exists():
            self.extent = "one run"
        elif any((files.folder / part).exists() for part in (PERIOD, "stretch", "parts")):
            self.extent = "period"
            self._of_period = PeriodLog(files, self.checkpoint)

    @property
    def period(self) -> Period | None:
        """The one that an export is of."""
        return self._of_period.period if self._of_period else None

    @property
    def coverage(self) -> Coverage | None:
        """How far an export is proved to hold all of its period."""
        return self._of_period.coverage if self._of_period else None

    def entries(
        self, since: Checkpoint | None = None, again: bool = False
    ) -> Iterator[tuple[int, bytes]]:
        """Each entry and its index. Interpret none until the iterator has once run out."""
        if isinstance(self.files, Store) or self.extent == "whole":
            return signed_entries(self.files, self.checkpoint, since, again)
        if since:
            holds = "one run" if self.extent == "one run" else "one period"
            raise BadInput(f"--since needs a whole log, and this export holds {holds}")
        if self._of_period:
            return self._of_period.entries()
        return included_entries(self.files, [PROOFS], self.checkpoint)

    def blobs(self, erased: Container[str] | None = None) -> Blobs:
        """`erased` spares finding those runs again, and for a store, trusting its index to."""
        if erased is None and isinstance(self.files, Store):
            erased = erased_in(self.files, self.key)
        elif erased is None:
            erased = erased_by(self.entries(again=True))
        return Blobs(lru_cache(maxsize=8)(self.files.blob), self._is_redacted(erased), erased)

    def _is_redacted(self, erased: Container[str]) -> bool:
        """An export that holds no private blob at all. If it holds some, it must hold every one."""
        if isinstance(self.files, Store):
            return False
        blobs, names_any = Blobs(self.files.blob, is_redacted=True), False
        for _, data in self.entries(again=True):
            with suppress(EvidenceError, NewerFormat):  # whoever reads it will say what is wrong
                entry = read_entry(data)
                for domain, name in blobs.references(entry):
                    if is_private(domain, entry.version) and entry.id not in erased:
                        if blobs.fetch(name) is not None:
                            return False
                        names_any = True
        return names_any


@contextmanager
def open_log(folder: Path, key: Verifier | None, later: bytes | None = None) -> Iterator[SignedLog]:
    if is_export(folder):
        if key is None:
            raise BadInput("an export needs --key: a key found inside it would prove nothing")
        yield SignedLog(Tiles(folder), key, later)
    elif (folder / DATABASE).exists():
        if later is not None:
            raise BadInput("--checkpoint goes with a receipt or an export. A store takes --since")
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
