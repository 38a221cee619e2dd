"""The requests in hand, each on a thread of its own. The engine shares its passes among them."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from math import ceil, inf

from replaycert.audit.stored_run import StoredRun
from replaycert.certs.outcome import Outcome
from replaycert.common_prefix import shared_length
from replaycert.daemon.forecast import RecentCosts, overrun
from replaycert.daemon.metrics import Metrics
from replaycert.daemon.queued_request import QueuedRequest
from replaycert.daemon.settings import DaemonSettings
from replaycert.daemon.store_watch import StoreWatch
from replaycert.errors import BadInput, ReplayCertError, StoreError, Unavailable
from replaycert.kernels.records import SLOTS
from replaycert.runtime.diagnostics import log, log_failure
from replaycert.runtime.final_replay import UNCOMMITTED
from replaycert.runtime.job import Job, commit_and_log
from replaycert.runtime.requests import CheckedRequest
from replaycert.runtime.service import Service

UPKEEP_SECONDS = 0.25
UPKEEP_PAUSE_SECONDS = 30
LONGEST_RETRY_SECONDS = 30


class QueueFull(Unavailable):
    """The queue has no room, or no time."""

    def __init__(self, message: str, retry_after: int = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Dispatcher:
    def __init__(self, service: Service, settings: DaemonSettings, metrics: Metrics) -> None:
        self._service, self._settings, self._metrics = service, settings, metrics
        self._queue: list[QueuedRequest] = []
        """Running or waiting, oldest first."""
        self._places_held = 0
        self._history = RecentCosts()
        self._store = StoreWatch(service.ledger)
        self._unclosed: list[Job] = []
        self._lock = threading.Lock()
        self._doubt: str | None = "the model is loading"
        self._drained_by = inf
        self._next_check = inf
        metrics.queued.set_function(lambda: len(self._queue))
        metrics.ready.set_function(lambda: self.why_not_ready is None)
        metrics.throughput.set_function(lambda: service.rows_a_second or 0)
        metrics.cached.set_function(service.cached_bytes)

    @property
    def why_not_ready(self) -> str | None:
        return self._why_closed or self._store.fault

    @contextmanager
    def place_held(self) -> Iterator[None]:
        with self._lock:
            self._require_room()
            self._places_held += 1
        try:
            yield
        finally:
            with self._lock:
                self._places_held -= 1

    def submit(self, *together: QueuedRequest) -> None:
        """All of them, or none."""
        if len(together) > self._settings.queue:
            raise BadInput(f"this daemon takes {self._settings.queue} runs at once at most")
        with self._lock:
            self._require_room(len(together))
            self._require_time(together)
            for queued in together:
                threading.Thread(target=self._serve, args=[queued], name="request").start()
                self._queue.append(queued)
            self._admit()

    def find(self, run_id: str) -> QueuedRequest | None:
        with self._lock:
            return next((queued for queued in self._queue if queued.run_id == run_id), None)

    def drain(self) -> None:
        """Take no more requests, and end `run` soon. A second call cancels what is left at once.

        It takes no lock, since a signal handler calls it.
        """
        grace = self._settings.drain if self._drained_by == inf else 0
        self._drained_by = time.monotonic() + grace

    def run(self) -> None:
        """Load the model and look after it until drained. Raises if it cannot be loaded at all."""
        self._service.reload()
        self._trust()
        while True:
            with self._lock:
                if not self._queue and self._drained_by < inf:
                    return
                if time.monotonic() >= self._drained_by:
                    for queued in self._queue:
                        queued.cancel()
            time.sleep(UPKEEP_SECONDS)  # no request waits on this thread
            try:
                self._look_after()
            except Exception as error:
                log_failure("upkeep_failed", error)
                self._next_check = time.monotonic() + UPKEEP_PAUSE_SECONDS

    @property
    def _why_closed(self) -> str | None:
        """A request is still taken while the store is at fault, since that may have passed."""
        return "the daemon is shutting down" if self._drained_by < inf else self._doubt

    def _require_room(self, places: int = 1) -> None:
        why = self._why_closed
        if why:
            raise Unavailable(why)
        if len(self._queue) + self._places_held + places > self._settings.queue:
            taken = len(self._queue) + self._places_held
            raise QueueFull(f"{taken} requests are already running or waiting")

    def _require_time(self, together: Sequence[QueuedRequest]) -> None:
        """An idle daemon takes anything, since asking again would not help."""
        held = [each for each in self._queue if each.request and not each.is_cancelled]
        newest = held[-1].request if held else None
        for queued in together:
            if queued.request:
                subject, ids = queued.request.subject, queued.request.subject.prompt_ids
                shared = _shared_tokens(ids, newest.subject.prompt_ids) if newest else 0
                known = max(shared, self._service.known_tokens(ids))
                queued.demand, newest = self._history.demand(subject, known), queued.request
        new, rate = [each.claim for each in together if each.request], self._service.rows_a_second
        late = overrun([each.claim for each in held], new, rate) if held and new and rate else 0
        if late:
            raise QueueFull(
                f"with the {len(held)} requests in hand, a deadline would be missed by about "
                f"{late:.1f} seconds. Ask again later",
                retry_after=min(ceil(late), LONGEST_RETRY_SECONDS),
            )

    def _admit(self) -> None:
        """The oldest always runs, so none starves. Each other begins once it fits in memory.

        A second commit of one run waits for the first, and so needs no replay.
        """
        taken = sum(each.working_bytes for each in self._queue[1:] if each.may_go.is_set())
        earlier: set[str] = set()
        for queued in self._queue:
            fits = taken + queued.working_bytes <= self._service.shared_bytes
            if not earlier:
                queued.may_go.set()
            elif fits and not queued.may_go.is_set() and queued.run_id not in earlier:
                taken += queued.working_bytes
                queued.may_go.set()
            earlier.add(queued.run_id)

    def _serve(self, queued: QueuedRequest) -> None:
        result: Outcome | Exception
        try:
            request = queued.request
            result = self._search(queued, request) if request else self._commit(queued)
        except Exception as error:
            result = error
            self._note_failure(queued, error)
        queued.job = None  # it holds the model, which an empty queue lets be reloaded
        with self._lock:
            self._queue.remove(queued)
            self._admit()
        queued.settle(result)

    def _search(self, queued: QueuedRequest, request: CheckedRequest) -> Outcome:
        job = self._service.begin(request, queued.run_id, queued.seconds_left)
        queued.start(job)
        while not (queued.may_go.wait(max(queued.seconds_left, 0)) or job.is_stopping()):
            pass
        released = 0
        while job.step():
            if job.released > released:
                released = job.released
                queued.note_segment(job)
        run = StoredRun.of(self._service.ledger.store, job.run_id)
        decided = run.as_decided()
        self._count(decided)
        self._metrics.count_reply(decided)
        if run.commit:
            self._count(run)
        outcome = run.outcome()
        if job.rows > queued.demand.prompt:
            with self._lock:
                self._history.note(request.subject, outcome, job.rows - queued.demand.prompt)
        if request.commits and outcome.status == "certified":
            raise Unavailable(UNCOMMITTED)
        return outcome

    def _commit(self, queued: QueuedRequest) -> Outcome:
        may_go = queued.may_go.wait(max(queued.seconds_left, 0))
        outcome = self._service.outcome(queued.run_id)
        if outcome.status != "certified":
            return outcome
        if not may_go or queued.is_abandoned or time.monotonic() >= self._drained_by:
            raise Unavailable(UNCOMMITTED)
        final = self._service.replay(queued.run_id, queued.more)
        if queued.is_abandoned and final and final.release:
            raise Unavailable(UNCOMMITTED)
        run = commit_and_log(self._service.ledger, queued.run_id, final)
        self._count(run)
        return run.outcome()

    def _count(self, run: StoredRun) -> None:
        verdict = run.verdict
        if verdict:
            self._metrics.outcomes.labels(verdict.status, verdict.reason or "", verdict.tier).inc()
            if verdict.status == "failed_closed":
                self._distrust(str(verdict.reason))

    def _note_failure(self, queued: QueuedRequest, error: Exception) -> None:
        """The others go on, since each run's audit measures the model for itself."""
        log_failure("step_failed", error, run_id=queued.run_id)
        error.__context__ = error.__cause__ = error.__traceback__ = None  # they hold the model
        if queued.job and not queued.job.done:
            queued.job.abandon()  # its client is told of an error
            self._unclosed.append(queued.job)
        if isinstance(error, StoreError):
            self._store.note(error)

    def _look_after(self) -> None:
        self._store.look()
        with suppress(ReplayCertError):  # the store refused their ends, and may do so again
            for job in self._unclosed[:]:
                if not job.step():
                    self._unclosed.remove(job)
        if time.monotonic() < self._next_check or self._drained_by < inf:
            return
        if self._doubt:
            if not self._queue:  # and none can join it
                self._service.reload()
                self._trust()
            return
        with self._lock:
            self._next_check = 0 if self._doubt else time.monotonic() + self._settings.recheck
        if self._service.recheck():
            log.info("weights_rechecked")
            self._service.ledger.recover()
        else:
            self._distrust("weights")

    def _trust(self) -> None:
        log.info("ready")
        with self._lock:
            self._doubt, self._next_check = None, time.monotonic() + self._settings.recheck

    def _distrust(self, check: str) -> None:
        with self._lock:
            if not self._doubt:
                log.error("integrity_failure", check=check)
                self._metrics.reloads.inc()
                self._doubt = f"the model is being reloaded after `{check}` failed"
                self._next_check = 0
            for queued in self._queue:
                queued.abandon()


def _shared_tokens(first: Sequence[int], second: Sequence[int]) -> int:
    """In whole blocks, as the prefix cache will share them."""
    return shared_length(first, second) // SLOTS * SLOTS
