"""One run's state machine: searching, then perhaps awaiting its commit, then ended.

It owns no store. Each step returns what happened, and its caller logs that or ships it.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from replaycert.abi.action import Action
from replaycert.audit.commit import FinalReplay
from replaycert.audit.run_audit import Certified
from replaycert.certs.events import Logged, TierOpened, Trial, certify_trial
from replaycert.engine.engine import Engine
from replaycert.engine.probe import Query, Reading
from replaycert.engine.rule_executor import RuleExecutor
from replaycert.engine.scheduler import Stopped
from replaycert.engine.stop import Stop
from replaycert.model.memory import free_bytes, is_out_of_memory
from replaycert.runtime.diagnostics import log
from replaycert.runtime.final_replay import executor_for, final_replay
from replaycert.runtime.requests import CheckedRequest
from replaycert.runtime.sizing import SMALL_SEARCH_BYTES
from replaycert.tiers.objective import Objective
from replaycert.tiers.reply_objective import ReplyObjective


class RunStage(Enum):
    SEARCHING = auto()
    AWAITING_COMMIT = auto()
    """It has a witness, and its next step is the final replay."""
    ENDED = auto()


class SearchProgress(NamedTuple):
    tier: int = 0
    finder: str | None = None
    updates: int = 0
    budget: int = 0
    slack: float | None = None
    """How far the worst gate was past its threshold at the last reading. Negative is a miss."""


@dataclass
class RunUpdate:
    """What one step of one run did. It carries no verdict: the ledger draws that from events."""

    events: list[Logged] = field(default_factory=list)
    stop_reason: str | None = None
    """Set by the step that ends the search."""
    final: FinalReplay | None = None


class StepResult(NamedTuple):
    update: RunUpdate
    error: BaseException | None
    """What ended the run early. Raise it once the update is safe."""


class Run:
    """Its steps run on its caller's thread, and share passes with runs on other threads."""

    def __init__(
        self, engine: Engine, request: CheckedRequest, deadline: float | None = None
    ) -> None:
        self.request = request
        self.stage = RunStage.SEARCHING
        self.progress = SearchProgress()
        self.has_begun = False
        self.last_action: Action | None = None
        """The last that was replayed, which for a certified run is its witness."""
        self.log = log
        """The caller binds the run's name to this, once it has one."""
        self._engine, self._stop = engine, Stop(deadline)
        executor = executor_for(engine, request.subject, request.protocol, self._stop)
        self._executor, self._audit = executor, executor.audit
        executor.releases = request.commits
        self.terms = executor.audit.terms
        if request.action is None:
            self._search = executor.search(request.finders, request.first_proposal)
        else:
            self._search = executor.try_supplied(request.action)
        self._objective: Objective | ReplyObjective | None = None
        self._answer: object = None
        self._update = RunUpdate()
        self.client = executor.state.client

    @property
    def certified(self) -> Certified | None:
        return self._audit.certified

    def step(self) -> StepResult:
        """Go on to the next query's answer, trial or verdict, or else make the final replay."""
        failure = None
        try:
            if self.stage is RunStage.AWAITING_COMMIT:
                self._replay_to_commit()
            elif self.stage is RunStage.SEARCHING:
                self._search_within_memory()
        except BaseException as error:
            failure = error
            self.abandon(error)
        update, self._update = self._update, RunUpdate()
        return StepResult(update, failure)

    def cancel(self) -> None:
        """Abstain at the next pass, if it is still searching. Any thread may call this."""
        self._stop.cancel()

    def postpone(self, deadline: float) -> None:
        self._stop.postpone(deadline)

    def is_stopping(self) -> bool:
        """Whether the run has been cancelled or is past its deadline."""
        return self._stop.is_due()

    def forgo_commit(self) -> None:
        """End with the search, and leave any certificate uncommitted."""
        if self.stage is RunStage.SEARCHING:
            self._executor.releases = False
        else:
            self._end()

    def abandon(self, error: BaseException) -> str:
        """Go no further, and give the reason to log. A verdict that was reached stands."""
        reason = "cancelled" if isinstance(error, KeyboardInterrupt) else "interrupted"
        if self.stage is RunStage.SEARCHING:
            self._end_search(reason)
        self._end()
        return reason

    def _search_within_memory(self) -> None:
        """Running out ends this search alone. It is no sign that anything was tampered with."""
        try:
            self._search_on()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._engine.forget()
            self._end_search("memory")

    def _search_on(self) -> None:
        if not self.has_begun and (self.is_stopping() or not self._has_room()):
            self._end_search(self._stop.reason or "memory")  # so it needs no snapshots
            return
        self.has_begun = True
        sent, self._answer = self._answer, None
        try:
            item = self._search.send(sent)
            while not isinstance(item, Query):
                self._note(item)
                if isinstance(item.event, Trial) and self._audit.verdict is None:
                    return
                item = next(self._search)
        except StopIteration:
            self._end_search(self._stop.reason or "exhausted")
        else:
            with suppress(Stopped):
                self._take_answer(item)

    def _has_room(self) -> bool:
        """The system may kill a process that takes too much, and not refuse it."""
        needed, device = self.request.working_bytes, self._engine.device
        if needed <= SMALL_SEARCH_BYTES or needed <= free_bytes(device):
            return True
        self._engine.forget()
        return needed <= free_bytes(device)

    def _note(self, logged: Logged) -> None:
        self._update.events.append(logged)
        event, action = logged.event, logged.action
        self.last_action = action or self.last_action
        if self._audit.verdict is not None:
            return
        if isinstance(event, TierOpened):
            protocol = self.terms.protocol
            tier = protocol.tiers[event.stamp.tier - 1]
            budget = self.terms.budget(event.stamp.tier) + protocol.shrink
            self.progress = SearchProgress(event.stamp.tier, tier.finder, 0, budget)
            self._objective = None
            self.log.info("tier_opened", tier=event.stamp.tier, finder=tier.finder)
        elif isinstance(event, Trial) and action and event.source != "segment":
            if isinstance(self._objective, ReplyObjective):
                self._objective.has_misled = True
            missed = certify_trial(self.terms, event, action).failed
            self.log.info("proposal_missed", tier=event.stamp.tier, gate=missed)

    def _take_answer(self, query: Query) -> None:
        executor = self._executor
        if self._objective is None and isinstance(executor, RuleExecutor):
            self._objective = ReplyObjective(executor.window, query.tier)
        elif self._objective is None:
            self._objective = Objective(executor.state, executor.subject, executor.protocol)
        self._answer = found = self._objective.answer(query)
        if isinstance(found, Reading) and query.precision == self.request.protocol.serving:
            updates = 0 if self.progress.slack is None else self.progress.updates + 1
            self.progress = self.progress._replace(updates=updates, slack=float(found.slacks.min()))

    def _end_search(self, reason: str) -> None:
        self._objective = self._answer = None
        self._update.stop_reason = reason
        verdict = self._audit.conclude(reason)
        if verdict.status == "failed_closed":
            self._engine.forget()
        self.stage = RunStage.AWAITING_COMMIT
        if verdict.status != "certified" or not self._executor.releases:
            self._end()
        self.log.info("run_decided", status=verdict.status, reason=verdict.reason)

    def _replay_to_commit(self) -> None:
        certified, witness = self.certified, self.last_action
        if certified and witness:
            self._executor.state.client.is_stopped = lambda: False  # no deadline holds a commit
            self._update.final = final_replay(
                self._executor, self.terms, certified, witness, self.request.more
            )
        self._end()

    def _end(self) -> None:
        """Its blocks of the KV cache go back at once, however long its caller keeps it."""
        if self.stage is not RunStage.ENDED:
            self.stage = RunStage.ENDED
            del self._executor, self._search
