"""The executor: the only code that can admit an action. It owns no store.

It is a generator, so that its caller can interleave, batch or stop runs. It yields each event for
the ledger, and each probe query for the caller to answer. No hook outlives a yield.
"""

from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from typing import Any

import msgspec
import numpy as np

from replaycert.abi.action import PHASES, PORTS, Action
from replaycert.audit.run_audit import RunAudit, Witness, audit_commit
from replaycert.certs.context import ModelIdentity, Subject, Terms
from replaycert.certs.entries import Verdict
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
from replaycert.certs.gates import lead
from replaycert.certs.protocol import PRECISIONS, Protocol
from replaycert.engine.probe import Finder, Probe, Proposal, Query, Search
from replaycert.engine.replay import replay
from replaycert.engine.state import State
from replaycert.errors import BadInput

Steps = Generator[Logged | Query, Any, None]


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
        self._finder_has_run = False
        self.state = state
        self.subject = subject
        self.protocol = protocol
        self.audit = RunAudit(self._measure_terms())
        self.stop: str | None = None
        """Set to `deadline` or `cancelled`, and the run abstains at its next step."""

    def search(self, finders: Sequence[Finder], first_proposal: Action | None = None) -> Steps:
        """Escalate through the tiers until the audit has a verdict or they are exhausted."""
        yield self._restore()
        if self._goes_on and self.protocol.accept_unsteered and self._may_pass_unsteered():
            yield self._try("unsteered", Action(np.zeros((PHASES, PORTS, self._hidden))))
        if self._goes_on and first_proposal is not None:
            yield self._try("offered", first_proposal)
        for tier, finder in enumerate(finders, start=1):
            if self._goes_on:
                yield from self._run_tier(tier, finder)

    def check(self, action: Action) -> Steps:
        """Certify or reject one supplied action."""
        yield self._restore()
        if self._goes_on:
            yield self._try("supplied", action)

    def commit(self, witness: Witness, action: Action) -> tuple[Trial, Verdict]:
        """Restore the original snapshot once more, and repeat the certified replay."""
        self.state.prepare()
        final = self._trial("final", action, witness.tier, self._rng())
        return final, audit_commit(witness, final)

    @property
    def _goes_on(self) -> bool:
        return self.audit.verdict is None and self.stop is None

    def _run_tier(self, tier: int, finder: Finder) -> Steps:
        self._finder_has_run = True
        yield self._log(TierOpened(self._stamp(tier, self._rng())))
        rng, proposals = self._rng(), 0
        search = _requests(
            finder, Probe(self.audit.terms, tier), self.protocol.tiers[tier - 1].budget
        )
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
                    trial = self._trial("finder", request.action, request.tier, rng)
                    yield self._log(trial, request.action)
                    answer, proposals = None, proposals + 1
                rng = self._rng()
        if self.audit.verdict is None:
            yield self._log(TierClosed(self._stamp(tier, rng), self._measure()))
        if failure:
            raise failure

    def _restore(self) -> Logged:
        rng = self._rng()
        self.state.prepare()
        before = self._measure()
        self.state.baseline("fp32", self.subject.candidate_ids)
        original = self.state.original(self.subject.salt)
        return self._log(Restored(self._stamp(0, rng), original, before, self._measure()))

    def _may_pass_unsteered(self) -> bool:
        """A screen that saves a hopeless trial. It admits nothing."""
        candidates, target = self.subject.candidate_ids, self.subject.target_ids
        baseline = self.state.baseline("fp32", candidates)
        if len(candidates) > 1 and lead(baseline.scores, self.subject.cell.target_index) <= 0:
            return False
        greedy = tuple(baseline.greedy[row] for row in self.state.tree(candidates).path(target))
        return self.protocol.utility == "select" or greedy == target

    def _try(self, source: Source, action: Action) -> Logged:
        return self._log(self._trial(source, action, 0, self._rng()), action)

    def _trial(self, source: Source, action: Action, tier: int, rng: bytes) -> Trial:
        before = self._measure()
        fp32, bf16 = (
            replay(self.state, self.subject, self.protocol, action, p, reorders=source != "final")
            for p in PRECISIONS
        )
        after = self._measure()
        return Trial(self._stamp(tier, rng), source, action.digest, before, after, fp32, bf16)

    def _log(self, event: Event, action: Action | None = None) -> Logged:
        self.audit.see(event, action)
        return Logged(event, action)

    def _stamp(self, tier: int, rng_before: bytes) -> Stamp:
        return Stamp(self._measure_terms().binding, tier, rng_before, self._rng())

    def _measure_terms(self) -> Terms:
        """The terms as they are now, taken from the very objects that replay reads."""
        pair = self.state.pair
        subject = msgspec.structs.replace(self.subject, prompt_ids=self.state.prompt_ids)
        name, revision = self._known_as.name, self._known_as.revision
        model = msgspec.structs.replace(pair.identity, name=name, revision=revision)
        return Terms(model, pair.environment(), self.protocol, subject.digest, subject.utility)

    def _measure(self) -> Measurement:
        return self.state.measure(self.subject.salt)

    def _rng(self) -> bytes:
        return self.state.pair.hash_rng(beyond_torch=self._finder_has_run)

    @property
    def _hidden(self) -> int:
        return self.state.pair.identity.hidden


def _requests(finder: Finder, probe: Probe, budget: int) -> Search:
    """The finder's requests, each known to be one that can be logged."""
    answer = None
    if not isinstance(search := finder(probe, budget), Generator):
        raise BadInput("a finder is a generator: it must yield what the probe's methods return")
    with closing(search), suppress(StopIteration):
        while True:
            if not isinstance(request := search.send(answer), Query | Proposal):
                raise BadInput("a finder must yield what the probe's methods return")
            answer = yield request
