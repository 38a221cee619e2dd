"""Running many cells with no store and no key. What happens goes back as reports."""

from collections.abc import Generator, Iterable
from typing import NamedTuple

from replaycert.abi.action import Action
from replaycert.certs.context import Subject, Terms
from replaycert.certs.entries import Release
from replaycert.certs.events import Logged, Trial
from replaycert.certs.protocol import Protocol
from replaycert.engine.loading import ModelSource
from replaycert.runtime.host import Host
from replaycert.runtime.requests import make_request
from replaycert.runtime.stepper import Stepper, step_together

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


class Began(NamedTuple):
    item: int
    terms: Terms


class Noted(NamedTuple):
    item: int
    logged: Logged
    goes_on: bool


class Ended(NamedTuple):
    """It carries no verdict. Whoever holds the key draws that from the events."""

    item: int
    reason: str
    final: Trial | None = None
    release: Release | None = None


Report = Began | Noted | Ended


class Worker:
    def __init__(self, source: ModelSource, cache_bytes: int = 2**28) -> None:
        self._source = source
        self._host = Host(source.load(), cache_bytes)

    def work(self, tasks: Iterable[Task]) -> Generator[list[Report], None, None]:
        """Search for several tasks at once, taking up another whenever there is room."""
        waiting, reports = iter(tasks), list[Report]()
        running: list[_Running] = []
        task = next(waiting, None)
        while task or running:
            while task and (not running or _fit([task, *(each.task for each in running)])):
                running.append(_Running(self._source, self._host, task, reports))
                task = next(waiting, None)
            yield _taken(reports)  # so that each start is logged before any work on it
            try:
                step_together([each.stepper for each in running])
            finally:  # even an error or Ctrl-C must not drop a run that has failed closed
                yield _taken(reports)
            for each in [each for each in running if each.stepper.done]:
                running.remove(each)
                yield each.commit()

    def weights(self) -> list[tuple[bytes, bytes]]:
        """The digest of the weights in memory as they were loaded, and as they are now."""
        self._host.pair.rehash()
        return [(self._host.pair.contents, self._host.pair.contents_now)]


class _Running:
    """A task's stepper, and the recorder that it writes to."""

    def __init__(self, source: ModelSource, host: Host, task: Task, reports: list[Report]) -> None:
        self.task, self.id = task, f"item {task.item}"
        self._host, self._reports = host, reports
        self._last: list[Report] = []
        self._action: Action | None = None
        request = make_request(
            source, task.subject, task.protocol, None, task.action, task.first_proposal
        )
        self.stepper = Stepper(host, request, self._begin)

    def record(self, logged: Logged, *, goes_on: bool) -> None:
        self._action = logged.action or self._action
        # What decides a run travels with its end, so no loss can make it look merely cut off.
        (self._reports if goes_on else self._last).append(Noted(self.task.item, logged, goes_on))

    def decide(self, reason: str) -> None:
        if not (self.task.commits and self.stepper.witness):
            # Only Ctrl-C cancels a cohort's run, and that says nothing about its cell.
            ended = Ended(self.task.item, "interrupted" if reason == "cancelled" else reason)
            self._reports += [*self._last, ended]

    def commit(self) -> list[Report]:
        task, witness = self.task, self.stepper.witness
        if not (task.commits and witness and self._action):
            return []
        final, _, release = self._host.commit(self._terms, task.subject, witness, self._action, 0)
        return [*self._last, Ended(task.item, "certified", final, release)]

    def _begin(self, terms: Terms, _: Subject) -> "_Running":
        self._terms = terms
        self._reports.append(Began(self.task.item, terms))
        return self


def _fit(tasks: list[Task]) -> bool:
    prompts = {task.subject.prompt_ids for task in tasks}
    return (
        len(tasks) <= RUNS_TOGETHER
        and sum(task.subject.rows for task in tasks) <= ROWS_TOGETHER
        and (len(prompts) == 1 or sum(map(len, prompts)) <= PROMPT_TOKENS_TOGETHER)
    )


def _taken(reports: list[Report]) -> list[Report]:
    taken, reports[:] = reports[:], []
    return taken
