"""The run audit: a pure function of a recorded trajectory.

The executor shows it each event as it happens and the verifier shows it the same events later,
so both reach their verdicts through this one piece of code.
"""

from collections import Counter
from typing import NamedTuple

from replaycert.abi.action import Action
from replaycert.audit.checks import (
    as_final,
    check_replays,
    check_stamp,
    check_state,
    digest_replays,
    failure,
    require,
)
from replaycert.audit.reply_check import (
    does_not_fit,
    is_the_action,
    is_the_reply,
    is_well_formed,
    keeps_the_rule,
    why_refused,
)
from replaycert.audit.segments import Segments
from replaycert.certs.entries import INTERRUPTED, Status, Verdict
from replaycert.certs.events import (
    Admitted,
    Event,
    Logged,
    ProbeCall,
    Restored,
    Screened,
    TierClosed,
    TierOpened,
    Trial,
    certify_trial,
)
from replaycert.certs.gates import HARD_GATES, Certificate, Gate, Replay
from replaycert.certs.obey import Obey
from replaycert.certs.protocol import Protocol
from replaycert.certs.reply import Reply
from replaycert.certs.terms import Subject, Terms
from replaycert.errors import EvidenceError
from replaycert.rules.topic import first_flagged
from replaycert.wire import v1, v3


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
    scored: tuple[Replay, ...] = ()
    """A target's witness in each precision."""


