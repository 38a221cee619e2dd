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
from replaycert.audit.segments import goes_on_from, joined, parts_of
from replaycert.certs.entries import INTERRUPTED, Verdict
from replaycert.certs.events import (
    Admitted,
    Event,
    Logged,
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
from replaycert.certs.protocol import PRECISIONS, Protocol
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
    "rows": "a replay read rows that another trial or a finder had computed",
    "numbers": "a replay's numbers do not fit the Utility",
    "order": "events are out of the protocol's order",
    "action": "the action is not the one that was certified",
    "reply": "the reply is not the one that was replayed, or does not end as recorded",
    "validator": "the masks allowed a reply that the validator refuses",
    "segment": "a segment does not keep the gates, or the reply does not go on from it",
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
        self.tier = 0
        """The last that was opened. It is 0 again once one has got a reply past a miss."""
        self.highest_tier = 0
        self.is_in_a_tier = False
        self.text_so_far = ""
        """Of the segments, which may be released."""
        self._segments: Logged | None = None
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
                case Admitted():
                    _require("order", self.terms.rule is not None)
                    self._close(event)
                    self.tier, self._spent = 0, Counter()
                case TierClosed():
                    self._close(event)
        except EvidenceError as error:
            self.verdict = Verdict("failed_closed", error.check, self.highest_tier)

    def conclude(self, reason: str | None) -> Verdict:
        """The verdict of a run that ends now. `reason` counts only if the events gave none."""
        if self.verdict is not None:
            return self.verdict
        exhausted = self.tier == len(self.terms.protocol.tiers) and not self.is_in_a_tier
        is_stopped = reason in ("deadline", "cancelled")
        if self.terms.version > 1:
            is_stopped = is_stopped or reason == "memory"
        if is_stopped or (reason == "exhausted" and exhausted):
            return Verdict("abstained", reason, self.highest_tier)
        return INTERRUPTED

    def _open(self, event: TierOpened) -> None:
        _require("order", not self.is_in_a_tier and event.stamp.tier == self.tier + 1)
        _require("order", event.stamp.tier <= len(self.terms.protocol.tiers))
        self.tier, self.is_in_a_tier, self._spent = event.stamp.tier, True, Counter()
        self.highest_tier = max(self.highest_tier, self.tier)

    def _close(self, event: TierClosed | Admitted) -> None:
        _require("order", self.is_in_a_tier and event.stamp.tier == self.tier)
        check_state(self._original, event.after)
        self.is_in_a_tier = False

    def _meter(self, event: ProbeCall) -> None:
        protocol = self.terms.protocol
        _require("probe_tier", self.is_in_a_tier and event.stamp.tier == self.tier)
        _require("probe_precision", event.precision in protocol.visible(self.tier))
        budget = self.terms.budget(self.tier)
        allowed = v1.probe_allowance(event.call, budget, protocol.shrink)
        self._spent[event.call, event.precision] += 1
        _require("probe_budget", self._spent[event.call, event.precision] <= allowed)

    def _judge(self, trial: Trial, action: Action | None, reply: Reply | None) -> None:
        obey = self.terms.obey
        _require("rows", trial.borrowed == 0)
        _require("numbers", (trial.repeated is not None) == (trial.source == "segment"))
        if self._subject is None or action is None:
            reply = None  # it cannot be checked without them, so no text may come of it
        if obey is None:
            is_zero = self._check_for_target(trial, action)
        else:
            is_zero = self._check_for_rule(trial, obey, action, reply)
        if obey and trial.source == "segment":
            self._judge_segment(Logged(trial, action, reply), obey)
            return
        if self._segments and reply:
            _require("segment", goes_on_from(self._segments, Logged(trial, action, reply)))
        certificate = certify_trial(self.terms, trial, action)
        failed = certificate.failed
        if trial.reply and failed is None:
            _require("reply", trial.reply.ending != "open")
        fatal = [gate for gate in _fatal_gates(trial) if certificate.misses(gate)]
        abstains = None
        if obey and action and reply and not fatal:
            abstains = self._judge_reply(trial, obey, action, reply, has_passed=failed is None)
        if abstains:
            self.verdict = Verdict("abstained", abstains, self.highest_tier)
        elif failed is None:
            reason = "unsteered" if is_zero else None
            self.certified = Certified(
                binding=trial.stamp.binding,
                snapshot=trial.before.snapshot,
                action=trial.action,
                replays=_digest_replays(_as_final(self.terms, trial)),
                tier=self.highest_tier,
                reason=reason,
                protocol=self.terms.protocol,
                reply=reply,
            )
            self.verdict = Verdict("certified", reason, self.highest_tier, trial.action)
        elif fatal:
            self.verdict = Verdict("failed_closed", fatal[0], self.highest_tier)
        elif trial.source == "supplied":
            self.verdict = Verdict("rejected", failed)

    def _judge_segment(self, segment: Logged, obey: Obey) -> None:
        """It has every gate of a whole reply, and its own final replay. So has all the text so far."""
        subject, trial, serving = self._subject, segment.trial, self.terms.protocol.serving
        if subject is None or segment.reply is None:
            raise _failed("blob")
        _require("segment", subject.rule.form is None and segment.reply.ending == "open")
        _require("segment", certify_trial(self.terms, trial, None).passed)
        _require("segment", max(parts_of(segment)[1].steps or [0]) < len(segment.reply.tokens))
        _require("final_replay", trial.repeated == getattr(_as_final(self.terms, trial), serving))
        self._segments = joined(self._segments, segment)
        whole, action, reply = parts_of(self._segments)
        _require("segment", certify_trial(self.terms, whole, None).passed)
        _require("segment", len(reply.tokens) < obey.rule.max_tokens)
        abstains = self._judge_reply(whole, obey, action, reply, has_passed=True)
        if abstains:
            self.verdict = Verdict("abstained", abstains, self.highest_tier)
            return
        text = subject.text_of(reply)
        _require("segment", not any(stop in text for stop in subject.rule.stop))
        self.text_so_far = text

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
            _require("segment", subject.text_of(reply).startswith(self.text_so_far))
            refusal = why_refused(subject, obey, action, reply)
            return refusal.reason if refusal else None
        # No other tier could make it fit without cutting it.
        is_searched = trial.source in ("unsteered", "finder", "decoded")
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
        is_decoded = trial.source in ("decoded", "segment")
        _require("probe_tier", trial.stamp.tier == (self.highest_tier if is_decoded else self.tier))
        self._spent[trial.source] += 1
        if trial.source == "finder":
            _require("order", self.is_in_a_tier and self._spent["finder"] <= protocol.proposals)
        else:
            _require("order", self.tier == 0 and trial.source != "final")
            _require("order", self._spent[trial.source] == 1 or trial.source == "segment")
            _require("order", self.terms.rule is not None if is_decoded else not self.highest_tier)
        if trial.source == "unsteered":
            _require("order", protocol.accept_unsteered and is_zero)


def audit_commit(certified: Certified, final: Trial) -> Verdict:
    """Judge the replay that precedes a commit: it must repeat the certified one bit for bit."""
    try:
        _require("order", final.source == "final")
        _check_stamp(final.stamp, certified.binding)
        check_state(certified.snapshot, final.before, final.after)
        _require("rows", final.borrowed == 0)
        _require("action", final.action == certified.action)
        _require("final_replay", _digest_replays(final) == certified.replays)
    except EvidenceError as error:
        return Verdict("failed_closed", error.check, certified.tier)
    return Verdict("committed", certified.reason, certified.tier, certified.action)


def _as_final(terms: Terms, trial: Trial) -> Trial:
    """What a final replay must give. From format version 3 it reads no baseline."""
    if terms.version < 3:
        return trial
    run = (terms.protocol.serving,) if terms.rule else terms.utility.final_precisions
    fp32, bf16 = (
        replace(half, unsteered=(), zero_differences=0) if precision in run else Replay()
        for precision, half in zip(PRECISIONS, (trial.fp32, trial.bf16), strict=True)
    )
    return replace(trial, fp32=fp32, bf16=bf16)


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
