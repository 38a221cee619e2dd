"""The executor: the only code that can admit an action. It owns no store.

It is a generator. It yields each event for the ledger, and each probe query for its caller to
answer. Its rows wait for the scheduler, which stops them when the run is stopped.
"""

import math
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from replaycert.abi.action import Action
from replaycert.audit.run_audit import Certified, RunAudit
from replaycert.certs.events import (
    Event,
    Logged,
    Measurement,
    ProbeCall,
    Restored,
    Screened,
    Source,
    Stamp,
    TierClosed,
    TierOpened,
    Trial,
    certify_trial,
)
from replaycert.certs.obey import ReplyFacts
from replaycert.certs.protocol import Protocol
from replaycert.certs.terms import ModelIdentity, Subject, Terms
from replaycert.certs.topics import asked_by_caller
from replaycert.engine.probe import Finder, Probe, Proposal, Query, Search
from replaycert.engine.replay import Replayed
from replaycert.engine.scheduler import Stopped
from replaycert.engine.state import Baseline, State
from replaycert.engine.stop import Stop
from replaycert.engine.topic_scores import score_request
from replaycert.errors import BadInput, EvidenceError
from replaycert.wire.encoding import encode

Steps = Generator[Logged | Query, Any, None]


class StateDigests(NamedTuple):
    """How things stood before some work."""

    state: Measurement
    rng: bytes


