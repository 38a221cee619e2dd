"""Whether the log can be written, for `/readyz`."""

import time

from replaycert.audit.ledger import Ledger
from replaycert.errors import KeyRotated, ReplayCertError, RolledBack, StoreBusy
from replaycert.runtime.diagnostics import log, log_failure

SECONDS_BETWEEN_TRIALS = 1
BUSY_SECONDS = 10
"""Another writer may hold the store for so long before that is a fault."""
UNWRITABLE = "the log cannot be read or written now"
ROLLED_BACK = (
    "the store has lost entries that were signed. Put the longer log back, "
    "or run `replaycert log accept-restore` and restart"
)
KEY_ROTATED = "the log's key was rotated, and the daemon's key file does not hold the new one"


class StoreWatch:
    def __init__(self, ledger: Ledger) -> None:
        self.fault: str | None = None
        self._ledger = ledger
        self._next_trial = 0.0
        self._busy_since: float | None = None

    def note(self, error: ReplayCertError) -> None:
        if self.fault is None:
            log_failure("store_failed", error)
        self.fault = why_unusable(error)

    def look(self) -> None:
        """After a failure the trial also makes the file grow, which a full disk refuses."""
        if time.monotonic() < self._next_trial:
            return
        try:
            self._ledger.try_writing(grows=self.fault is not None)
        except StoreBusy as error:
            self._busy_since = self._busy_since or time.monotonic()
            if time.monotonic() - self._busy_since >= BUSY_SECONDS:
                self.note(error)
        except ReplayCertError as error:
            self.note(error)
        else:
            if self.fault:
                log.info("store_recovered")
            self.fault = self._busy_since = None
        self._next_trial = time.monotonic() + SECONDS_BETWEEN_TRIALS


def why_unusable(error: ReplayCertError) -> str:
    """With no path, since anyone may ask."""
    if isinstance(error, KeyRotated):
        return KEY_ROTATED
    return ROLLED_BACK if isinstance(error, RolledBack) else UNWRITABLE
