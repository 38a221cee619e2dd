"""One run's state machine: searching, then perhaps awaiting its commit, then ended.

It owns no store. Each step returns what happened, and its caller logs that or ships it.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from replaycert.abi.action import Action
from replaycert.audit.commit import FinalReplay
from replaycert.audit.run_audit import Certified
from replaycert.certs.events import Logged, TierOpened, Trial, certify_trial
from replaycert.engine.executor import Executor
from replaycert.engine.loading.memory import free_bytes, is_out_of_memory
from replaycert.engine.pacing import InHand, Paced, in_slices, unless
from replaycert.engine.probe import Query, Reading
from replaycert.runtime.diagnostics import log
from replaycert.runtime.model_runner import ModelRunner
from replaycert.runtime.requests import Request
from replaycert.runtime.sizing import SMALL_SEARCH_BYTES
from replaycert.tiers.objective import Objective
from replaycert.tiers.queries import answer
from replaycert.tiers.reply_objective import ReplyObjective


class Stage(Enum):
    SEARCHING = auto()
    AWAITING_COMMIT = auto()
    """It has a witness, and its next step is the final replay."""
    ENDED = auto()


class Progress(NamedTuple):
    tier: int = 0
    finder: str | None = None
    updates: int = 0
    budget: int = 0
    slack: float | None = None
    """How far the worst gate was past its threshold at the last reading. Negative is a miss."""


@dataclass
class Update:
    """What one step of one run did. It carries no verdict: the ledger draws that from events."""

    events: list[Logged] = field(default_factory=list)
    stop_reason: str | None = None
    """Set by the step that ends the search."""
    final: FinalReplay | None = None


class Stepped(NamedTuple):
    updates: list[Update]
    """One for each run."""
    error: BaseException | None
    """What ended the searches early. Raise it once their updates are safe."""


class Run:
    def __init__(
        self, runner: ModelRunner, request: Request, deadline: float | None = None
    ) -> None:
        self.request = request
        self.stage = Stage.SEARCHING
        self.progress = Progress()
        self.has_begun = False
        self.last_action: Action | None = None
        """The last that was replayed, which for a certified run is its witness."""
        self.log = log
        """The caller binds the run's name to this, once it has one."""
        self._runner = runner
        self._commits = request.commits
        self._expires = None if deadline is None else time.monotonic() + deadline
        with runner.turn():
            self._cached = runner.cached_state(request.subject, request.protocol)
            self._executor = Executor(self._cached.state, request.subject, request.protocol)
        self.terms = self._executor.audit.terms
        if request.action is None:
            self._search = self._executor.search(request.finders, request.first_proposal)
        else:
            self._search = self._executor.try_supplied(request.action)
        self._objective: Objective | None = None
        self._reply_objective: ReplyObjective | None = None
        self._paused_step: InHand[None] | None = None
        self._query: Query | None = None
        self._answer: object = None
        self._update = Update()

    @property
    def certified(self) -> Certified | None:
        return self._executor.audit.certified

    def cancel(self) -> None:
        """Abstain at the next step, if it is still searching. Any thread may call this."""
        self._executor.stop = self._executor.stop or "cancelled"

    def forgo_commit(self) -> None:
        """End with the search, and leave any certificate unspent."""
        self._commits = False
        if self.stage is Stage.AWAITING_COMMIT:
            self.stage, self._paused_step = Stage.ENDED, None

    def is_stopping(self) -> bool:
        """Whether the run has been cancelled or is past its deadline."""
        if self._expires is not None and time.monotonic() >= self._expires:
            self._executor.stop = self._executor.stop or "deadline"
        return self._executor.stop is not None

    def abandon(self, error: BaseException) -> str:
        """Go no further, and give the reason to log. A verdict that was reached stands."""
        reason = "cancelled" if isinstance(error, KeyboardInterrupt) else "interrupted"
        if self.stage is Stage.SEARCHING:
            self._end_search(reason)
        self.stage, self._paused_step = Stage.ENDED, None
        return reason

    def _advance(self) -> None:
        """One step, or as much of one as a slice of time holds."""
        step = self._paused_step or InHand(self._next_step())
        with self._within_memory():
            self._paused_step = step if step.go_on() else None

    @contextmanager
    def _within_memory(self) -> Iterator[None]:
        """Running out ends this search alone. It is no sign that anything was tampered with."""
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._paused_step = None
            self._search.close()
            self._runner.states.clear()
            self._end_search("memory")

    def _next_step(self) -> Paced[None]:
        if self.stage is Stage.AWAITING_COMMIT:
            yield from self._replay_to_commit()
        elif self.stage is Stage.SEARCHING and self._query is None:
            yield from in_slices(self._runner.slice_seconds, self._search_and_answer())

    def _search_and_answer(self) -> Paced[None]:
        """A rule's query shares no pass with another run's, so it is answered here."""
        yield from self._search_on()
        query, obey = self._query, self.terms.obey
        if query is None or obey is None:
            return
        if self._reply_objective is None:
            state, subject = self._cached.state, self.request.subject
            self._reply_objective = ReplyObjective(state, subject, obey, query.tier)
        self._query = None
        answering = self._reply_objective.answer(self._runner.probe_models, query)
        self._take_answer(query, (yield from unless(self.is_stopping, answering)))

    def _search_on(self) -> Paced[None]:
        """Go on to the next query, missed proposal or verdict."""
        is_stopping = self.is_stopping()  # which is also how the executor hears of a deadline
        if not self.has_begun and (is_stopping or not self._has_room()):
            self._end_search(self._executor.stop or "memory")  # so it needs no snapshots
            return
        self.has_begun = True
        sent, self._answer = self._answer, None
        try:
            item = self._search.send(sent)
            while not isinstance(item, Query):
                if item is None:
                    yield
                    self.is_stopping()  # so that the executor hears of a deadline
                else:
                    self._note(item)
                    if isinstance(item.event, Trial) and self._executor.audit.verdict is None:
                        return
                item = next(self._search)
        except StopIteration:
            self._end_search(self._executor.stop or "exhausted")
        else:
            self._query = item

    def _has_room(self) -> bool:
        """The system may kill a process that takes too much, and not refuse it."""
        needed = self.request.working_bytes - self._cached.state.snapshot_bytes
        device = self._runner.pair.device
        if needed <= SMALL_SEARCH_BYTES or needed <= free_bytes(device):
            return True
        self._runner.states.clear()
        return needed <= free_bytes(device)

    def _note(self, logged: Logged) -> None:
        self._update.events.append(logged)
        event, action = logged.event, logged.action
        self.last_action = action or self.last_action
        if self._executor.audit.verdict is not None:
            return
        if isinstance(event, TierOpened):
            protocol = self.terms.protocol
            tier = protocol.tiers[event.stamp.tier - 1]
            budget = self.terms.budget(event.stamp.tier) + protocol.shrink
            self.progress = Progress(event.stamp.tier, tier.finder, 0, budget)
            self._objective = self._reply_objective = None
            self.log.info("tier_opened", tier=event.stamp.tier, finder=tier.finder)
        elif isinstance(event, Trial) and action:
            missed = certify_trial(self.terms, event, action).failed
            self.log.info("proposal_missed", tier=event.stamp.tier, gate=missed)

    def _tier_objective(self) -> Objective:
        if self._objective is None:
            cached, request = self._cached, self.request
            self._objective = Objective(
                cached.state, request.subject, request.protocol, cached.frames
            )
        return self._objective

    def _take_answer(self, query: Query, found: object) -> None:
        self._query, self._answer = None, found
        if isinstance(found, Reading) and query.precision == self.request.protocol.serving:
            updates = 0 if self.progress.slack is None else self.progress.updates + 1
            self.progress = self.progress._replace(updates=updates, slack=float(found.slacks.min()))

    def _end_search(self, reason: str) -> None:
        self._objective = self._reply_objective = self._query = self._answer = None
        self._update.stop_reason = reason
        verdict = self._executor.audit.conclude(reason)
        if verdict.status == "failed_closed":
            self._runner.states.clear()
        is_to_commit = verdict.status == "certified" and self._commits
        self.stage = Stage.AWAITING_COMMIT if is_to_commit else Stage.ENDED
        self.log.info("run_decided", status=verdict.status, reason=verdict.reason)

    def _replay_to_commit(self) -> Paced[None]:
        certified, witness = self.certified, self.last_action
        if certified and witness:
            self._update.final = yield from self._runner.final_replay(
                self.terms, self.request.subject, certified, witness, self.request.more
            )
        self.stage = Stage.ENDED

    def _take_update(self) -> Update:
        update, self._update = self._update, Update()
        return update


def step_together(runs: Sequence[Run]) -> Stepped:
    """Give each run of one model a step. Probes share passes; a replay never does."""
    runner, failure = runs[0]._runner, None
    try:
        with runner.turn():
            for run in runs:
                run._advance()
            _answer_queries(runner, runs)
    except BaseException as error:
        failure = error
        for run in runs:
            run.abandon(error)
    return Stepped([run._take_update() for run in runs], failure)


def _answer_queries(runner: ModelRunner, runs: Sequence[Run]) -> None:
    asking = [(run, run._query) for run in runs if run._query]
    # Readings wait for gradients, so that runs fall into step and share more passes.
    asking = [(run, query) for run, query in asking if query.call != "read"] or asking
    if len(asking) > 1:
        try:
            _answer_together(runner, asking)
            return
        except Exception as error:
            if not is_out_of_memory(error):
                raise
    for run, query in asking:
        with run._within_memory():
            _answer_together(runner, [(run, query)])


def _answer_together(runner: ModelRunner, asking: Sequence[tuple[Run, Query]]) -> None:
    found = answer(runner.probe_models, [(run._tier_objective(), query) for run, query in asking])
    for (run, query), each in zip(asking, found, strict=True):
        run._take_answer(query, each)
