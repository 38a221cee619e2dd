"""Handing out a study's items and logging what comes back. Only this side holds the key."""

import time
import typing
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain

from replaycert.abi.action import Action
from replaycert.audit.ledger import Ledger, OpenRun
from replaycert.certs.cell import Cell
from replaycert.certs.entries import Attempt
from replaycert.certs.study import WorkerLost, WorkPeriod
from replaycert.engine.loading import ModelSource
from replaycert.errors import EvidenceError
from replaycert.protocols.cohort.adjudication import is_due, witness_of
from replaycert.protocols.cohort.plan import Plan
from replaycert.protocols.cohort.run_facts import RunFacts
from replaycert.protocols.lifecycle.sealed_study import SealedStudy
from replaycert.runtime.diagnostics import log
from replaycert.runtime.requests import make_subject
from replaycert.runtime.worker import Began, Ended, Noted, Report, Task

OnProgress = Callable[[int, int], None]


class Crew(typing.Protocol):
    """One worker in this process, or many elsewhere. Whoever loses a task takes it up again."""

    def work(
        self, tasks: Iterable[Task]
    ) -> Generator[Sequence[Report | WorkerLost], None, None]: ...
    def weights(self) -> list[tuple[bytes, bytes]]: ...


class Coordinator:
    def __init__(self, ledger: Ledger, study: SealedStudy[Plan], source: ModelSource) -> None:
        self._ledger, self._study, self._source = ledger, study, source
        self._plan = study.plan
        self.findings: dict[int, RunFacts] = study.findings()
        self._tasks: dict[int, Task] = {}
        self._open: dict[int, OpenRun] = {}
        self._finished = 0

    def due(self) -> int:
        return sum(is_due(self._plan, self.findings, item) for item in range(self._plan.items))

    def sit(self, crew: Crew, on_progress: OnProgress) -> None:
        """Run every item that is due, arm by arm. However this ends, the sitting is logged."""
        began, items = time.perf_counter(), self._plan.items
        try:
            for arm in range(len(self._plan.arms)):
                on_progress(done := items - self.due(), items)
                done -= self._finished
                with closing(crew.work(self._tasks_of(arm))) as batches:
                    for reports in batches:
                        for report in reports:
                            self._hear(report)
                        on_progress(done + self._finished, items)
        finally:
            seconds = time.perf_counter() - began
            self._interrupt(list(self._open))
            self._study.observe(
                self._ledger, WorkPeriod(self._finished, seconds, tuple(crew.weights()))
            )

    def _tasks_of(self, arm: int) -> Iterator[Task]:
        """Cells of one context come together, so that they share its snapshots and its frame."""
        plan, first = self._plan, arm * self._plan.cells
        offer = Action.from_blob(plan.first_proposal) if plan.first_proposal and not arm else None
        for part in self._study.inputs():
            by_context: defaultdict[bytes, list[tuple[int, Cell]]] = defaultdict(list)
            for item, cell in enumerate(part, start=first):
                if is_due(plan, self.findings, item):
                    by_context[cell.prompt_key].append((item, cell))
            first += len(part)
            for item, cell in chain.from_iterable(by_context.values()):
                name = witness_of(self.findings, plan.source(item))
                action = self._study.blobs.action(name) if name else None
                subject, protocol = make_subject(self._source, cell), plan.arms[arm].protocol
                self._tasks[item] = Task(item, subject, protocol, action, plan.commits, offer)
                yield self._tasks[item]

    def _hear(self, report: Report | WorkerLost) -> None:
        match report:
            case Began(item, terms):
                task, earlier = self._tasks[item], self.findings.get(item)
                subject = task.subject
                if (terms.protocol, terms.subject, terms.utility) != (
                    task.protocol,
                    subject.digest,
                    subject.utility,
                ):
                    raise EvidenceError("binding", "a worker began a run that it was not given")
                attempt = Attempt(self._study.id, item, earlier.attempt + 1 if earlier else 0)
                self._open[item] = self._ledger.start(terms, subject, attempt)
            case Noted(item, logged, goes_on):
                self._open[item].record(logged, goes_on=goes_on)
            case Ended(item, reason, final, release):
                subject = self._tasks.pop(item).subject
                if release and (release.salt, release.text) != (subject.salt, subject.target):
                    raise EvidenceError("release", "a worker released text that is not the target")
                self._open[item].decide(reason, final, release)
                self._close(item)
                self._finished += not self.findings[item].may_be_retried
            case WorkerLost(items):
                log.warning("worker_lost", items=len(items))
                self._study.observe(self._ledger, report)
                self._interrupt([item for item in items if item in self._open])

    def _interrupt(self, items: list[int]) -> None:
        for item in items:
            self._open[item].interrupt()
            self._close(item)

    def _close(self, item: int) -> None:
        if (found := self._study.finding(item, self._open.pop(item).id)) is None:
            raise EvidenceError("final_replay", "a worker certified a run and did not replay it")
        self.findings[item] = found
