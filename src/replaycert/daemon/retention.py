"""`--retain`, and dropping what the daemon remembers of runs that anyone has erased."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from replaycert.audit.erasure import Eraser
from replaycert.audit.period import now
from replaycert.certs.entries import Erasure
from replaycert.reading.filters import DAY
from replaycert.runtime.diagnostics import log, log_failure
from replaycert.runtime.service import Service

LOOK_SECONDS = 1
SWEEP_SECONDS = 3600
RETRY_SECONDS = 60
PAUSE_SECONDS = 0.05
"""Between a sweep's transactions, so that the runs in hand can write."""


class Retention:
    def __init__(self, service: Service, days: float | None) -> None:
        self._service, self._days = service, days
        self._stop = threading.Event()
        self._next_sweep = 0.0
        self._erasures = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._run, name="retention")
        thread.start()
        try:
            yield
        finally:
            self._stop.set()
            thread.join()

    def _run(self) -> None:
        while not self._stop.wait(LOOK_SECONDS):
            try:
                self._sweep()
            except Exception as error:
                log_failure("retention_failed", error)
            try:
                self._forget()
            except Exception as error:
                log_failure("retention_failed", error)
                self._stop.wait(RETRY_SECONDS)

    def _sweep(self) -> None:
        if self._days is None or time.monotonic() < self._next_sweep:
            return
        self._next_sweep = time.monotonic() + RETRY_SECONDS
        eraser = Eraser(self._service.ledger, finds_quotes=False)
        eraser.erase_until(
            now() - round(self._days * DAY), goes_on=lambda: not self._stop.wait(PAUSE_SECONDS)
        )
        done = eraser.finish()
        if done.erased or done.kept:
            log.info("erased", runs=len(done.erased), kept=len(done.kept), damaged=done.damaged)
        if done.failed:
            log.error("not_erased", runs=done.failed)
        self._next_sweep = time.monotonic() + min(SWEEP_SECONDS, self._days * DAY / 1000)

    def _forget(self) -> None:
        """The prefix cache holds the tokens of recent prompts, and does not know whose."""
        erasures = self._service.ledger.store.steps(Erasure.kind())
        if erasures != self._erasures:
            self._service.clear_prefix_cache()
            self._erasures = erasures
