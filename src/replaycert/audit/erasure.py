"""Erasing runs: their private blobs and their searchable text go, and the log says that they did.

Whoever asks, one transaction does both, so a blob is never missing without the entry that says why.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal

from replaycert.audit.ledger import Ledger
from replaycert.audit.period import now
from replaycert.audit.quotes import Quotes
from replaycert.audit.store import Store
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.entries import Erasure
from replaycert.errors import EvidenceError, NewerFormat
from replaycert.wire.encoding import is_private

RUNS_AT_ONCE = 200
"""In one transaction, for which other writers wait."""

WhyKept = Literal["open", "study"]
UNREADABLE = EvidenceError, NewerFormat


@dataclass
class Erased:
    """Each list is of run ids."""

    erased: list[str] = field(default_factory=list)
    already_erased: list[str] = field(default_factory=list)
    kept: dict[str, WhyKept] = field(default_factory=dict)
    """An open run is still being written, and a study's verdict rests on its runs."""
    sharing: list[str] = field(default_factory=list)
    """Other runs, such as tries under the same key, for which a blob of these had to stay."""
    quoting: list[str] = field(default_factory=list)
    """Later runs that hold the last message or the reply of one of these."""
    exposed: list[str] = field(default_factory=list)
    """Those of formats 1 and 2, whose numbers are public and stay."""
    damaged: list[str] = field(default_factory=list)
    """Those with a trajectory that cannot be read, so that what it named was not found."""
    failed: dict[str, str] = field(default_factory=dict)
    """Those that were kept since their entries or their index fail a check, with which."""


class Eraser:
    """Each method passes over what it cannot erase, and `finish` says what that was."""

    def __init__(self, ledger: Ledger, finds_quotes: bool = True) -> None:
        self._ledger, self._store = ledger, ledger.store
        self._done = Erased()
        self._quotes = Quotes(self._store) if finds_quotes else None

    def erase_run(self, run_id: str) -> None:
        self.erase_runs([StoredRun.whole_id(self._store, run_id)])

    def erase_runs(self, ids: Sequence[str]) -> None:
        self._catch_up()
        self._erase(ids, lambda run: True)

    def erase_cell(self, cell_id: str) -> None:
        """Every run whose cell has this `id`."""
        self._catch_up()
        positions = self._store.index.texts.matching(cell_id, None)
        ids = self._store.index.ids_at(positions)
        self._erase(ids, lambda run: str(run.subject.cell.id) == cell_id)

    def erase_until(self, time: int, goes_on: Callable[[], bool] = lambda: True) -> None:
        """Every run that started before this. `goes_on` is asked before each transaction."""
        self._catch_up()
        query = "SELECT id FROM runs WHERE time < ? AND id NOT IN (SELECT id FROM erasures)"
        ids = [run_id for (run_id,) in self._store.select(query, time)]
        self._erase(ids, lambda run: run.start.time < time, goes_on)

    def finish(self) -> Erased:
        done, gone = self._done, set(self._done.erased)
        done.sharing = [each for each in dict.fromkeys(done.sharing) if each not in gone]
        done.quoting = self._quotes.later_runs() if self._quotes else []
        return done

    def _catch_up(self) -> None:
        if not self._store.index.has_runs:
            with self._ledger.writing():
                self._store.catch_up()

    def _erase(
        self,
        ids: Sequence[str],
        is_meant: Callable[[StoredRun], bool],
        goes_on: Callable[[], bool] = lambda: True,
    ) -> None:
        """An unsigned index found them, so `is_meant` is asked of what is signed."""
        ids = list(filter(self._may_erase, ids))
        if self._done.already_erased:  # by a process that may have died before it listed them
            self._ledger.erasures.add(self._done.already_erased)
        if ids:  # first, so that no crash can leave a run erased and a stale copy of its text
            self._store.compact()
        for first in range(0, len(ids), RUNS_AT_ONCE):
            if not goes_on():
                return
            with self._ledger.writing() as batch:
                chosen = filter(self._may_erase, ids[first : first + RUNS_AT_ONCE])
                runs = list(filter(None, (self._signed(each, is_meant) for each in chosen)))
                if runs:
                    self._remove(runs)
                    step, names = self._store.steps(Erasure.kind()), tuple(r.id for r in runs)
                    batch.entries.append(Erasure(step=step, time=now(), runs=names))
            self._ledger.erasures.add([run.id for run in runs])
            self._done.erased += [run.id for run in runs]
            self._done.exposed += [run.id for run in runs if run.start.version < 3]

    def _may_erase(self, run_id: str) -> bool:
        if run_id in self._store.blobs.erased:
            self._done.already_erased.append(run_id)
            return False
        with self._passing_over(run_id):
            run = StoredRun.of(self._store, run_id)
            if run.start.attempt or run.verdict is None:
                self._done.kept[run_id] = "study" if run.start.attempt else "open"
        return run_id not in self._done.kept and run_id not in self._done.failed

    def _signed(self, run_id: str, is_meant: Callable[[StoredRun], bool]) -> StoredRun | None:
        with self._passing_over(run_id):
            run = self._ledger.signed_run(run_id)
            if not is_meant(run):
                raise EvidenceError("index", "the store's index misdescribes it; run `log reindex`")
            return run
        return None

    @contextmanager
    def _passing_over(self, run_id: str) -> Iterator[None]:
        """Damage to one run keeps no other from being erased."""
        try:
            yield
        except UNREADABLE as error:
            self._done.failed[run_id] = str(error)

    def _remove(self, runs: Sequence[StoredRun]) -> None:
        store, names = self._store, set()
        positions = [at for run in runs for at, _ in store.entries_of(run.id)]
        for run in runs:
            own, is_whole = _private_blobs(run)
            names |= own
            if not is_whole:
                self._done.damaged.append(run.id)
            if self._quotes:
                self._quotes.note(run)
        for other in _salted_alike(store, positions):
            shared = names & _private_blobs(other)[0]
            if shared:
                self._done.sharing.append(other.id)
                names -= shared
            if not names:
                break
        store.index.texts.blank(positions)
        store.erase_blobs(names)


def _private_blobs(run: StoredRun) -> tuple[set[bytes], bool]:
    """With whether those are all. A damaged trajectory hides the blobs that it names."""
    names, whole = set(), 0
    for entry in run.entries:
        with suppress(EvidenceError):
            for domain, name in run.blobs.references(entry):
                if is_private(domain, entry.version):
                    names.add(name)
            whole += 1
    return names, whole == len(run.entries)


def _salted_alike(store: Store, positions: Sequence[int]) -> Iterator[StoredRun]:
    """Every private blob has its subject's salt or a fresh one, so no other run can share one."""
    given = "(SELECT value FROM json_each(?1))"
    query = f"SELECT run FROM texts WHERE position = run AND position NOT IN {given}"
    query += f" AND salt IN (SELECT salt FROM texts WHERE position IN {given})"
    alike = [run for (run,) in store.select(query, json.dumps(positions))]
    for run_id in store.index.ids_at(alike):
        with suppress(*UNREADABLE):  # it cannot be verified as it is, so it holds back no text
            yield StoredRun.of(store, run_id)
