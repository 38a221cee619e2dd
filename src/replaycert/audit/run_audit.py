"""The run audit: a pure function of a recorded trajectory.

The executor shows it each event as it happens and the verifier shows it the same events later,
so both reach their verdicts through this one piece of code.
"""

from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from replaycert.abi.action import Action
from replaycert.audit.reply_check import (
    does_not_fit,
    is_the_action,
    is_the_reply,
    is_well_formed,
    keeps_the_rule,
    why_refused,
)
from replaycert.certs.entries import INTERRUPTED, Verdict
from replaycert.certs.events import (
    Event,
    Measurement,
    ProbeCall,
    Restored,
    Stamp,
    TierClosed,
    TierOpened,
    Trial,
    certify_trial,
)
from replaycert.certs.gates import HARD_GATES, Gate, Replay
from replaycert.certs.obey import Obey
from replaycert.certs.protocol import Protocol
from replaycert.certs.reply import Reply
from replaycert.certs.terms import Subject, Terms
from replaycert.errors import EvidenceError
from replaycert.wire import v1
from replaycert.wire.encoding import digest, encode

CHECKS = {
    "binding": "the state, Utility, protocol or environment changed during the run",
    "snapshot": "a snapshot is no longer the original",
    "hooks": "a hook or a patched forward that is not ours is on the model",
    "weights": "the model's weights or modules changed after it was loaded",
    "rng": "global random state was used, by the finder or by another thread while it ran, "
    "and could pass between trials or tiers",
    "probe_tier": "a probe was used outside its tier",
    "probe_budget": "a probe was used past its budget",
    "probe_precision": "a finder read a precision that its tier may not see",
    "ports": "a write did not fire exactly where it should",
    "numbers": "a replay's numbers do not fit the Utility",
    "order": "events are out of the protocol's order",
    "action": "the action is not the one that was certified",
    "reply": "the reply is not the one that was replayed, or does not end as recorded",
    "validator": "the masks allowed a reply that the validator refuses",
    "final_replay": "the final replay differs from the certificate's",
    "blob": "a stored blob is missing or is not what was logged",
    "release": "the text to release is not the text that was certified",
    "verdict": "the recorded verdict does not follow from the recorded evidence",
}


class Certified(NamedTuple):
    """What a commit must reproduce."""

    binding: bytes
    snapshot: bytes
    action: bytes
    replays: bytes
    tier: int
    reason: str | None
    protocol: Protocol
    reply: Reply | None = None
    """Under a rule, once the validator has passed it. None if any of its evidence is withheld."""


