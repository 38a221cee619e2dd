"""Handing out a cohort's items and logging what comes back. Only this side holds the key."""

import typing
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing

from replaycert.abi.action import Action
from replaycert.audit.open_run import OpenRun
from replaycert.certs.cell import Cell
from replaycert.certs.entries import Attempt
from replaycert.certs.study import WorkerLost
from replaycert.certs.terms import Terms
from replaycert.engine.probe import Finder
from replaycert.errors import EvidenceError
from replaycert.model.tokens import Tokens
from replaycert.protocols.cohort.adjudication import witness_of
from replaycert.protocols.cohort.judge import CohortJudge
from replaycert.protocols.cohort.plan import CohortPlan
from replaycert.protocols.frame.session import Finished
from replaycert.protocols.frame.study_model import OpenStudy
from replaycert.runtime.diagnostics import log
from replaycert.runtime.requests import make_subject
from replaycert.runtime.worker import Task, TaskBegan, TaskEnded, TaskEvents, WorkerMessage

OnRunsDone = Callable[[int, int], None]
PoolMessage = WorkerMessage | WorkerLost


class WorkerPool(typing.Protocol):
    """One worker in this process, or many elsewhere. A pool that loses a task takes it up again."""

    def work(self, tasks: Iterable[Task]) -> Generator[Sequence[PoolMessage], None, None]: ...
    def weights(self) -> list[tuple[bytes, bytes]]: ...


class Coordinator:
    def __init__(
        self,
        opened: OpenStudy[CohortPlan],
        deadline: float | None,
        finders: Sequence[Finder | str] | None = None,
    ) -> None:
        self._finders = finders
        self._deadline = deadline
        self._session = session = opened.session
        self._beginning = opened.beginning
        self._study = session.study
        self._plan = session.study.plan
        self._judge = typing.cast(CohortJudge, session.judge)
        self._source = opened.source
        self._tasks: dict[int, Task] = {}
        self._open: dict[int, OpenRun] = {}

    def run(self, pool: WorkerPool, on_progress: OnRunsDone) -> None:
        """Run every item that is due, arm by arm. However this ends, no run is left open."""
        with self._session.work_period(pool.weights) as finished:
            try:
                for arm in range(len(self._plan.arms)):
                    self._run_arm(arm, pool, finished, on_progress)
            finally:
                self._interrupt(list(self._open))

    def _run_arm(
        self, arm: int, pool: WorkerPool, finished: Finished, on_progress: OnRunsDone
    ) -> None:
        total = self._plan.items
        done = total - self._judge.items_due
        finished_before = finished.count
        on_progress(done, total)
        with closing(pool.work(self._tasks_of(arm))) as batches:
            for messages in batches:
                for message in messages:
                    self._hear(message, finished)
                on_progress(done + finished.count - finished_before, total)

    def _tasks_of(self, arm: int) -> Iterator[Task]:
        plan = self._plan
        offer = None
        if plan.first_proposal and arm == 0:
            offer = Action.from_blob(plan.first_proposal)
        for item, cell in self._due_cells(arm):
            task = Task(
                item=item,
                subject=make_subject(self._source, cell),
                protocol=plan.arms[arm].protocol,
                action=self._witness(plan.source(item)),
                commits=plan.commits,
                first_proposal=offer,
                deadline=self._deadline,
                finders=plan.arms[arm].finders_among(self._finders),
            )
            self._tasks[item] = task
            yield task

    def _witness(self, item: int | None) -> Action | None:
        if item is None or not witness_of(self._judge.runs, item):
            return None
        return self._study.run(item, self._judge.runs[item].run_id).last_action

    def _due_cells(self, arm: int) -> Iterator[tuple[int, Cell]]:
        """Cells of one prompt come together, so that they share its snapshots and its frame."""
        first = self._plan.items_of(arm).start
        for part in self._study.cells.parts():
            by_prompt: defaultdict[bytes, list[tuple[int, Cell]]] = defaultdict(list)
            for item, cell in enumerate(part, start=first):
                if self._judge.is_due(item):
                    by_prompt[cell.prompt_key].append((item, cell))
            first += len(part)
            for same_prompt in by_prompt.values():
                yield from same_prompt

    def _hear(self, message: PoolMessage, finished: Finished) -> None:
        match message:
            case TaskBegan():
                self._begin(message.item, message.terms)
            case TaskEvents():
                run = self._open_run(message.item)
                run.record(message.events)
                run.save_progress()
            case TaskEnded():
                self._end(message)
                if not self._judge.is_due(message.item):
                    finished.count += 1
            case WorkerLost():
                log.warning("worker_lost", items=len(message.items))
                self._session.log(message)
                self._interrupt([item for item in message.items if item in self._open])

    def _begin(self, item: int, terms: Terms) -> None:
        task = self._tasks.get(item)
        if task is None or not _are_terms_of(task, terms, self._source.tokens):
            raise EvidenceError("binding", "a worker began a run that it was not given")
        self._beginning.require_same(terms.model)  # a worker elsewhere loads its own
        attempt = Attempt(self._study.id, item, self._judge.next_attempt(item))
        self._judge.admit(attempt, terms, task.subject.cell)
        self._open[item] = self._session.ledger.start(terms, task.subject, attempt)

    def _end(self, ended: TaskEnded) -> None:
        run = self._open_run(ended.item)
        run.record(ended.events)
        if self._plan.commits:
            run.decide_and_commit(ended.reason, ended.final)
        else:
            run.decide(ended.reason)
        del self._tasks[ended.item]
        self._close(ended.item)

    def _open_run(self, item: int) -> OpenRun:
        if item not in self._open:
            raise EvidenceError("order", "a worker went on with a run that it had not begun")
        return self._open[item]

    def _interrupt(self, items: list[int]) -> None:
        for item in items:
            self._open[item].interrupt()
            self._close(item)

    def _close(self, item: int) -> None:
        """The judge sees what the store holds, as the verifier will."""
        run_id = self._open.pop(item).id
        self._judge.see_run(self._study.run(item, run_id))


def _are_terms_of(task: Task, terms: Terms, tokens: Tokens) -> bool:
    """The ledger checks the rest of a rule's terms, but it cannot know the model's end tokens."""
    rule = task.subject.cell.rule
    if rule and terms.rule and terms.rule.eos_ids != tokens.grammars.terms(task.subject).eos_ids:
        return False
    return (
        terms.protocol == task.protocol
        and terms.subject == task.subject.digest
        and terms.shape == task.subject.shape
        and terms.version == task.subject.version
    )