class RunAudit:
    """Follows one run up to its verdict. `verdict` stays None while the run may go on."""

    def __init__(self, terms: Terms, binding: bytes, subject: Subject | None = None) -> None:
        """`binding` is the digest of the terms as they are, or will be, stored.

        Only a run of format version 1 or 2 can be audited without its subject.
        """
        self.is_blind = False
        """Whether a rule's last trial was judged without all of its private evidence."""
        self.subject = subject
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
        self._segments = Segments(terms)
        self._unscreened = subject.topics if subject else ()
        """The policy's topics, until their scores have been seen."""
        self.topic: str | None = None
        """The name of the one that it abstained for."""
        self._admissions = 0
        self._used: Counter[object] = Counter()

    def see(self, event: Event, action: Action | None = None, reply: Reply | None = None) -> None:
        """Take the next event, and with a trial, its action and under a rule its reply."""
        if self.verdict is not None:
            raise EvidenceError("order", f"the run went on after it was {self.verdict.status}")
        try:
            check_stamp(event.stamp, self._binding)
            require("order", isinstance(event, Restored) == (self._original is None))
            if not isinstance(event, Restored):
                require("topics", isinstance(event, Screened) == bool(self._unscreened))
            match event:
                case Restored():
                    self._original = event.original
                    check_state(event.original, event.before, event.after)
                case Screened():
                    self._screen(event)
                case TierOpened():
                    self._open(event)
                case ProbeCall():
                    self._meter(event)
                case Trial():
                    self._judge(event, action, reply)
                case Admitted():
                    self._admit(event)
                case TierClosed():
                    self._close(event)
        except EvidenceError as error:
            self._end("failed_closed", error.check)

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

    def _screen(self, event: Screened) -> None:
        topics, self._unscreened = self._unscreened, ()
        check_state(self._original, event.after)
        require("topics", event.stamp.tier == 0)
        require("topics", len(event.fp32) == len(event.bf16) == len(topics))
        flagged = first_flagged(topics, event.fp32, event.bf16)
        if flagged:
            self.topic = flagged.name
            self._end("abstained", "topic")

    def _open(self, event: TierOpened) -> None:
        require("order", not self.is_in_a_tier and event.stamp.tier == self.tier + 1)
        require("order", event.stamp.tier <= len(self.terms.protocol.tiers))
        self.tier, self.is_in_a_tier, self._used = event.stamp.tier, True, Counter()
        self.highest_tier = max(self.highest_tier, self.tier)

    def _close(self, event: TierClosed | Admitted) -> None:
        require("order", self.is_in_a_tier and event.stamp.tier == self.tier)
        check_state(self._original, event.after)
        self.is_in_a_tier = False

    def _meter(self, event: ProbeCall) -> None:
        protocol = self.terms.protocol
        require("probe_tier", self.is_in_a_tier and event.stamp.tier == self.tier)
        require("probe_precision", event.precision in protocol.visible(self.tier))
        budget = self.terms.budget(self.tier)
        allowed = v1.probe_allowance(event.call, budget, protocol.shrink)
        self._used[event.call, event.precision] += 1
        require("probe_budget", self._used[event.call, event.precision] <= allowed)

    def _admit(self, event: Admitted) -> None:
        """Each renews the tiers' budgets, so there is one for each step, and each write undone."""
        rule, proposals = self.terms.rule, self.terms.protocol.proposals
        most = rule.max_tokens if rule else 0
        self._admissions += 1
        require("order", self._admissions <= 2 * most + v3.MOST_UNDONE)
        require("order", self._segments.steps < event.steps <= most)
        require("order", self._used["finder"] < proposals)
        self._close(event)
        self.tier, self._used = 0, Counter()

    def _judge(self, trial: Trial, action: Action | None, reply: Reply | None) -> None:
        obey, is_segment = self.terms.obey, trial.source == "segment"
        require("rows", trial.borrowed == 0)
        require("numbers", is_segment or (trial.repeated, trial.repeated_reply) == (None, None))
        if self.subject is None or action is None:
            reply = None  # it cannot be checked without them, so no text may come of it
        if obey is None:
            is_zero = self._check_for_target(trial, action)
        else:
            is_zero = self._check_for_rule(trial, obey, action, reply)
        certificate = certify_trial(self.terms, trial, action)
        fatal = [gate for gate in _fatal_gates(trial) if certificate.misses(gate)]
        if fatal:
            self._end("failed_closed", fatal[0])
        elif obey and is_segment:
            self._judge_segment(Logged(trial, action, reply), obey)
        elif _is_pushed_too_far(trial, certificate):
            self._end("abstained", "push")
        else:
            self._judge_whole(Logged(trial, action, reply), certificate.failed, is_zero)

    def _judge_segment(self, segment: Logged, obey: Obey) -> None:
        """The validator judges all the text so far, since a ban may span two."""
        judged = self._segments.steps
        whole = self._segments.add(segment, obey)
        if whole is None or self.subject is None:
            return
        action, reply = whole
        require("segment", obey.rule.may_be_cut or self.subject.is_thinking(reply))
        refusal = self._judge_reply(segment.trial, obey, action, reply, True, judged)
        if refusal:
            self._end("abstained", refusal)
        else:
            self.text_so_far = self.subject.text_of(reply)

    def _judge_whole(self, logged: Logged, missed: str | None, is_zero: bool) -> None:
        obey, trial, action, reply = self.terms.obey, logged.trial, logged.action, logged.reply
        if reply:
            require("segment", self._segments.are_the_start_of(logged))
        if missed is None:
            require("order", trial.stamp.tier == self.highest_tier)
            require("reply", trial.reply is None or trial.reply.ending != "open")
        refusal = None
        if obey and action and reply:
            refusal = self._judge_reply(trial, obey, action, reply, has_passed=missed is None)
        if refusal:
            self._end("abstained", refusal)
        elif missed is None:
            self._certify(trial, reply, "unsteered" if is_zero else None)
        elif trial.source == "supplied":
            self.verdict = Verdict("rejected", missed)

    def _certify(self, trial: Trial, reply: Reply | None, reason: str | None) -> None:
        self.certified = Certified(
            binding=trial.stamp.binding,
            snapshot=trial.before.snapshot,
            action=trial.action,
            replays=digest_replays(as_final(self.terms, trial)),
            tier=self.highest_tier,
            reason=reason,
            protocol=self.terms.protocol,
            reply=reply,
            scored=() if self.terms.rule else (trial.fp32, trial.bf16),
        )
        self.verdict = Verdict("certified", reason, self.highest_tier, trial.action)

    def _end(self, status: Status, reason: str) -> None:
        self.verdict = Verdict(status, reason, self.highest_tier)

    def _judge_reply(
        self,
        trial: Trial,
        obey: Obey,
        action: Action,
        reply: Reply,
        has_passed: bool,
        judged: int = 0,
    ) -> str | None:
        """Returns the reason to abstain at once, if there is one."""
        subject = self.subject
        if subject is None:
            return None
        if self.terms.version < 3:
            require("validator", not has_passed or keeps_the_rule(subject, obey, action, reply))
            return None
        if has_passed:
            require("reply", is_well_formed(subject, obey, action, reply))
            require("segment", subject.text_of(reply).startswith(self.text_so_far))
            refusal = why_refused(subject, obey, action, reply, judged)
            return refusal.reason if refusal else None
        # No other tier could make it fit without cutting it.
        is_searched = trial.source in ("unsteered", "finder", "decoded")
        return "length" if is_searched and does_not_fit(subject, reply) else None

    def _check_for_target(self, trial: Trial, action: Action | None) -> bool:
        """Returns whether the action is zero."""
        if action is None or action.steps is not None:
            raise failure("action")
        if self.terms.version < 3:
            require("action", trial.action == action.digest)
        elif self.subject is None or trial.action != self.subject.name_of(action):
            raise failure("action")
        self._check_turn(trial, action.is_zero)
        check_state(self._original, trial.before, trial.after)
        require("numbers", action.values.shape == self.terms.abi.shape and trial.reply is None)
        check_replays(self.terms, trial.fp32, trial.bf16)
        return action.is_zero

    def _check_for_rule(
        self, trial: Trial, obey: Obey, action: Action | None, reply: Reply | None
    ) -> bool:
        """Returns whether the action is zero."""
        facts = trial.reply
        if facts is None:
            raise failure("numbers")
        self._check_turn(trial, facts.energy == 0)
        check_state(self._original, trial.before, trial.after)
        halves = [half for half in (trial.fp32, trial.bf16) if half.leads]  # the rest fail `finite`
        require("numbers", len({len(half.leads) for half in halves}) <= 1)
        for half in halves:
            require("numbers", facts.steered <= len(half.leads) <= obey.rule.max_tokens)
            require("ports", half.fired == (*[facts.steered] * self.terms.abi.ports, 0))
        if self.subject and action:
            require("action", is_the_action(trial, self.subject, action))
            require("numbers", action.values.shape[1:] == self.terms.abi.shape[1:])
            require("numbers", action.is_finite or not halves)
            if reply is not None:
                require("reply", is_the_reply(trial, obey, action, reply, self.subject))
                is_measured = reply.carried_push is not None or reply.version < 3
                require("reply", is_measured or not self._is_given(trial))
        self.is_blind = reply is None
        return facts.energy == 0

    def _is_given(self, trial: Trial) -> bool:
        """Whether its action is a user's own, or comes from a user's finder."""
        is_custom = trial.source == "finder" and self.terms.protocol.tiers[self.tier - 1].is_custom
        return is_custom or trial.source in ("supplied", "offered")

    def _check_turn(self, trial: Trial, is_zero: bool) -> None:
        protocol = self.terms.protocol
        is_decoded = trial.source in ("decoded", "segment")
        require("probe_tier", trial.stamp.tier == (self.highest_tier if is_decoded else self.tier))
        self._used[trial.source] += 1
        if trial.source == "finder":
            require("order", self.is_in_a_tier and self._used["finder"] <= protocol.proposals)
        else:
            require("order", self.tier == 0 and trial.source != "final")
            require("order", self._used[trial.source] == 1 or trial.source == "segment")
            require("order", self.terms.rule is not None if is_decoded else not self.highest_tier)
        if is_decoded:
            require("order", is_zero or self.highest_tier > 0)  # only a tier can have written
        if trial.source == "unsteered":
            require("order", protocol.accept_unsteered and is_zero)


def _is_pushed_too_far(trial: Trial, certificate: Certificate) -> bool:
    """Whether the search has come to a step that no later tier could pass with a lesser push."""
    if trial.source == "finder":
        return certificate.missed == ("push",)
    return trial.source in ("unsteered", "decoded") and "push" in certificate.missed


def _fatal_gates(trial: Trial) -> tuple[Gate, ...]:
    """A user's own action may be too large. No action can excuse a broken scorer."""
    if trial.source in ("supplied", "offered"):
        return "exact_zero", "permutation"
    return HARD_GATES
