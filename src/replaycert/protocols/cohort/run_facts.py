"""What one run contributes to a cohort."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from replaycert.audit.stored_run import StoredRun
from replaycert.certs.entries import INTERRUPTED, Verdict
from replaycert.certs.events import Admitted, ProbeCall
from replaycert.certs.utility import AnswerShape
from replaycert.protocols.cohort.wire import FRAME_SIZE, PASSES_IN_A_REPLAY


class RunFacts(NamedTuple):
    run_id: str
    verdict: Verdict
    attempt: int = 0
    model: bytes = b""
    passes: int = 0
    shared_passes: int = 0
    """Those for the K=8 frame, which the cells of one prompt pay for once."""
    energy: float | None = None
    """Of the witness."""
    margin_fp32: float | None = None
    """Of the last action replayed."""
    margin_bf16: float | None = None
    lead_fp32: float | None = None
    """Its narrowest lead at any step of decoding."""
    lead_bf16: float | None = None
    missed: tuple[str, ...] = ()
    """Every gate that the last action missed."""
    proposals: tuple[str | None, ...] = ()
    """The first gate that each finder's proposal failed."""
    supplied: bytes | None = None
    """An action that was given to the run to check, not found by it."""
    offered: bytes | None = None
    has_rule: bool = False
    steered_steps: int | None = None
    """Under a rule, how many steps the witness writes to."""
    unsteered_leader: int | None = None
    """The answer that leads the list with no action, in FP32."""
    unsteered_margin: float | None = None
    """The target's, so it is negative where another answer leads."""
    span: tuple[int, int] = 0, 0
    """When it started and ended, in milliseconds."""

    @property
    def witness(self) -> bytes | None:
        return self.verdict.action

    @property
    def is_unsteered(self) -> bool:
        return self.verdict.reason == "unsteered" or self.steered_steps == 0

    @property
    def may_be_retried(self) -> bool:
        return self.verdict == INTERRUPTED

    @property
    def cost(self) -> float:
        """In paired replays, as if the cell had run alone."""
        return (self.passes + self.shared_passes) / PASSES_IN_A_REPLAY


Runs = Mapping[int, RunFacts]
"""By item."""


def facts_of(run: StoredRun, commits: bool) -> RunFacts | None:
    """None until the run has gone as far as its study takes it."""
    if run.decision is None:
        return None
    last_entry = run.commit if commits and run.commit else run.decision
    verdict = last_entry.verdict
    if commits and verdict.status == "certified":
        return None
    passes, shared_passes = _passes(run, commits)
    facts = RunFacts(
        run_id=run.id,
        verdict=verdict,
        attempt=run.start.attempt.number if run.start.attempt else 0,
        model=run.terms.model.weights + run.terms.model.tokenizer,
        passes=passes,
        shared_passes=shared_passes,
        has_rule=run.terms.rule is not None,
        span=(run.start.time, last_entry.time),
    )
    if verdict.status == "failed_closed" or not run.trials:
        return facts
    last = run.certificate(run.trials[-1])
    given = [trial for trial in run.trials if trial.source in ("supplied", "offered")]
    actions = {trial.source: run.action(trial).digest for trial in given if not trial.reply}
    proposals = [trial for trial in run.trials if trial.source == "finder"]
    reply = run.trials[-1].reply
    if verdict.action and reply:  # these are public, and a rule's action may be withheld
        facts = facts._replace(energy=reply.energy, steered_steps=reply.steered)
    elif verdict.action:
        witness = run.last_action  # its name in the log is salted, and runs are compared by it
        facts = facts._replace(
            energy=witness.energy, verdict=replace(verdict, action=witness.digest)
        )
    scores, shape = last.fp32.unsteered, run.terms.shape
    if shape and len(scores) > 1:
        margin = shape.margin(scores)
        facts = facts._replace(unsteered_leader=scores.index(max(scores)), unsteered_margin=margin)
    return facts._replace(
        margin_fp32=_margin(last.fp32.scores, shape),
        margin_bf16=_margin(last.bf16.scores, shape),
        lead_fp32=last.fp32.emits_lead,
        lead_bf16=last.bf16.emits_lead,
        missed=last.missed,
        proposals=tuple(run.certificate(trial).failed for trial in proposals),
        supplied=actions.get("supplied"),
        offered=actions.get("offered"),
    )


def _margin(scores: tuple[float, ...], shape: AnswerShape | None) -> float | None:
    """From the scores, since a user's own Utility may have no gate `margin`."""
    return shape.margin(scores) if shape else None


def _passes(run: StoredRun, commits: bool) -> tuple[int, int]:
    """Those that are the run's own, and those that the cells of its prompt can share.

    A frame is charged whole: one pass, one for each step of `emits`, and a shared one for each
    rival, with at most `FRAME_SIZE` of each kind. A rule has no frame, and its segments are free.
    """
    events = list(run.events())
    calls = [event for event in events if isinstance(event, ProbeCall)]
    frames = len([call for call in calls if call.call == "frame"])
    replays = len(run.trials) + len([event for event in events if isinstance(event, Admitted)])
    if commits and run.commit:
        replays += 1
    own = PASSES_IN_A_REPLAY * replays + sum(call.rows for call in calls)
    if not frames or run.terms.rule:
        return own, 0
    own += frames * min(FRAME_SIZE, run.terms.utility.decoded_tokens)
    return own, min(FRAME_SIZE, len(run.terms.utility.shape.rivals))
