"""A run whose evidence is withheld. Its verdicts must agree with the gates that it states."""

from msgspec.structs import replace

from replaycert.certs.entries import CommitAttempt, Decision, Progress, RunEntry, Segment, Verdict
from replaycert.certs.protocol import CUSTOM
from replaycert.certs.summary import TrialSummary
from replaycert.certs.terms import Terms
from replaycert.errors import EvidenceError


class RedactedRun:
    def __init__(self, terms: Terms) -> None:
        self._needed = _needed_gates(terms)
        self._is_custom = terms.protocol.custom is not None
        self._has_segments = terms.rule is not None and terms.rule.has_segments
        self.certified: Verdict | None = None
        self._last: TrialSummary | None = None

    def see(self, entry: Progress | Decision) -> None:
        _require(entry, entry.trajectory is not None or not entry.trials)
        self._last = entry.trials[-1] if entry.trials else self._last
        if isinstance(entry, Segment):
            passed = [self._passes(each) for each in entry.trials if each.source == "segment"]
            _require(entry, self._has_segments and bool(passed) and all(passed))
        if not isinstance(entry, Decision):
            return
        verdict, last = entry.verdict, self._last
        if verdict.status == "certified":
            _require(entry, last is not None and self._certifies(last, verdict))
            self.certified = verdict
            return
        _require(entry, verdict.status != "committed" and verdict.action is None)
        if verdict.status == "rejected":
            was_supplied = last is not None and last.source == "supplied"
            missed = last.failed if last else None
            _require(entry, was_supplied and missed is not None and missed == verdict.reason)

    def see_commit(self, commit: CommitAttempt) -> None:
        verdict = commit.verdict
        if verdict.status == "committed":
            _require(commit, replace(verdict, status="certified") == self.certified)
        else:
            _require(commit, verdict.status == "failed_closed" and verdict.action is None)

    def _passes(self, trial: TrialSummary) -> bool:
        is_whole = self._needed <= trial.fp32.keys() & trial.bf16.keys()
        fp32, bf16 = (
            {g for g in half if g.startswith(CUSTOM)} for half in (trial.fp32, trial.bf16)
        )
        is_whole = is_whole and fp32 == bf16 and bool(fp32) == self._is_custom
        return is_whole and not trial.failed and trial.energy is not None and trial.energy >= 0

    def _certifies(self, trial: TrialSummary, verdict: Verdict) -> bool:
        if not self._passes(trial) or trial.source == "segment":
            return False
        reason = "unsteered" if trial.energy == 0 else None
        return verdict.action is not None and (verdict.reason, verdict.tier) == (reason, trial.tier)


def _needed_gates(terms: Terms) -> set[str]:
    """Those that a witness states in both precisions, so that none passes by its absence."""
    gates = {"finite", "limits", "exact_zero"}
    if terms.rule:
        gates |= {"obeys", "push"}
    elif terms.protocol.shipped_utility == "emit":
        gates.add("emits")
    if terms.protocol.shipped_utility and terms.shape and len(terms.shape.lengths) > 1:
        gates |= {"top1", "margin"}
    return gates


def _require(entry: RunEntry, holds: bool) -> None:
    if not holds:
        detail = f"the verdict of run {entry.id} does not agree with the gates that it states"
        raise EvidenceError("verdict", detail)
