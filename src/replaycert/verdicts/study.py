"""A study's life in the log: seal a plan, observe while it runs, and conclude once."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar, cast

from replaycert.audit.ledger import Ledger, now
from replaycert.audit.run import Blobs, Run
from replaycert.audit.store import Store
from replaycert.certs.cell import Cell
from replaycert.certs.encoding import decode, encode
from replaycert.certs.entries import ENTRY, Conclusion, Entry, Observation, Seal
from replaycert.errors import EvidenceError
from replaycert.verdicts.cohort import Ruling
from replaycert.verdicts.findings import Finding, finding
from replaycert.verdicts.kinds import PLAN, AnyPlan
from replaycert.verdicts.plan import INPUTS, OBSERVED, Inputs, Observed, Plan
from replaycert.verdicts.procedure import Course, Procedural, Result

INPUTS_BYTES = 2**20

P = TypeVar("P", bound=AnyPlan, covariant=True)
Q = TypeVar("Q", bound=AnyPlan)


class Study(Generic[P]):
    """A sealed study, read from the store as it stands at each call."""

    def __init__(self, store: Store, study_id: str) -> None:
        self.id, self.store, self.blobs = study_id, store, Blobs(store.blob)
        if not isinstance(seal := next(iter(self._entries()), None), Seal):
            raise EvidenceError("study", f"the study {study_id} has no seal")
        self._seal, self.sealed_at = seal, seal.time
        self.plan = cast(P, decode(self.blobs.read("plan", seal.plan), PLAN))

    @staticmethod
    def seal(ledger: Ledger, study_id: str, plan: Q, *splits: Iterable[Cell]) -> "Study[Q]":
        """No blob holds cells of two splits, so each split has digests of its own in the seal."""
        with ledger.writing() as batch:
            parts = (part for cells in splits for part in _in_parts(cells))
            inputs = tuple(batch.keep("inputs", encode(part)) for part in parts)
            name = batch.keep("plan", encode(plan))
            batch.entries.append(
                Seal(study_id=study_id, step=0, time=now(), plan=name, inputs=inputs)
            )
        return Study(ledger.store, study_id)

    def observe(
        self, ledger: Ledger, observed: Observed, guard: Callable[[], None] | None = None
    ) -> None:
        with ledger.writing() as batch:
            if guard:
                guard()
            record, step = batch.keep("observation", encode(observed)), self.store.steps(self.id)
            batch.entries.append(
                Observation(study_id=self.id, step=step, time=now(), record=record)
            )

    def conclude(self, ledger: Ledger, ruling: Ruling | Result) -> None:
        """Log the ruling, unless one is logged or the study has yet to finish."""
        with ledger.writing() as batch:
            if (
                ruling.status != "sealed"
                and "missing" not in ruling.reasons
                and not self.is_concluded
            ):
                step, (status, reasons) = self.store.steps(self.id), (ruling.status, ruling.reasons)
                batch.entries.append(
                    Conclusion(
                        study_id=self.id, step=step, time=now(), status=status, reasons=reasons
                    )
                )

    @property
    def is_concluded(self) -> bool:
        return isinstance(self._entries()[-1], Conclusion)

    def inputs(self) -> Iterator[tuple[Cell, ...]]:
        """The cells, a megabyte or so at a time."""
        return (decode(self.blobs.read("inputs", name), INPUTS).cells for name in self._seal.inputs)

    def cells(self) -> Iterator[Cell]:
        return (cell for part in self.inputs() for cell in part)

    def observed(self) -> list[Observed]:
        names = [entry.record for entry in self._entries() if isinstance(entry, Observation)]
        return [decode(self.blobs.read("observation", name), OBSERVED) for name in names]

    def course(self: "Study[Procedural]") -> Course:
        course = Course(self.plan)
        for observed in self.observed():
            course.see(observed)
        return course

    def findings(self: "Study[Plan]") -> dict[int, Finding]:
        runs = self.store.attempts(self.id).items()
        found = ((item, self.finding(item, run_id)) for item, run_id in runs)
        return {item: each for item, each in found if each}

    def finding(self: "Study[Plan]", item: int, run_id: str) -> Finding | None:
        attempt = (run := Run.of(self.store, run_id)).start.attempt
        if attempt is None or (attempt.study, attempt.item) != (self.id, item):
            raise EvidenceError("index", f"the store files the run {run_id} under another study")
        return finding(run, self.plan.commits)

    def _entries(self) -> list[Entry]:
        return [decode(data, ENTRY) for _, data in self.store.entries_of(self.id)]


def _in_parts(cells: Iterable[Cell]) -> Iterator[Inputs]:
    part: list[Cell] = []
    size = 0
    for cell in cells:
        if size >= INPUTS_BYTES:
            yield Inputs(secrets.token_bytes(32), tuple(part))
            part, size = [], 0
        part.append(cell)
        size += len(encode(cell))
    yield Inputs(secrets.token_bytes(32), tuple(part))