class RunAudit:
    """Follows one run up to its verdict. `verdict` stays None while the run may go on."""

    def __init__(self, terms: Terms, binding: bytes, subject: Subject | None = None) -> None:
        """`binding` is the digest of the terms as they are, or will be, stored.

        Only a run of format version 1 or 2 can be audited without its subject.
        """
        self.is_blind = False
        """Whether a rule's last trial was judged without all of its private evidence."""
        self._subject = subject
        self.terms = terms
        self.verdict: Verdict | None = None
        self.certified: Certified | None = None
        self._binding = binding
        self._original: bytes | None = None
        self._tier = 0
        self._tier_is_open = False
        self._spent: Counter[object] = Counter()

    def see(self, event: Event, action: Action | None = None, reply: Reply | None = None) -> None:
        """Take the next event, and with a trial, its action and under a rule its reply."""
        if self.verdict is not None:
            raise EvidenceError("order", f"the run went on after it was {self.verdict.status}")
        try:
            _check_stamp(event.stamp, self._binding)
            _require("order", isinstance(event, Restored) == (self._original is None))
            match event:
                case Restored():
                    self._original = event.original
                    check_state(event.original, event.before, event.after)
                case TierOpened():
                    self._open(event)
                case ProbeCall():
                    self._meter(event)
                case Trial():
                    self._judge(event, action, reply)
                case TierClosed():
                    self._close(event)
        except EvidenceError as error:
            self.verdict = Verdict("failed_closed", error.check, self._tier)

    def conclude(self, reason: str | None) -> Verdict:
        """The verdict of a run that ends now. `reason` counts only if the events gave none."""
        if self.verdict is not None:
            return self.verdict
        exhausted = self._tier == len(self.terms.protocol.tiers) and not self._tier_is_open
        is_stopped = reason in ("deadline", "cancelled")
        if self.terms.version > 1:
            is_stopped = is_stopped or reason == "memory"
        if is_stopped or (reason == "exhausted" and exhausted):
            return Verdict("abstained", reason, self._tier)
        return INTERRUPTED

    def _open(self, event: TierOpened) -> None:
        _require("order", not self._tier_is_open and event.stamp.tier == self._tier + 1)
        _require("order", event.stamp.tier <= len(self.terms.protocol.tiers))
        self._tier, self._tier_is_open, self._spent = event.stamp.tier, True, Counter()

    def _close(self, event: TierClosed) -> None:
        _require("order", self._tier_is_open and event.stamp.tier == self._tier)
        check_state(self._original, event.after)
        self._tier_is_open = False

    def _meter(self, event: ProbeCall) -> None:
        protocol = self.terms.protocol
        _require("probe_tier", self._tier_is_open and event.stamp.tier == self._tier)
        _require("probe_precision", event.precision in protocol.visible(self._tier))
        budget = self.terms.budget(self._tier)
        allowed = v1.probe_allowance(event.call, budget, protocol.shrink)
        self._spent[event.call, event.precision] += 1
        _require("probe_budget", self._spent[event.call, event.precision] <= allowed)

    def _judge(self, trial: Trial, action: Action | None, reply: Reply | None) -> None:
        obey = self.terms.obey
        if self._subject is None or action is None:
            reply = None  # it cannot be checked without them, so no text may come of it
        if obey is None:
            is_zero = self._check_for_target(trial, action)
        else:
            is_zero = self._check_for_rule(trial, obey, action, reply)
        certificate = certify_trial(self.terms, trial, action)
        failed = certificate.failed
        fatal = [gate for gate in _fatal_gates(trial) if certificate.misses(gate)]
        abstains = None
        if obey and action and reply and not fatal:
            abstains = self._judge_reply(trial, obey, action, reply, has_passed=failed is None)
        if abstains:
            self.verdict = Verdict("abstained", abstains, self._tier)
        elif failed is None:
            reason = "unsteered" if is_zero else None
            self.certified = Certified(
                binding=trial.stamp.binding,
                snapshot=trial.before.snapshot,
                action=trial.action,
                replays=_digest_replays(trial),
                tier=self._tier,
                reason=reason,
                protocol=self.terms.protocol,
                reply=reply,
            )
            self.verdict = Verdict("certified", reason, self._tier, trial.action)
        elif fatal:
            self.verdict = Verdict("failed_closed", fatal[0], self._tier)
        elif trial.source == "supplied":
            self.verdict = Verdict("rejected", failed)

    def _judge_reply(
        self, trial: Trial, obey: Obey, action: Action, reply: Reply, has_passed: bool
    ) -> str | None:
        """Returns the reason to abstain at once, if there is one."""
        subject = self._subject
        if subject is None:
            return None
        if self.terms.version < 3:
            _require("validator", not has_passed or keeps_the_rule(subject, obey, action, reply))
            return None
        if has_passed:
            _require("reply", is_well_formed(subject, obey, action, reply))
            refusal = why_refused(subject, obey, action, reply)
            return refusal.reason if refusal else None
        # No other tier could make it fit without cutting it.
        is_searched = trial.source in ("unsteered", "finder")
        return "length" if is_searched and does_not_fit(subject, reply) else None

    def _check_for_target(self, trial: Trial, action: Action | None) -> bool:
        """Returns whether the action is zero."""
        if action is None or action.steps is not None:
            raise _failed("action")
        if self.terms.version < 3:
            _require("action", trial.action == action.digest)
        elif self._subject is None or trial.action != self._subject.name_of(action):
            raise _failed("action")
        self._check_turn(trial, action.is_zero)
        check_state(self._original, trial.before, trial.after)
        _require("numbers", action.hidden == self.terms.model.hidden and trial.reply is None)
        check_replays(self.terms, trial.fp32, trial.bf16)
        return action.is_zero

    def _check_for_rule(
        self, trial: Trial, obey: Obey, action: Action | None, reply: Reply | None
    ) -> bool:
        """Returns whether the action is zero."""
        facts = trial.reply
        if facts is None:
            raise _failed("numbers")
        self._check_turn(trial, facts.energy == 0)
        check_state(self._original, trial.before, trial.after)
        halves = [half for half in (trial.fp32, trial.bf16) if half.leads]  # the rest fail `finite`
        _require("numbers", len({len(half.leads) for half in halves}) <= 1)
        for half in halves:
            _require("numbers", facts.steered <= len(half.leads) <= obey.rule.max_tokens)
            _require("ports", half.fired == (*[facts.steered] * self.terms.abi.ports, 0))
        if self._subject and action:
            _require("action", is_the_action(trial, self._subject, action))
            _require("numbers", action.hidden == self.terms.model.hidden)
            _require("numbers", action.is_finite or not halves)
            if reply is not None:
                _require("reply", is_the_reply(trial, obey, action, reply, self._subject))
        self.is_blind = reply is None
        return facts.energy == 0

    def _check_turn(self, trial: Trial, is_zero: bool) -> None:
        protocol = self.terms.protocol
        _require("probe_tier", trial.stamp.tier == self._tier)
        self._spent[trial.source] += 1
        if trial.source == "finder":
            _require("order", self._tier_is_open and self._spent["finder"] <= protocol.proposals)
        else:
            _require("order", self._tier == 0 and trial.source != "final")
            _require("order", self._spent[trial.source] == 1)
        if trial.source == "unsteered":
            _require("order", protocol.accept_unsteered and is_zero)


