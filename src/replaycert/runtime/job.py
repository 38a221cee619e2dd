"""A job: one run, taken a step at a time, with each event passed to its recorder."""

import time
import typing
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from replaycert.abi.action import Action
from replaycert.certs.context import Subject, Terms
from replaycert.certs.entries import Verdict
from replaycert.certs.events import Logged, TierOpened, Trial
from replaycert.certs.gates import certify
from replaycert.certs.outcome import Outcome
from replaycert.certs.protocol import Protocol
from replaycert.engine.executor import Executor
from replaycert.engine.probe import Finder, Query, Reading
from replaycert.runtime.events import log
from replaycert.runtime.host import Host
from replaycert.tiers.calculator import Calculator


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
    def decide(self, reason: str) -> Verdict: ...
    def outcome(self) -> Outcome: ...


class Progress(NamedTuple):
    tier: int = 0
    finder: str | None = None
    updates: int = 0
    budget: int = 0
    slack: float | None = None
    """How far the worst gate was past its threshold at the last reading. Negative is a miss."""


class Job:
    """Made by `Runtime.start`. Iterate over it to see its progress, or ask for its `result`."""

    def __init__(
        self,
        host: Host,
        request: Request,
        start: typing.Callable[[Terms, Subject], Recorder],
        deadline: float | None = None,
    ) -> None:
        self.progress = Progress()
        self.done = False
        self._host, self._request = host, request
        self._expires = None if deadline is None else time.monotonic() + deadline
        with host.turn():
            self._context = host.context(request.subject, request.protocol)
            self._executor = Executor(self._context.state, request.subject, request.protocol)
        if request.action is None:
            self._steps = self._executor.search(request.finders, request.first_proposal)
        else:
            self._steps = self._executor.check(request.action)
        self._calculator: Calculator | None = None
        self._answer: object = None
        self._ending: str | None = None
        self._recorder = start(self._executor.audit.terms, request.subject)
        self.run_id = self._recorder.id
        self._log = log.bind(run_id=self.run_id)
        self._log.info("run_started", protocol=request.protocol.name)

    def step(self) -> bool:
        """Do one replay or answer one probe query. Returns whether there is more to do."""
        with self._host.turn():
            if self.done:
                return False
            if self._expires is not None and time.monotonic() >= self._expires:
                self._executor.stop = self._executor.stop or "deadline"
            try:
                if self._ending is None:
                    self._advance()
                else:
                    self._finish(self._ending)
            except BaseException as error:
                self._abandon(error)
                raise
        return not self.done

    def cancel(self) -> None:
        """Abstain at the next step. Any thread may call this."""
        self._executor.stop = self._executor.stop or "cancelled"

    def result(self) -> Outcome:
        while self.step():
            pass
        return self._recorder.outcome()

    def __iter__(self) -> Iterator[Progress]:
        while self.step():
            yield self.progress

    def _advance(self) -> None:
        answer, self._answer = self._answer, None
        try:
            item = self._steps.send(answer)
            while isinstance(item, Logged):
                self._record(item)
                if isinstance(item.event, Trial) and self._executor.audit.verdict is None:
                    return
                item = next(self._steps)
        except StopIteration:
            self._finish(self._executor.stop or "exhausted")
        else:
            self._ask(item)

    def _record(self, logged: Logged) -> None:
        event, action = logged
        audit = self._executor.audit
        self._recorder.record(logged, goes_on=audit.verdict is None)
        if isinstance(event, TierOpened):
            tier = audit.terms.protocol.tiers[event.stamp.tier - 1]
            self.progress = Progress(event.stamp.tier, tier.finder, 0, tier.budget)
            self._calculator = None
            self._log.info("tier_opened", tier=event.stamp.tier, finder=tier.finder)
        elif isinstance(event, Trial) and action and audit.verdict is None:
            missed = certify(audit.terms, action, event.fp32, event.bf16).failed
            self._log.info("proposal_missed", tier=event.stamp.tier, gate=missed)

    def _ask(self, query: Query) -> None:
        subject, protocol = self._request.subject, self._request.protocol
        self._calculator = self._calculator or Calculator(
            self._context.state, subject, protocol, self._host.shadows, self._context.pullbacks
        )
        self._answer = self._calculator.answer(query)
        if isinstance(self._answer, Reading) and query.precision == protocol.serving:
            updates = self.progress.updates + (self.progress.slack is not None)
            slack = float(self._answer.slacks.min())
            self.progress = self.progress._replace(updates=updates, slack=slack)

    def _abandon(self, error: BaseException) -> None:
        """Close the run before an error leaves it. A verdict that was reached stands."""
        if self._ending is None:
            self._finish("cancelled" if isinstance(error, KeyboardInterrupt) else "interrupted")

    def _finish(self, reason: str) -> None:
        """If the store refuses the decision, the next step tries again."""
        self._ending, self._calculator, self._answer = reason, None, None
        if self._executor.audit.conclude(reason).status == "failed_closed":
            self._host.contexts.clear()
        verdict = self._recorder.decide(reason)
        self.done = True
        self._log.info("run_decided", status=verdict.status, reason=verdict.reason)
