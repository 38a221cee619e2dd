"""Which runs a log says were erased. Only a signed entry can say so."""

from collections.abc import Callable, Container, Iterable
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from replaycert.audit.checkpoint import Verifier
from replaycert.audit.proofs import require_signed
from replaycert.audit.store import DATABASE, Store
from replaycert.audit.store_index import ErasedRuns
from replaycert.certs.entries import Erasure, read_entry
from replaycert.errors import EvidenceError, NewerFormat, ReplayCertError

T = TypeVar("T")

KIND = b"\xa4kind\xa7erasure"
"""In canonical form, an erasure begins so, after the one byte that opens its map."""


def erased_by(entries: Iterable[tuple[int, bytes]]) -> frozenset[str]:
    """It reads none until they have run out, and so are proved."""
    erasures = [data for _, data in entries if data.startswith(KIND, 1)]
    return frozenset(run_id for data in erasures for run_id in _named_in(data))


def erased_in(store: Store, key: Verifier) -> Container[str]:
    """The index finds each run's erasure, and the tree proves it."""

    @lru_cache(maxsize=64)
    def named_at(position: int) -> frozenset[str]:
        checkpoint, data = key.open(store.checkpoint()), store.entry(position)
        require_signed(store.node, checkpoint, position, data)
        return frozenset(_named_in(data))

    def erasure_of(run_id: str) -> int | None:
        position = store.index.erasure_of(run_id)
        if position is not None and run_id not in named_at(position):
            detail = f"the store's index has the run {run_id} as erased, and the log does not"
            raise EvidenceError("index", f"{detail}; run `log reindex`")
        return position

    return ErasedRuns(erasure_of)


def again_if_erased_meanwhile(folder: Path, read: Callable[[], T]) -> T:
    """To a reader who began before an erasure, it looks like damage.

    Any other finding stands, or else an erasure would win a false run a second draw of the sample.
    """
    while True:
        before = _erasures_in(folder)
        try:
            return read()
        except EvidenceError as error:
            if error.check not in ("blob", "index") or _erasures_in(folder) == before:
                raise


def _erasures_in(folder: Path) -> int:
    if (folder / DATABASE).exists():
        with suppress(ReplayCertError, ValueError), closing(Store(folder)) as store:
            return store.steps(Erasure.kind())
    return 0


def _named_in(data: bytes) -> tuple[str, ...]:
    if data.startswith(KIND, 1):
        with suppress(EvidenceError, NewerFormat):  # whoever reads it will say what is wrong
            entry = read_entry(data)
            if isinstance(entry, Erasure):
                return entry.runs
    return ()
