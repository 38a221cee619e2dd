"""A request's work, as the scheduler holds it."""

import time
from concurrent.futures import Future
from dataclasses import dataclass, field

from replaycert.certs.outcome import Outcome
from replaycert.engine.pacing import InHand
from replaycert.runtime.job import Job
from replaycert.runtime.requests import Request


@dataclass(eq=False, kw_only=True)
class QueuedRequest:
    """A new run if it has a `request`, or else the commit of an earlier one."""

    run_id: str
    request: Request | None = None
    more: int = 0
    expires: float
    served: float = 0
    """Seconds of the model that it has had."""
    due: float = 0
    """When its next step has its turn, by the scheduler's own clock."""
    job: Job | None = None
    committing: InHand[Outcome] | None = None
    is_cancelled: bool = False
    started: Future[None] = field(default_factory=Future)
    """Done once the run's start is in the log."""
    result: Future[Outcome] = field(default_factory=Future)

    def __post_init__(self) -> None:
        for future in (self.started, self.result):
            future.set_running_or_notify_cancel()  # so that no waiter can cancel it for the others

    @property
    def working_bytes(self) -> int:
        return self.request.working_bytes if self.request else 0

    @property
    def seconds_left(self) -> float:
        return self.expires - time.monotonic()

    @property
    def is_committing(self) -> bool:
        """Whether only its final replay is left, which no deadline or cancel stops."""
        return self.committing is not None or (self.job is not None and self.job.awaits_commit)

    def abandon(self) -> None:
        """Nobody can get its answer, so stop it at any stage. Any thread may call this."""
        self.is_cancelled = True  # first, for a job that is only now being made
        job = self.job
        if job:
            job.abandon()

    def settle(self, result: Outcome | Exception) -> None:
        self.job = self.request = self.committing = None
        if isinstance(result, Exception):
            self.result.set_exception(result)
        else:
            self.result.set_result(result)
        if not self.started.done():
            self.started.set_result(None)
