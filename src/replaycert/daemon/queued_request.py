"""A request's work, between the thread that does it and those that wait for it."""

import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from replaycert.certs.outcome import Outcome
from replaycert.daemon.forecast import USUAL_TOKENS, ExpectedRows, ForecastItem
from replaycert.engine.segments import MOST_TOKENS
from replaycert.runtime.job import Job
from replaycert.runtime.requests import CheckedRequest


def _shared_future() -> Future[Any]:
    """No waiter can cancel it for the others."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


class Deadline(NamedTuple):
    """Times are by `time.monotonic`."""

    expires: float
    span: float
    """The seconds that it was given."""
    latest: float = 0
    """If it has this, each segment gives it its span afresh, up to this time."""

    @property
    def seconds_left(self) -> float:
        return self.expires - time.monotonic()

    def renewed(self) -> "Deadline":
        expires = min(time.monotonic() + self.span, self.latest)
        return self._replace(expires=max(self.expires, expires))


@dataclass(eq=False, kw_only=True)
class QueuedRequest:
    """A new run if it has a `request`, or else the commit of an earlier one."""

    run_id: str
    request: CheckedRequest | None = None
    more: int = 0
    deadline: Deadline
    demand: ExpectedRows = field(default_factory=ExpectedRows)
    job: Job | None = None
    is_cancelled: bool = False
    is_abandoned: bool = False
    may_go: threading.Event = field(default_factory=threading.Event)
    """Set once it has room, or is to stop and so needs none."""
    started: Future[None] = field(default_factory=_shared_future)
    """Done once the run's start is in the log."""
    result: Future[Outcome] = field(default_factory=_shared_future)
    news: Future[None] = field(default_factory=_shared_future)
    """Done once the log has another segment, or the result is set. Take it before reading."""

    @property
    def working_bytes(self) -> int:
        return self.request.working_bytes if self.request else 0

    @property
    def seconds_left(self) -> float:
        return self.deadline.seconds_left

    @property
    def claim(self) -> ForecastItem:
        """A reply that renews its deadline owes only its next segment.

        To be admitted it owes a usual reply's length, so that streams are not slowed to a crawl.
        """
        job, request = self.job, self.request
        left = self.demand.after(job.rows if job else 0)
        rule = request.subject.cell.rule if request and request.commits else None
        due = left
        if self.deadline.latest and rule and rule.form is None:
            due = left.up_to(MOST_TOKENS if job else USUAL_TOKENS)
        return ForecastItem(left, due, self.seconds_left, self.deadline.span)

    def start(self, job: Job) -> None:
        self.job = job
        self._tell_job()
        self.started.set_result(None)

    def note_segment(self, job: Job) -> None:
        self.deadline = self.deadline.renewed()
        job.postpone(self.seconds_left)
        news, self.news = self.news, _shared_future()
        news.set_result(None)

    def cancel(self) -> None:
        """Stop its search, but no final replay. Any thread may call this."""
        self.is_cancelled = True
        self._tell_job()
        self.may_go.set()

    def abandon(self) -> None:
        """Cancel it, and release nothing more at any stage. Any thread may call this."""
        self.is_abandoned = True
        self.cancel()

    def settle(self, result: Outcome | Exception) -> None:
        self.request = None
        if isinstance(result, Exception):
            self.result.set_exception(result)
        else:
            self.result.set_result(result)
        if not self.started.done():
            self.started.set_result(None)
        self.news.set_result(None)

    def _tell_job(self) -> None:
        """Each side writes before it reads, so a job that is only now being made is told too."""
        job = self.job
        if job and self.is_abandoned:
            job.abandon()
        elif job and self.is_cancelled:
            job.cancel()
