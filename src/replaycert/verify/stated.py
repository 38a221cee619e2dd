"""A run whose evidence is withheld. Its verdicts must agree with the gates that it states."""

from msgspec.structs import replace

from replaycert.certs.entries import Commit, Decision, Progress, RunEntry, Verdict
from replaycert.certs.summary import TrialSummary
from replaycert.errors import EvidenceError


class Stated:
    def __init__(self) -> None:
        self.certified: Verdict | None = None
        self._last: TrialSummary | None = None

    def see(self, entry: Progress | Decision) -> None:
        self._last = entry.trials[-1] if entry.trials else self._last
        if not isinstance(entry, Decision):
            return
        verdict, last = entry.verdict, self._last
        if verdict.status == "certified":
            has_passed = last is not None and last.failed is None and last.tier == verdict.tier
            _require(entry, has_passed and verdict.action is not None)
            self.certified = verdict
        else:
            _require(entry, verdict.status != "committed" and verdict.action is None)

    def see_commit(self, commit: Commit) -> None:
        verdict = commit.verdict
        if verdict.status == "committed":
            _require(commit, replace(verdict, status="certified") == self.certified)
        else:
            _require(commit, verdict.status == "failed_closed" and verdict.action is None)


def _require(entry: RunEntry, holds: bool) -> None:
    if not holds:
        detail = f"the verdict of run {entry.id} does not agree with the gates that it states"
        raise EvidenceError("verdict", detail)
