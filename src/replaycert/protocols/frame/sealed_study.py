"""A study's life in the log: seal a plan, observe while it runs, and conclude once."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Generic, TypeVar, cast

from replaycert.audit.ledger import Ledger
from replaycert.audit.period import now
from replaycert.audit.store import DATABASE, Store
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.cell import Cell
from replaycert.certs.custom_utility import attach_code, custom_utilities
from replaycert.certs.entries import Conclusion, Entry, Observation, Seal, read_entry
from replaycert.certs.study import INPUTS, STUDY_EVENT, Inputs, Step, StudyEvent, StudyVerdict
from replaycert.certs.terms import Terms
from replaycert.errors import EvidenceError
from replaycert.protocols import registry
from replaycert.verify.study_kind import Judge, OnTrial, Plan, SealedCells, read_plan
from replaycert.wire.codec import LATEST
from replaycert.wire.encoding import encode

INPUTS_BYTES = 2**20

P = TypeVar("P", bound=Plan, covariant=True)
Q = TypeVar("Q", bound=Plan)


class SealedStudy(Generic[P]):
    """Read from the store as it stands at each call."""

    def __init__(self, store: Store, study_id: str) -> None:
        self.id = study_id
        self.store = store
        entries = self._entries()
        if not entries or not isinstance(entries[0], Seal):
            raise EvidenceError("study", f"the study {study_id} has no seal")
        seal = entries[0]
        self.sealed_at = seal.time
        self.version = seal.version
        self.plan = cast(P, read_plan(registry.kinds(), store.blobs, seal))
        self.cells = SealedCells(store.blobs, seal)

    @staticmethod
    def seal(ledger: Ledger, study_id: str, plan: Q, *splits: Iterable[Cell]) -> "SealedStudy[Q]":
        """No blob holds cells of two splits, so each split has digests of its own in the seal."""
        with ledger.writing() as batch:
            parts = (part for cells in splits for part in _in_parts(cells))
            inputs = [batch.keep("inputs", INPUTS.write(part, LATEST)) for part in parts]
            seal = Seal(
                study_id=study_id,
                step=0,
                time=now(),
                plan=batch.keep_salted("plan", write_plan(plan)),
                heading=plan.heading,
                inputs=tuple(inputs),
            )
            batch.entries.append(seal)
        return SealedStudy(ledger.store, study_id)

    def observe(
        self, ledger: Ledger, event: StudyEvent, guard: Callable[[], None] | None = None
    ) -> None:
        """`guard` may refuse. No other process can write between it and the entry."""
        with ledger.writing() as batch:
            if guard:
                guard()
            observation = Observation(
                study_id=self.id,
                step=self.store.steps(self.id),
                time=now(),
                record=batch.keep_salted("observation", STUDY_EVENT.write(event, LATEST)),
            )
            batch.entries.append(observation)

    def conclude(self, ledger: Ledger, verdict: StudyVerdict) -> None:
        """Log the verdict, unless one is logged."""
        if verdict.status == "sealed" or verdict.status == "unfinished":
            raise ValueError("only a finished study concludes")
        with ledger.writing() as batch:
            if not self.is_concluded:
                conclusion = Conclusion(
                    study_id=self.id,
                    step=self.store.steps(self.id),
                    time=now(),
                    status=verdict.status,
                    reasons=verdict.reasons,
                )
                batch.entries.append(conclusion)

    @property
    def is_concluded(self) -> bool:
        return isinstance(self._entries()[-1], Conclusion)

    def events(self) -> list[StudyEvent]:
        observations = [entry for entry in self._entries() if isinstance(entry, Observation)]
        return [self.store.blobs.study_event(entry) for entry in observations]

    def first_measured(self) -> Terms | Step | None:
        """Its first run or step, which names a model and an environment."""
        for item, run_id in self.store.index.attempts(self.id).items():
            return self.run(item, run_id).terms
        observations = [entry for entry in self._entries() if isinstance(entry, Observation)]
        events = map(self.store.blobs.study_event, observations)
        return next((event for event in events if isinstance(event, Step)), None)

    def run(self, item: int, run_id: str) -> StoredRun:
        run = StoredRun.of(self.store, run_id)
        attempt = run.start.attempt
        if attempt is None or (attempt.study, attempt.item) != (self.id, item):
            raise EvidenceError("index", f"the store files the run {run_id} under another study")
        return run

    def judge(self, on_trial: OnTrial | None = None) -> Judge:
        """A judge that has seen the study's events, and the latest run of each of its items."""
        self.store.index.require_attempts_listed(self.id)
        judge = registry.kind(self.plan.tag).judge(self.plan, None)
        judge.on_trial = on_trial
        for event in self.events():
            judge.see_event(event)
        for item, run_id in self.store.index.attempts(self.id).items():
            run = self.run(item, run_id)
            judge.see_run(run)
            if on_trial:
                attach_code(run.terms.protocol, custom_utilities(self.plan.judged_under))
                for trial in run.trials:
                    on_trial(run.terms, trial.fp32, trial.bf16)
        return judge

    def _entries(self) -> list[Entry]:
        return [read_entry(data) for _, data in self.store.entries_of(self.id)]


def holds_study(store: Path, study_id: str) -> bool:
    if not (store / DATABASE).exists():
        return False
    with closing(Store(store)) as opened:
        return opened.steps(study_id) > 0


def write_plan(plan: Plan) -> bytes:
    return registry.kind(plan.tag).codec.write(plan, LATEST)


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
