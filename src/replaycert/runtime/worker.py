"""Running many cells with no store and no key. What happens goes back as messages."""

from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import NamedTuple

from replaycert.abi.action import Action
from replaycert.audit.commit import FinalReplay
from replaycert.certs.events import Logged
from replaycert.certs.protocol import Protocol
from replaycert.certs.terms import Subject, Terms
from replaycert.engine.engine import Engine
from replaycert.engine.probe import Finder
from replaycert.errors import OutOfMemory
from replaycert.model.source import BaseSource
from replaycert.runtime.diagnostics import log
from replaycert.runtime.requests import make_request
from replaycert.runtime.run import Run, RunStage
from replaycert.runtime.sizing import RUNS_TOGETHER, RunSize, fit_together


class Task(NamedTuple):
    item: int
    subject: Subject
    protocol: Protocol
    action: Action | None
    commits: bool
    first_proposal: Action | None = None
    deadline: float | None = None
    finders: Sequence[Finder | str] | None = None
    """Those that the protocol's tiers name, where any is a user's own."""


class TaskBegan(NamedTuple):
    item: int
    terms: Terms


class TaskEvents(NamedTuple):
    """Events of a run that goes on."""

    item: int
    events: list[Logged]


class TaskEnded(NamedTuple):
    """What decides a run travels with its end, so no loss can make it look merely cut off."""

    item: int
    events: list[Logged]
    reason: str
    final: FinalReplay | None


WorkerMessage = TaskBegan | TaskEvents | TaskEnded


class _ThreadExited(NamedTuple):
    """A run's thread has nothing more to say."""

    item: int
    error: BaseException | None


class Worker:
    def __init__(self, source: BaseSource, engine: Engine) -> None:
        self._source, self._engine = source, engine

    def work(self, tasks: Iterable[Task]) -> Generator[list[WorkerMessage], None, None]:
        """Several tasks at once, each on a thread, so that their rows share passes."""
        waiting, running = iter(tasks), dict[int, Run]()
        said: SimpleQueue[WorkerMessage | _ThreadExited] = SimpleQueue()
        task, failure = next(waiting, None), None
        with ThreadPoolExecutor(RUNS_TOGETHER, "run") as threads:
            try:
                while running or (task and not failure):
                    began: dict[int, Run] = {}
                    try:
                        while task and not failure and _has_room(running | began, task):
                            began[task.item], task = self._begin(task), next(waiting, None)
                    except BaseException as error:  # those that are running must still be heard
                        failure = error
                        _cancel(running.values())
                        continue
                    if began:  # so that each start is logged before any work on it
                        yield [TaskBegan(item, run.terms) for item, run in began.items()]
                    for item, run in began.items():
                        running[item] = run
                        threads.submit(_see_through, item, run, said)
                    heard = _hear(said, running)
                    if isinstance(heard, BaseException):
                        failure = failure or heard
                        _cancel(running.values())
                    elif heard:  # even an error or Ctrl-C must not drop a run that failed closed
                        yield [heard]
            finally:
                _cancel(running.values())
        if failure:
            raise failure

    def weights(self) -> list[tuple[bytes, bytes]]:
        """The digest of the weights in memory as they were loaded, and as they are now."""
        return [self._engine.rehashed()]

    def _begin(self, task: Task) -> Run:
        request = make_request(
            self._source,
            task.subject,
            task.protocol,
            finders=task.finders,
            action=task.action,
            first_proposal=task.first_proposal,
            commits=task.commits,
        )
        run = Run(self._engine, request, task.deadline)
        run.log = log.bind(run_id=f"item {task.item}")
        run.log.info("run_started", protocol=task.protocol.name)
        return run


def _see_through(item: int, run: Run, said: SimpleQueue[WorkerMessage | _ThreadExited]) -> None:
    update, error = run.step()
    while run.stage is RunStage.SEARCHING:
        if update.events:
            said.put(TaskEvents(item, update.events))
        update, error = run.step()
    final = None
    if run.stage is RunStage.AWAITING_COMMIT:
        replayed, error = run.step()
        final = replayed.final
    if final or not (run.request.commits and run.certified):  # or else its item stays due
        # Only Ctrl-C or another run's error cancels it, which is no fault of its cell.
        reason = update.stop_reason if update.stop_reason != "cancelled" else None
        said.put(TaskEnded(item, update.events, reason or "interrupted", final))
    said.put(_ThreadExited(item, None if isinstance(error, OutOfMemory) else error))


def _hear(
    said: SimpleQueue[WorkerMessage | _ThreadExited], running: dict[int, Run]
) -> WorkerMessage | BaseException | None:
    """Wait for a message or an error. A run that leaves is no longer `running`."""
    try:
        heard = said.get()
    except KeyboardInterrupt as interrupt:
        return interrupt
    if isinstance(heard, _ThreadExited):
        del running[heard.item]
        return heard.error
    return heard


def _cancel(runs: Iterable[Run]) -> None:
    for run in runs:
        run.cancel()


def _has_room(running: dict[int, Run], task: Task) -> bool:
    subjects = [task.subject, *(run.request.subject for run in running.values())]
    return fit_together([RunSize.of(subject) for subject in subjects])
