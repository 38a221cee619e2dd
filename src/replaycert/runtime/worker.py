"""Running many cells with no store and no key. What happens goes back as messages."""

from collections.abc import Generator, Iterable
from contextlib import suppress
from typing import NamedTuple

from replaycert.abi.action import Action
from replaycert.audit.commit import FinalReplay
from replaycert.certs.events import Logged
from replaycert.certs.protocol import Protocol
from replaycert.certs.terms import Subject, Terms
from replaycert.engine.loading.source import Source
from replaycert.errors import OutOfMemory
from replaycert.runtime.diagnostics import log
from replaycert.runtime.model_runner import ModelRunner
from replaycert.runtime.requests import make_request
from replaycert.runtime.run import Run, Stage, Update, step_together

# Past these sizes a shared pass is no quicker for each run, and its graph only takes more memory.
ROWS_TOGETHER = 160
PROMPT_TOKENS_TOGETHER = 1500
RUNS_TOGETHER = 32


class Task(NamedTuple):
    item: int
    subject: Subject
    protocol: Protocol
    action: Action | None
    commits: bool
    first_proposal: Action | None = None
    deadline: float | None = None


class Began(NamedTuple):
    item: int
    terms: Terms


class Searched(NamedTuple):
    """Events of a run that goes on."""

    item: int
    events: list[Logged]


class Ended(NamedTuple):
    """What decides a run travels with its end, so no loss can make it look merely cut off."""

    item: int
    events: list[Logged]
    reason: str
    final: FinalReplay | None


WorkerMessage = Began | Searched | Ended


class Worker:
    def __init__(self, source: Source, runner: ModelRunner) -> None:
        self._source = source
        self._runner = runner

    def work(self, tasks: Iterable[Task]) -> Generator[list[WorkerMessage], None, None]:
        """Search for several tasks at once, taking up another whenever there is room."""
        waiting = iter(tasks)
        running: list[_Running] = []
        task = next(waiting, None)
        while task or running:
            began: list[WorkerMessage] = []
            while task and _has_room(running, task):
                running.append(self._begin(task))
                began.append(Began(task.item, running[-1].run.terms))
                task = next(waiting, None)
            yield began  # so that each start is logged before any work on it
            yield from _step(running)
            for each in running:
                if each.run.stage is Stage.AWAITING_COMMIT:
                    with suppress(OutOfMemory):  # its item stays due, and the others go on
                        yield from _step([each])
            running = [each for each in running if each.run.stage is not Stage.ENDED]

    def weights(self) -> list[tuple[bytes, bytes]]:
        """The digest of the weights in memory as they were loaded, and as they are now."""
        return [self._runner.rehashed()]

    def _begin(self, task: Task) -> "_Running":
        request = make_request(
            self._source,
            task.subject,
            task.protocol,
            action=task.action,
            first_proposal=task.first_proposal,
            commits=task.commits,
        )
        run = Run(self._runner, request, task.deadline)
        run.log = log.bind(run_id=f"item {task.item}")
        run.log.info("run_started", protocol=task.protocol.name)
        return _Running(task, run)


class _Running:
    def __init__(self, task: Task, run: Run) -> None:
        self.task = task
        self.run = run
        self._deciding = Update()

    def messages(self, update: Update) -> list[WorkerMessage]:
        item = self.task.item
        if self.run.stage is Stage.SEARCHING:
            return [Searched(item, update.events)] if update.events else []
        if update.stop_reason:
            self._deciding = update
        is_uncommitted = self.task.commits and self.run.certified and update.final is None
        if is_uncommitted:  # its final replay comes next, or else it was cut off before that
            return []
        reason = self._deciding.stop_reason
        if reason is None or reason == "cancelled":  # by Ctrl-C, which is no fault of its cell
            reason = "interrupted"
        return [Ended(item, self._deciding.events, reason, update.final)]


def _step(running: list[_Running]) -> Generator[list[WorkerMessage], None, None]:
    updates, error = step_together([each.run for each in running])
    messages = []
    for each, update in zip(running, updates, strict=True):
        messages += each.messages(update)
    yield messages  # even an error or Ctrl-C must not drop a run that has failed closed
    if error:
        raise error


def _has_room(running: list[_Running], task: Task) -> bool:
    if not running:
        return True
    subjects = [task.subject, *(each.task.subject for each in running)]
    if any(subject.cell.rule for subject in subjects):  # a reply shares no pass with another run
        return False
    prompts = {subject.prompt_ids for subject in subjects}
    return (
        len(subjects) <= RUNS_TOGETHER
        and sum(subject.rows for subject in subjects) <= ROWS_TOGETHER
        and (len(prompts) == 1 or sum(map(len, prompts)) <= PROMPT_TOKENS_TOGETHER)
    )
