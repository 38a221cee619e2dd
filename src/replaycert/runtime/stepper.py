"""Taking runs a step at a time, alone or together, with each event passed to a recorder."""

import time
import typing
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from replaycert.abi.action import Action
from replaycert.audit.run_audit import Witness
from replaycert.certs.context import Subject, Terms
from replaycert.certs.events import Logged, TierOpened, Trial
from replaycert.certs.gates import certify
from replaycert.certs.protocol import Protocol
from replaycert.engine.executor import Executor
from replaycert.engine.probe import Finder, Query, Reading
from replaycert.runtime.events import log
from replaycert.runtime.host import Host
from replaycert.tiers.calculator import answer
from replaycert.tiers.gauge import Gauge


class Request(NamedTuple):
    """A run that has passed every check that needs no weights."""

    subject: Subject
    protocol: Protocol
    finders: Sequence[Finder]
    action: Action | None = None
    first_proposal: Action | None = None


class Recorder(typing.Protocol):
    @property
    def id(self) -> str: ...
    def record(self, logged: Logged, *, goes_on: bool) -> None: ...
    def decide(self, reason: str) -> object: ...


class Progress(NamedTuple):
    tier: int = 0
    finder: str | None = None
    updates: int = 0
    budget: int = 0
    slack: float | None = None
    """How far the worst gate was past its threshold at the last reading. Negative is a miss."""


class Stepper:
    def __init__(
        self,
        host: Host,
        request: Request,
        start: typing.Callable[[Terms, Subject], Recorder],
        deadline: float | None = None,
    ) -> None:
        self.progress = Progress()
        self.has_begun = self.done = False
        self._host, self._request = host, request
        self._expires = None if deadline is None else time.monotonic() + deadline
        with host.turn():
            self._context = host.context(request.subject, request.protocol)
            self._executor = Executor(self._context.state, request.subject, request.protocol)
        if request.action is None:
            self._steps = self._executor.search(request.finders, request.first_proposal)
        else:
            self._steps = self._executor.check(request.action)
        self._gauge: Gauge | None = None
        self._query: Query | None = None
        self._answer: object = None
        self._ending: str | None = None
        self._recorder = start(self._executor.audit.terms, request.subject)
        self.run_id = self._recorder.id
        self._log = log.bind(run_id=self.run_id)
        self._log.info("run_started", protocol=request.protocol.name)

    def step(self) -> bool:
        """Do one replay or answer one probe query. Returns whether there is more to do."""
        step_together([self])
        return not self.done

    def cancel(self) -> None:
        """Abstain at the next step. Any thread may call this."""
        self._executor.stop = self._executor.stop or "cancelled"

    def is_stopping(self) -> bool:
        """Whether the run has been cancelled or is past its deadline."""
        if self._expires is not None and time.monotonic() >= self._expires:
            self._executor.stop = self._executor.stop or "deadline"
        return self._executor.stop is not None

    @property
    def witness(self) -> Witness | None:
        return self._executor.audit.witness

    def _advance(self) -> None:
        """Go on to the next query, missed proposal or verdict."""
        if self.is_stopping() and not self.has_begun:  # so it needs no snapshots
            self._ending = self._executor.stop
        if self._ending is not None:
            return self._finish(self._ending)
        self.has_begun = True
        sent, self._answer = self._answer, None
        try:
            item = self._steps.send(sent)
            while isinstance(item, Logged):
                self._record(item)
                if isinstance(item.event, Trial) and self._executor.audit.verdict is None:
                    return None
                item = next(self._steps)
        except StopIteration:
            return self._finish(self._executor.stop or "exhausted")
        self._query = item
        return None

    def _record(self, logged: Logged) -> None:
        event, action = logged
        audit = self._executor.audit
        self._recorder.record(logged, goes_on=audit.verdict is None)
        if isinstance(event, TierOpened) and audit.verdict is None:
            tier = audit.terms.protocol.tiers[event.stamp.tier - 1]
            budget = tier.budget + audit.terms.protocol.shrink
            self.progress = Progress(event.stamp.tier, tier.finder, 0, budget)
            self._gauge = None
            self._log.info("tier_opened", tier=event.stamp.tier, finder=tier.finder)
        elif isinstance(event, Trial) and action and audit.verdict is None:
            missed = certify(audit.terms, action, event.fp32, event.bf16).failed
            self._log.info("proposal_missed", tier=event.stamp.tier, gate=missed)

    def _tier_gauge(self) -> Gauge:
        if self._gauge is None:
            subject, protocol = self._request.subject, self._request.protocol
            self._gauge = Gauge(self._context.state, subject, protocol, self._context.pullbacks)
        return self._gauge

    def _hear(self, query: Query, found: object) -> None:
        self._query, self._answer = None, found
        if isinstance(found, Reading) and query.precision == self._request.protocol.serving:
            updates = self.progress.updates + (self.progress.slack is not None)
            self.progress = self.progress._replace(updates=updates, slack=float(found.slacks.min()))

    def _finish(self, reason: str) -> None:
        """If the store refuses the decision, the next step tries again."""
        self._ending, self._gauge, self._query, self._answer = reason, None, None, None
        verdict = self._executor.audit.conclude(reason)
        if verdict.status == "failed_closed":
            self._host.contexts.clear()
        self._recorder.decide(reason)
        self.done = True
        self._log.info("run_decided", status=verdict.status, reason=verdict.reason)


def step_together(steppers: Sequence[Stepper]) -> None:
    """Step runs of one host, answering their probes in shared passes. Replays are never shared."""
    host = steppers[0]._host
    with host.turn(), _closing_on_error(steppers):
        for each in steppers:
            if not each.done and each._query is None:
                each._advance()
        asking = [(each, each._query) for each in steppers if each._query]
        # Readings wait for gradients, so that runs fall into step and share more passes.
        asking = [(each, query) for each, query in asking if query.call != "read"] or asking
        found = answer(host.shadows, [(each._tier_gauge(), query) for each, query in asking])
        for (each, query), heard in zip(asking, found, strict=True):
            each._hear(query, heard)


@contextmanager
def _closing_on_error(steppers: Sequence[Stepper]) -> Iterator[None]:
    """Close the runs before an error leaves them. A verdict that was reached stands."""
    try:
        yield
    except BaseException as error:
        for each in steppers:
            if each._ending is None:
                each._finish("cancelled" if isinstance(error, KeyboardInterrupt) else "interrupted")
        raise
