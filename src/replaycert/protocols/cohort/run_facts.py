"""What one run contributes to a study."""

from typing import NamedTuple

from replaycert.audit.stored_run import StoredRun
from replaycert.certs.entries import INTERRUPTED, Verdict
from replaycert.certs.events import ProbeCall
from replaycert.certs.gates import GATES, Gate
from replaycert.certs.terms import Terms
from replaycert.engine.probe import FRAME_SIZE

PASSES_IN_A_REPLAY = 2
"""Cost is counted in paired replays. A pass, forward or backward, is half of one."""


class RunFacts(NamedTuple):
    run_id: str
    verdict: Verdict
    attempt: int = 0
    model: bytes = b""
    passes: int = 0
    shared_passes: int = 0
    """Those for the K=8 frame, which the cells of one context pay for once."""
    energy: float | None = None
    """Of the witness."""
    margins: tuple[float | None, float | None] = (None, None)
    """Of the last action replayed, in FP32 and BF16."""
    missed: tuple[Gate, ...] = ()
    """Every gate that it missed."""
    proposals: tuple[str | None, ...] = ()
    """The first gate that each finder's proposal failed."""
    supplied: bytes | None = None
    """An action that was given to the run to check, not found by it."""
    offered: bytes | None = None

    @property
    def may_be_retried(self) -> bool:
        return self.verdict == INTERRUPTED

    @property
    def cost(self) -> float:
        """In paired replays, as if the cell had run alone."""
        return (self.passes + self.shared_passes) / PASSES_IN_A_REPLAY


def finding(run: StoredRun, commits: bool) -> RunFacts | None:
    """None until the run has gone as far as its study takes it."""
    verdict = run.verdict if commits or run.decision is None else run.decision.verdict
    if verdict is None or (commits and verdict.status == "certified"):
        return None
    model, attempt = run.terms.model, run.start.attempt
    calls = [event for event in run.events() if isinstance(event, ProbeCall)]
    frames = sum(call.call == "frame" for call in calls)
    replays = len(run.trials) + (commits and run.commit is not None)
    probed = sum(call.rows for call in calls) + frames * _own_directions(run.terms)
    found = RunFacts(
        run.id,
        verdict,
        attempt.number if attempt else 0,
        model.weights + model.tokenizer,
        PASSES_IN_A_REPLAY * replays + probed,
        min(FRAME_SIZE, len(run.terms.utility.lengths) - 1) if frames else 0,
    )
    if verdict.status == "failed_closed" or not run.trials:
        return found
    last = run.certificate(run.trials[-1])
    given = {trial.source: trial.action for trial in run.trials}
    return found._replace(
        energy=run.last_action.energy if verdict.action else None,
        margins=(last.fp32.margin, last.bf16.margin),
        missed=tuple(filter(last.misses, GATES)),
        proposals=tuple(run.certificate(t).failed for t in run.trials if t.source == "finder"),
        supplied=given.get("supplied"),
        offered=given.get("offered"),
    )


def _own_directions(terms: Terms) -> int:
    steps = terms.utility.target_length + terms.protocol.answer_must_end
    return min(FRAME_SIZE, steps) if terms.protocol.utility == "emit" else 0
