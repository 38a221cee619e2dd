"""The one thread that touches the model. It steps each request in turn, and never batches."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import inf

from replaycert.certs.outcome import Outcome
from replaycert.daemon.metrics import Metrics
from replaycert.daemon.queued_request import QueuedRequest
from replaycert.daemon.settings import Settings
from replaycert.daemon.store_watch import StoreWatch
from replaycert.errors import ReplayCertError, StoreError, Unavailable
from replaycert.model.memory import is_out_of_memory
from replaycert.runtime.diagnostics import log, log_failure
from replaycert.runtime.job import Job
from replaycert.runtime.model_runner import UNSPENT
from replaycert.runtime.service import Service
from replaycert.runtime.sizing import SMALL_SEARCH_BYTES

IDLE_SECONDS = 0.5
UPKEEP_PAUSE_SECONDS = 30
DEAREST = 8
"""A second of the model costs a request one more for each that it has had, up to so many."""


class Full(Unavailable):
    """The queue has no room."""


class Scheduler:
    def __init__(self, service: Service, settings: Settings, metrics: Metrics) -> None:
        self._service, self._settings, self._metrics = service, settings, metrics
        self._queue: list[QueuedRequest] = []
        self._places_held = 0
        self._store = StoreWatch(service.ledger)
        self._unclosed: list[Job] = []
        self._changed = threading.Condition()
        self._doubt: str | None = "the model is loading"
        self._drained_by = inf
        self._next_check = inf
        self._clock = 0.0
        """When the last turn was due. A new request starts here, and so goes first."""
        metrics.queued.set_function(lambda: len(self._queue))
        metrics.ready.set_function(lambda: self.why_not_ready is None)

    @property
    def why_not_ready(self) -> str | None:
        return self._why_closed or self._store.fault

    @property
    def _why_closed(self) -> str | None:
        """A request is still taken while the store is at fault, since that may have passed."""
        return "the daemon is shutting down" if self._drained_by < inf else self._doubt

    @contextmanager
    def place_held(self) -> Iterator[None]:
        with self._changed:
            self._require_room()
            self._places_held += 1
        try:
            yield
        finally:
            with self._changed:
                self._places_held -= 1

    def submit(self, queued: QueuedRequest) -> QueuedRequest:
        with self._changed:
            self._require_room()
            self._queue.append(queued)
            self._changed.notify()
        return queued

    def find(self, run_id: str) -> QueuedRequest | None:
        return next((queued for queued in self._queue[:] if queued.run_id == run_id), None)

    def drain(self) -> None:
        """Take no more requests, and end `run` soon. A second call cancels what is left at once."""
        grace = self._settings.drain if self._drained_by == inf else 0
        self._drained_by = time.monotonic() + grace

    def run(self) -> None:
        """Load the model and serve until drained. Raises if the model cannot be loaded at all."""
        self._service.reload()
        self._trust()
        while True:
            with self._changed:
                if not self._queue and self._drained_by < inf:
                    return
                self._changed.wait_for(lambda: self._queue, IDLE_SECONDS)
            queued = self._next_in_turn()
            if queued:
                self._give_turn(queued)
            self._metrics.cached.set(self._service.cached_bytes())
            try:
                self._look_after()
            except Exception as error:
                log_failure("upkeep_failed", error)
                self._next_check = time.monotonic() + UPKEEP_PAUSE_SECONDS

    def _require_room(self) -> None:
        why = self._why_closed
        if why:
            raise Unavailable(why)
        if len(self._queue) + self._places_held >= self._settings.queue:
            raise Full(f"{self._settings.queue} requests are already running or waiting")

    @property
    def _must_stop(self) -> bool:
        return bool(self._doubt) or time.monotonic() >= self._drained_by

    def _next_in_turn(self) -> QueuedRequest | None:
        queue = self._queue[:]
        for queued in queue:
            is_called_off = queued.is_cancelled or queued.seconds_left < 0
            if self._must_stop or (is_called_off and not queued.is_committing):
                return queued
        able = [queued for queued in queue if not self._waits_for_memory(queued)]
        first = min(able, key=lambda queued: queued.due, default=None)
        if first:
            self._clock = max(self._clock, first.due)
        return first

    def _give_turn(self, queued: QueuedRequest) -> None:
        result: Outcome | Exception | None
        began = time.monotonic()
        try:
            result = self._step(queued)
        except Exception as error:
            result = error
            log_failure("step_failed", error, run_id=queued.run_id)
            error.__context__ = error.__cause__ = error.__traceback__ = None  # they hold the model
            if queued.job and not queued.job.done:
                queued.job.forgo_commit()  # its client is told of an error
                self._unclosed.append(queued.job)
            if isinstance(error, StoreError):
                self._store.note(error)
            elif not isinstance(error, ReplayCertError) and not is_out_of_memory(error):
                self._distrust(type(error).__name__)
        took = time.monotonic() - began
        queued.due = max(queued.due, self._clock) + took * min(1 + queued.served, DEAREST)
        queued.served += took
        if result is not None:
            with self._changed:
                self._queue.remove(queued)
            queued.settle(result)

    def _step(self, queued: QueuedRequest) -> Outcome | None:
        must_stop = self._must_stop
        if must_stop and queued.is_committing:
            raise Unavailable(UNSPENT)
        if queued.request and queued.job is None:
            queued.job = self._service.begin(queued.request, queued.run_id, queued.seconds_left)
            queued.started.set_result(None)
        if queued.job:
            return self._step_job(queued, queued.job, must_stop)
        if queued.committing is None:
            outcome = self._service.outcome(queued.run_id)
            if outcome.status != "certified":
                return outcome
            if must_stop or queued.seconds_left < 0:
                raise Unavailable(UNSPENT)
            queued.committing = self._service.committing(queued.run_id, queued.more)
        return None if queued.committing.go_on() else self._count(queued.committing.result)

    def _step_job(self, queued: QueuedRequest, job: Job, must_stop: bool) -> Outcome | None:
        if must_stop or queued.is_cancelled:
            job.cancel()
        if self._waits_for_memory(queued):
            return None
        was_searching = not job.awaits_commit
        job.step()
        if was_searching and job.awaits_commit:
            self._count(self._service.outcome(job.run_id))
        if not job.done:
            return None
        outcome = job.result()
        is_counted = not was_searching and outcome.status == "certified"  # it was abandoned
        return outcome if is_counted else self._count(outcome)

    def _waits_for_memory(self, queued: QueuedRequest) -> bool:
        if queued.request is None:  # commits of earlier runs have no size, so one goes at a time
            return any(each.committing for each in self._queue[:] if each is not queued)
        job = queued.job
        if job is None or job.has_begun or job.is_stopping():
            return False
        return not self._has_memory_for(queued)

    def _has_memory_for(self, queued: QueuedRequest) -> bool:
        """Small searches never wait. Large ones share the budget, in the order that they came."""
        large = [each for each in self._queue[:] if each.working_bytes > SMALL_SEARCH_BYTES]
        if queued not in large[1:]:
            return True
        ahead = large[: large.index(queued) + 1]
        return sum(each.working_bytes for each in ahead) <= self._service.cache_bytes

    def _count(self, outcome: Outcome) -> Outcome:
        self._metrics.outcomes.labels(outcome.status, outcome.reason or "", outcome.tier).inc()
        if outcome.status == "failed_closed":
            self._distrust(str(outcome.reason))
        return outcome

    def _look_after(self) -> None:
        self._store.look()
        # A run whose end the store refused is closed once it can be.
        with suppress(ReplayCertError):
            self._unclosed = [job for job in self._unclosed if job.step()]
        if time.monotonic() < self._next_check or self._drained_by < inf:
            return
        if self._doubt:
            if not self._queue:
                self._service.reload()
                self._trust()
        elif self._service.recheck():
            self._trust()
            self._service.ledger.recover()
        else:
            self._distrust("weights")

    def _trust(self) -> None:
        log.info("ready" if self._doubt else "weights_rechecked")
        self._doubt, self._next_check = None, time.monotonic() + self._settings.recheck

    def _distrust(self, check: str) -> None:
        if not self._doubt:
            log.error("integrity_failure", check=check)
            self._metrics.reloads.inc()
            self._doubt, self._next_check = f"the model is being reloaded after `{check}` failed", 0
