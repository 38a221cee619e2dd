"""A job: a run that is logged as its caller steps it."""

from collections.abc import Iterator
from functools import partial

from replaycert.audit.ledger import Ledger
from replaycert.audit.run import Run
from replaycert.certs.outcome import Outcome
from replaycert.runtime.host import Host
from replaycert.runtime.stepper import Progress, Request, Stepper


class Job(Stepper):
    """Made by `Runtime.start`. Iterate over it to see its progress, or ask for its `result`."""

    def __init__(
        self,
        host: Host,
        request: Request,
        ledger: Ledger,
        deadline: float | None,
        run_id: str | None = None,
    ) -> None:
        super().__init__(host, request, partial(ledger.start, run_id=run_id), deadline)
        self._store = ledger.store

    def result(self) -> Outcome:
        while self.step():
            pass
        return Run.find(self._store, self.run_id).outcome()

    def __iter__(self) -> Iterator[Progress]:
        while self.step():
            yield self.progress
