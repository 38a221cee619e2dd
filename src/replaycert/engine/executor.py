"""The executor: the only code that can admit an action. It owns no store.

It is a generator, so that its caller can interleave, batch or stop runs. It yields each event for
the ledger, each probe query for the caller to answer, and None between the passes of long work.
No hook outlives a yield.
"""

import secrets
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from typing import Any

from msgspec.structs import replace

from replaycert.abi.action import Action
from replaycert.audit.run_audit import Certified, RunAudit
from replaycert.certs.events import (
    Event,
    Logged,
    Measurement,
    ProbeCall,
    Restored,
    Source,
    Stamp,
    TierClosed,
    TierOpened,
    Trial,
)
from replaycert.certs.obey import ReplyFacts
from replaycert.certs.protocol import Protocol
from replaycert.certs.terms import ModelIdentity, Subject, Terms
from replaycert.engine.environment import SOFTWARE
from replaycert.engine.pacing import Paced, unless
from replaycert.engine.probe import Finder, Probe, Proposal, Query, Search
from replaycert.engine.replay import Replayed, first_row, replay_target, replayed_tree
from replaycert.engine.reply.replay import replay_reply
from replaycert.engine.state import State
from replaycert.engine.tree import Tree
from replaycert.errors import BadInput, EvidenceError

Steps = Generator[Logged | Query | None, Any, None]