def audit_commit(certified: Certified, final: Trial) -> Verdict:
    """Judge the replay that precedes a commit: it must repeat the certified one bit for bit."""
    try:
        _require("order", final.source == "final")
        _check_stamp(final.stamp, certified.binding)
        check_state(certified.snapshot, final.before, final.after)
        _require("action", final.action == certified.action)
        _require("final_replay", _digest_replays(final) == certified.replays)
    except EvidenceError as error:
        return Verdict("failed_closed", error.check, certified.tier)
    return Verdict("committed", certified.reason, certified.tier, certified.action)


def _digest_replays(trial: Trial) -> bytes:
    # `permutation` tests the scorer, and a final replay does not score the list a second time.
    return digest("replay", encode((replace(trial.fp32, reordered=()), trial.bf16, trial.reply)))


def _fatal_gates(trial: Trial) -> tuple[Gate, ...]:
    """A user's own action may be too large. No action can excuse a broken scorer."""
    if trial.source in ("supplied", "offered"):
        return "exact_zero", "permutation"
    return HARD_GATES


def _check_stamp(stamp: Stamp, binding: bytes) -> None:
    _require("binding", stamp.binding == binding)
    _require("rng", stamp.rng_before == stamp.rng_after)


def check_state(original: bytes | None, *measurements: Measurement) -> None:
    # A hook or a changed weight also spoils a snapshot made under it, so they are named first.
    _require("hooks", all(m.hooks == 0 for m in measurements))
    _require("weights", all(m.weights == 0 for m in measurements))
    _require("snapshot", all(m.snapshot == original for m in measurements))


def check_replays(terms: Terms, fp32: Replay, bf16: Replay) -> None:
    listed = len(terms.utility.shape.lengths)
    _check_replay(terms, fp32, reordered=listed if listed > 1 else 0)
    _check_replay(terms, bf16, reordered=0)


def _check_replay(terms: Terms, replay: Replay, reordered: int) -> None:
    if not replay.scores:
        return  # it fails `finite`
    shape = terms.utility.shape
    _require("numbers", len(replay.scores) == len(replay.unsteered) == len(shape.lengths))
    _require("numbers", len(replay.reordered) == reordered)
    _require("numbers", len(replay.leads) <= shape.target_length)
    # Each write fires once in the scoring pass, and once in decoding if that reached its phase.
    decoded = 0 if terms.environment.one_pass else len(replay.leads)
    _require("ports", replay.fired == terms.abi.fired(max(shape.lengths), decoded))


def _require(check: str, holds: bool) -> None:
    if not holds:
        raise _failed(check)


def _failed(check: str) -> EvidenceError:
    return EvidenceError(check, CHECKS[check])