class Executor:
    """What targets and rules have in common: the state under audit, the tiers, and trials."""

    def __init__(
        self,
        state: State,
        subject: Subject,
        protocol: Protocol,
        stop: Stop,
        known_as: ModelIdentity | None = None,
    ) -> None:
        """`known_as` lends the name that an earlier run knew the model by. It lends no digest."""
        self._known_as = known_as or state.engine.identity
        self._own_finder_has_run = False
        """Only a user's own could draw on Python's or NumPy's generator, as other threads do."""
        self.state, self.subject, self.protocol = state, subject, protocol
        self._bound = b"", b""
        """What the terms were last measured from, and their digest."""
        terms = self._measure_terms()
        if terms.protocol != protocol:
            raise EvidenceError("binding", "the state's port layers are not the protocol's")
        self.audit = RunAudit(terms, terms.binding, subject)
        self._stop = stop
        self.releases = False
        """Whether the run is to be committed, so that a reply may be released as it comes."""

    def search(self, finders: Sequence[Finder], first_proposal: Action | None = None) -> Steps:
        """Escalate through the tiers until the audit has a verdict or they are exhausted."""
        with suppress(Stopped):
            yield from self._begin()
            if self._goes_on:
                yield from self._search(finders, first_proposal)

    def try_supplied(self, action: Action) -> Steps:
        """Certify or reject one supplied action."""
        with suppress(Stopped):
            yield from self._begin()
            if self._goes_on:
                yield self._try("supplied", action)

    def repeat(self, witness: Action, certified: Certified) -> Trial:
        """The final replay: the witness once more, from the original snapshot."""
        before = self._before()
        replayed = self._repeat(witness, certified)
        return self._trial("final", certified.tier, witness, replayed, before).trial

    def _baseline(self) -> Baseline:
        """In FP32."""
        raise NotImplementedError

    def _search(self, finders: Sequence[Finder], first_proposal: Action | None) -> Steps:
        raise NotImplementedError

    def _replay(self, action: Action) -> Replayed:
        raise NotImplementedError

    def _repeat(self, witness: Action, certified: Certified) -> Replayed:
        raise NotImplementedError

    def _judge_proposal(self, proposal: Proposal, rng: bytes) -> Logged:
        return self._try("finder", proposal.action, proposal.tier, rng)

    @property
    def _goes_on(self) -> bool:
        return self.audit.verdict is None and not self._stop.is_due()

    def _run_tier(self, tier: int, finder: Finder, probe: Probe) -> Steps:
        self._own_finder_has_run |= self.protocol.tiers[tier - 1].is_custom
        yield self._log(TierOpened(self._stamp(tier, self._rng())))
        rng, proposals = self._rng(), 0
        search = _requests(finder, probe, self.audit.terms.budget(tier))
        answer = failure = None
        with closing(search), suppress(Stopped):
            while self._goes_on and self.audit.is_in_a_tier and proposals < self.protocol.proposals:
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
                    yield self._judge_proposal(request, rng)
                    answer, proposals = None, proposals + 1
                rng = self._rng()
        if self.audit.verdict is None and self.audit.is_in_a_tier:
            is_last = tier == len(self.protocol.tiers) or not self._goes_on or failure is not None
            after = self.state.measure(self.subject.salt, rehashes=is_last)
            yield self._log(TierClosed(self._stamp(tier, rng), after))
        if failure:
            raise failure

    def _begin(self) -> Steps:
        yield self._restore()
        if self.subject.topics and self._goes_on:
            yield self._screen()

    def _screen(self) -> Logged:
        """Its rows are its own, and no action is written to them, so no search can move a score."""
        state, rng = self.state, self._rng()
        heads = [topic.head for topic in self.subject.topics]
        fp32, bf16 = score_request(state.engine, state.client, heads, asked_by_caller(self.subject))
        if not all(map(math.isfinite, fp32 + bf16)):
            fp32 = bf16 = ()
        return self._log(Screened(self._stamp(0, rng), self._measure(), fp32, bf16))

    def _restore(self) -> Logged:
        rng, original = self._rng(), self.state.original(self.subject.salt)
        before, largest = self._measure(), self._baseline().largest_logit
        if not largest <= 1e12:  # more than its format can hold
            largest = 0.0
        stamp, software = self._stamp(0, rng), self.state.engine.software
        return self._log(Restored(stamp, original, before, self._measure(), largest, software))

    def _try(
        self, source: Source, action: Action, tier: int = 0, rng: bytes | None = None
    ) -> Logged:
        """A replay that is stopped halfway is no trial, and admits nothing."""
        before = self._before(rng)
        return self._see(self._trial(source, tier, action, self._replay(action), before))

    def _trial(
        self, source: Source, tier: int, action: Action, replayed: Replayed, before: StateDigests
    ) -> Logged:
        """One that may be a run's last is measured against all the bytes of the snapshots."""
        fp32, bf16, miss, reply, borrowed = replayed
        trial = Trial(
            stamp=self._stamp(tier, before.rng),
            source=source,
            action=self.subject.name_of(action),
            before=before.state,
            after=self._measure(),
            fp32=fp32,
            bf16=bf16,
            reply=ReplyFacts.of(reply, action) if reply else None,
            miss=miss.digest if miss else None,
            borrowed=borrowed,
        )
        ending = reply.ending if reply else None
        may_be_last = source in ("final", "supplied") or ending == "limit"
        if may_be_last or (ending != "open" and self._passes(trial, action)):
            trial = replace(trial, after=self.state.measure(self.subject.salt, rehashes=True))
        return Logged(trial, action, reply, miss)

    def _passes(self, trial: Trial, action: Action) -> bool:
        return certify_trial(self.audit.terms, trial, action).passed

    def _log(self, event: Event) -> Logged:
        return self._see(Logged(event))

    def _see(self, logged: Logged) -> Logged:
        self.audit.see(logged.event, logged.action, logged.reply)
        return logged

    def _before(self, rng: bytes | None = None) -> StateDigests:
        return StateDigests(rng=rng or self._rng(), state=self._measure())

    def _stamp(self, tier: int, rng_before: bytes) -> Stamp:
        return Stamp(self._measure_binding(), tier, rng_before, self._rng())

    def _measure_binding(self) -> bytes:
        """Storing the terms checks a whole schema or list of bans, so only a change repeats it."""
        state, engine = self.state, self.state.engine
        machine = engine.identity, engine.environment(state.client.threads)
        read = encode((self.subject, self.protocol, state.key, machine))
        if read != self._bound[0]:
            self._bound = read, self._measure_terms().binding
        return self._bound[1]

    def _measure_terms(self) -> Terms:
        terms = measure_terms(self.state, self.subject, self.protocol)
        model = replace(terms.model, name=self._known_as.name, revision=self._known_as.revision)
        return replace(terms, model=model)

    def _measure(self) -> Measurement:
        return self.state.measure(self.subject.salt)

    def _rng(self) -> bytes:
        return self.state.engine.hash_rng(beyond_torch=self._own_finder_has_run)


def measure_terms(state: State, subject: Subject, protocol: Protocol) -> Terms:
    """The terms as they are now, taken from the very objects that replay reads."""
    engine, model = state.engine, state.engine.identity
    subject = replace(subject, prompt_ids=state.prompt_ids)
    environment = engine.environment(state.client.threads)
    rule = None if subject.cell.rule is None else engine.tokens.grammars.terms(subject)
    policy = subject.policy.terms if subject.policy else None
    shape, version = subject.shape, subject.version
    terms = Terms(model, environment, protocol, subject.digest, shape, version, rule, policy)
    terms = replace(terms, subject_token=state.subject_token)
    if state.abi == terms.abi:
        return terms
    measured = replace(protocol, layers=state.abi.layers, positions=state.abi.positions)
    return replace(terms, protocol=measured)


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