class Executor:
    def __init__(
        self,
        state: State,
        subject: Subject,
        protocol: Protocol,
        known_as: ModelIdentity | None = None,
    ) -> None:
        """`known_as` lends the name that an earlier run knew the model by. It lends no digest."""
        self._known_as = known_as or state.pair.identity
        self._own_finder_has_run = False
        """Only a user's own could draw on Python's or NumPy's generator, as other threads do."""
        self.state = state
        self.subject = subject
        self.protocol = protocol
        terms = self._measure_terms()
        if terms.protocol != protocol:
            raise EvidenceError("binding", "the state's port layers are not the protocol's")
        self.audit = RunAudit(terms, terms.binding, subject)
        self._reply_salt = secrets.token_bytes(32)
        self.stop: str | None = None
        """Set to `deadline` or `cancelled`, and the run abstains at its next step."""

    def search(self, finders: Sequence[Finder], first_proposal: Action | None = None) -> Steps:
        """Escalate through the tiers until the audit has a verdict or they are exhausted."""
        yield from self._restore()
        if self._goes_on and self.protocol.accept_unsteered and self._may_pass_unsteered():
            yield from self._try("unsteered", self._no_action())
        if self._goes_on and first_proposal is not None:
            yield from self._try("offered", first_proposal)
        for tier, finder in enumerate(finders, start=1):
            if self._goes_on:
                yield from self._run_tier(tier, finder)

    def try_supplied(self, action: Action) -> Steps:
        """Certify or reject one supplied action."""
        yield from self._restore()
        if self._goes_on:
            yield from self._try("supplied", action)

    def repeat(self, witness: Action, certified: Certified) -> Paced[Trial]:
        """The final replay: restore the original snapshot once more, and replay the witness."""
        yield from self.state.preparing()
        if certified.reply:
            self._reply_salt, self.state.draft = certified.reply.salt, certified.reply.ids
        trial, _ = yield from self._trial("final", witness, certified.tier, self._rng())
        return trial

    @property
    def _goes_on(self) -> bool:
        return self.audit.verdict is None and self.stop is None

    def _run_tier(self, tier: int, finder: Finder) -> Steps:
        self._own_finder_has_run |= self.protocol.tiers[tier - 1].is_custom
        yield self._log(TierOpened(self._stamp(tier, self._rng())))
        rng, proposals = self._rng(), 0
        budget = self.audit.terms.budget(tier)
        search = _requests(finder, Probe(self.audit.terms, tier), budget)
        answer = failure = None
        with closing(search):
            while self._goes_on and proposals < self.protocol.proposals:
                try:
                    request = search.send(answer)
                except StopIteration:
                    break
                except BaseException as error:  # what the finder did first must still be measured
                    failure = error
                    break
                if isinstance(request, Query):
                    stamp = self._stamp(request.tier, rng)
                    yield self._log(ProbeCall(stamp, request.call, request.precision, request.rows))
                    answer = (yield request) if self._goes_on else None
                else:
                    yield from self._try("finder", request.action, request.tier, rng)
                    answer, proposals = None, proposals + 1
                rng = self._rng()
        if self.audit.verdict is None:
            yield self._log(TierClosed(self._stamp(tier, rng), self._measure()))
        if failure:
            raise failure

    def _restore(self) -> Steps:
        rng = self._rng()
        yield from unless(lambda: self.stop, self.state.preparing())
        if not self.state.is_sealed:
            return
        before = self._measure()
        baselines = yield from unless(lambda: self.stop, self.state.baselines(self._tree()))
        if baselines is None:
            return
        largest = baselines["fp32"].largest_logit
        if not largest <= 1e12:  # more than its format can hold
            largest = 0.0
        original = self.state.original(self.subject.salt)
        stamp, after = self._stamp(0, rng), self._measure()
        yield self._log(Restored(stamp, original, before, after, largest, SOFTWARE))

    def _may_pass_unsteered(self) -> bool:
        if self.subject.cell.rule is not None:
            return True
        tree, target = self._tree(), self.subject.target_ids
        baseline = self.state.baseline("fp32", tree)
        greedy = tuple(baseline.greedy[row] for row in tree.path(target))
        return self.audit.terms.utility.may_pass_unsteered(baseline.scores, greedy == target)

    def _tree(self) -> Tree:
        if self.subject.cell.rule is not None:
            return first_row(self.state)
        return replayed_tree(self.state, self.subject, self.audit.terms.utility)

    def _no_action(self) -> Action:
        zero = Action.zero(self.state.abi)
        return zero if self.subject.cell.rule is None else Action.of_steps(zero.values, zero.layers)

    def _try(
        self, source: Source, action: Action, tier: int = 0, rng: bytes | None = None
    ) -> Steps:
        """A replay that is stopped halfway is no trial, and admits nothing."""
        trying = self._trial(source, action, tier, rng or self._rng())
        tried = yield from unless(lambda: self.stop, trying)
        if tried:
            trial, replayed = tried
            self.audit.see(trial, action, replayed.reply)
            yield Logged(trial, action, replayed.reply, replayed.miss)

    def _trial(
        self, source: Source, action: Action, tier: int, rng: bytes
    ) -> Paced[tuple[Trial, Replayed]]:
        before = self._measure()
        replayed = yield from self._replay(action, is_final=source == "final")
        after = self._measure()
        name = self.subject.name_of(action)
        facts = ReplyFacts.of(replayed.reply, action) if replayed.reply else None
        miss = replayed.miss.digest if replayed.miss else None
        stamp, fp32, bf16 = self._stamp(tier, rng), replayed.fp32, replayed.bf16
        return Trial(stamp, source, name, before, after, fp32, bf16, facts, miss), replayed

    def _replay(self, action: Action, is_final: bool) -> Paced[Replayed]:
        state, subject, obey = self.state, self.subject, self.audit.terms.obey
        if obey is None:
            reorders = not is_final
            replayed = yield from replay_target(state, subject, self.protocol, action, reorders)
        else:
            replayed = yield from replay_reply(state, subject, obey, action, self._reply_salt)
        return replayed._replace(miss=None) if is_final else replayed

    def _log(self, event: Event) -> Logged:
        self.audit.see(event)
        return Logged(event)

    def _stamp(self, tier: int, rng_before: bytes) -> Stamp:
        return Stamp(self._measure_terms().binding, tier, rng_before, self._rng())

    def _measure_terms(self) -> Terms:
        terms = measure_terms(self.state, self.subject, self.protocol)
        model = replace(terms.model, name=self._known_as.name, revision=self._known_as.revision)
        return replace(terms, model=model)

    def _measure(self) -> Measurement:
        return self.state.measure(self.subject.salt)

    def _rng(self) -> bytes:
        return self.state.pair.hash_rng(beyond_torch=self._own_finder_has_run)


def measure_terms(state: State, subject: Subject, protocol: Protocol) -> Terms:
    """The terms as they are now, taken from the very objects that replay reads."""
    model = state.pair.identity
    subject = replace(subject, prompt_ids=state.prompt_ids)
    if state.abi != protocol.abi(model.depth, model.hidden):
        protocol = replace(protocol, layers=state.abi.layers)
    environment = state.pair.environment()
    rule = None if subject.cell.rule is None else state.pair.tokens.grammars.terms(subject.rule)
    policy = subject.policy.terms if subject.policy else None
    shape, version = subject.shape, subject.version
    return Terms(model, environment, protocol, subject.digest, shape, version, rule, policy)


def _requests(finder: Finder, probe: Probe, budget: int) -> Search:
    """The finder's requests, each known to be one that can be logged."""
    answer = None
    search = finder(probe, budget)
    if not isinstance(search, Generator):
        raise BadInput("a finder is a generator: it must yield what the probe's methods return")
    with closing(search), suppress(StopIteration):
        while True:
            request = search.send(answer)
            if not isinstance(request, Query | Proposal):
                raise BadInput("a finder must yield what the probe's methods return")
            answer = yield request
