"""The run audit: a pure function of a recorded trajectory.

The executor shows it each event as it happens and the verifier shows it the same events later,
so both reach their verdicts through this one piece of code.
"""

from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from replaycert.abi.action import PHASES, PORTS, Action
from replaycert.certs.context import Terms
from replaycert.certs.encoding import digest, encode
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
)
from replaycert.certs.gates import HARD_GATES, Gate, Replay, certify
from replaycert.errors import EvidenceError

CHECKS = {
    "binding": "the state, Utility, protocol or environment changed during the run",
    "snapshot": "a snapshot is no longer the original",
    "hooks": "a hook or a patched forward that is not ours is on the model",
    "weights": "the model's weights or modules changed after it was loaded",
    "rng": "global random state was used, and could pass between trials or tiers",
    "probe_tier": "a probe was used outside its tier",
    "probe_budget": "a probe was used past its budget",
    "probe_precision": "a finder read a precision that its tier may not see",
    "ports": "a write did not fire exactly where it should",
    "numbers": "a replay's numbers do not fit the Utility",
    "order": "events are out of the protocol's order",
    "action": "the action is not the one that was certified",
    "final_replay": "the final replay differs from the certificate's",
    "blob": "a stored blob is missing or is not what was logged",
    "verdict": "the recorded verdict does not follow from the recorded evidence",
}


class Witness(NamedTuple):
    """What a commit must reproduce."""

    binding: bytes
    snapshot: bytes
    action: bytes
    replays: bytes
    tier: int
    reason: str | None = None


class RunAudit:
    """Follows one run up to its verdict. `verdict` stays None while the run may go on."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.verdict: Verdict | None = None
        self.witness: Witness | None = None
        self._binding = terms.binding
        self._original: bytes | None = None
        self._tier = 0
        self._tier_is_open = False
        self._spent: Counter[object] = Counter()

    def see(self, event: Event, action: Action | None = None) -> None:
        """Take the next event, and with a trial, its action."""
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
                    self._judge(event, action)
                case TierClosed():
                    self._close(event)
        except EvidenceError as error:
            self.verdict = Verdict("failed_closed", error.check, self._tier)

    def conclude(self, reason: str | None) -> Verdict:
        """The verdict of a run that ends now. `reason` counts only if the events gave none."""
        if self.verdict is not None:
            return self.verdict
        exhausted = self._tier == len(self.terms.protocol.tiers) and not self._tier_is_open
        if reason in ("deadline", "cancelled") or (reason == "exhausted" and exhausted):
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
        budget = protocol.tiers[self._tier - 1].budget + protocol.shrink
        allowed = {"read": budget + 1, "gradient": budget, "frame": 1}[event.call]
        _require("probe_budget", self._spend((event.call, event.precision)) <= allowed)

    def _judge(self, trial: Trial, action: Action | None) -> None:
        if action is None or action.digest != trial.action:
            raise _failed("action")
        self._check_turn(trial, action)
        check_state(self._original, trial.before, trial.after)
        _require("numbers", action.hidden == self.terms.model.hidden)
        for replay, reordered in ((trial.fp32, True), (trial.bf16, False)):
            check_replay(self.terms, replay, reordered)
        certificate = certify(self.terms, action, trial.fp32, trial.bf16)
        failed = certificate.failed
        if failed is None:
            reason = "unsteered" if action.is_zero else None
            self.witness = _witness(trial)._replace(reason=reason)
            self.verdict = Verdict("certified", reason, self._tier, trial.action)
        elif fatal := next(filter(certificate.misses, _fatal_gates(trial)), None):
            self.verdict = Verdict("failed_closed", fatal, self._tier)
        elif trial.source == "supplied":
            self.verdict = Verdict("rejected", failed)

    def _check_turn(self, trial: Trial, action: Action) -> None:
        protocol = self.terms.protocol
        _require("probe_tier", trial.stamp.tier == self._tier)
        if trial.source == "finder":
            _require("order", self._tier_is_open and self._spend("finder") <= protocol.proposals)
        else:
            _require("order", self._tier == 0 and trial.source != "final")
            _require("order", self._spend(trial.source) == 1)
        if trial.source == "unsteered":
            _require("order", protocol.accept_unsteered and action.is_zero)

    def _spend(self, what: object) -> int:
        self._spent[what] += 1
        return self._spent[what]


def audit_commit(witness: Witness, final: Trial) -> Verdict:
    """Judge the replay that precedes a commit: it must repeat the certified one bit for bit."""
    repeated = _witness(final)
    try:
        _require("order", final.source == "final")
        _check_stamp(final.stamp, witness.binding)
        check_state(witness.snapshot, final.before, final.after)
        _require("action", repeated.action == witness.action)
        _require("final_replay", repeated.replays == witness.replays)
    except EvidenceError as error:
        return Verdict("failed_closed", error.check, witness.tier)
    return Verdict("committed", witness.reason, witness.tier, witness.action)


def _witness(trial: Trial) -> Witness:
    # `permutation` tests the scorer, and a final replay does not score the list a second time.
    replays = digest("replay", encode((replace(trial.fp32, reordered=()), trial.bf16)))
    return Witness(
        trial.stamp.binding, trial.before.snapshot, trial.action, replays, trial.stamp.tier
    )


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


def check_replay(terms: Terms, replay: Replay, reordered: bool) -> None:
    if not replay.scores:
        return  # it fails `finite`
    utility = terms.utility
    listed = len(utility.lengths)
    _require("numbers", len(replay.scores) == len(replay.unsteered) == listed)
    _require("numbers", len(replay.reordered) == (listed if reordered and listed > 1 else 0))
    _require("numbers", len(replay.leads) <= utility.target_length)
    # Each write fires once in the scoring pass, and once in decoding if that reached its phase.
    once_each = [(p < utility.phases) + (p < len(replay.leads)) for p in range(PHASES)]
    _require("ports", list(replay.fired) == [n for n in once_each for _ in range(PORTS)])


def _require(check: str, holds: bool) -> None:
    if not holds:
        raise _failed(check)


def _failed(check: str) -> EvidenceError:
    return EvidenceError(check, CHECKS[check])
