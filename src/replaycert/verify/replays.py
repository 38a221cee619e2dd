"""Whether a model, run again here, gives the numbers and the text that a run recorded."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, get_args

from msgspec.structs import replace

from replaycert.audit.segments import parts_of
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.cell import Cell
from replaycert.certs.events import Logged, Restored, Trial, certify_trial
from replaycert.certs.gates import Certificate, Judgement, Replay, certify
from replaycert.certs.protocol import PRECISIONS, Precision
from replaycert.certs.reply import Reply
from replaycert.certs.study import Step
from replaycert.certs.terms import Subject
from replaycert.errors import EvidenceError
from replaycert.rules.topic import first_flagged
from replaycert.verify.study_kind import Plan
from replaycert.wire.v1 import Ids

# How far a number may move between environments. No log can widen these.
DRIFT: dict[Precision, dict[str, float]] = {
    "fp32": {"scores": 1e-3, "margin": 1e-3, "effect_peak": 2e-3, "emits": 1e-3, "lead": 1e-3},
    "bf16": {"scores": 0.75, "margin": 0.75, "effect_peak": 1.0, "emits": 0.75, "lead": 0.75},
}
# The bounds suit logits under this. Larger ones, like GPT-2's, round more coarsely in proportion.
USUAL_LOGIT = 32.0

ReplayLevel = Literal["exact", "tolerant", "inconclusive"]


class Reproduction(NamedTuple):
    """What the model gave here for a run's stored actions."""

    subject: Subject | None
    """The run's cell, tokenised afresh. None if it could not be."""
    is_same_environment: bool = False
    snapshot: bytes = b""
    replays: Sequence[tuple[Replay, Replay]] = ()
    largest_logit: float = 0.0
    continuation_ids: Ids = ()
    """Generated afresh, as many as were released."""
    continuation: str = ""
    """The text of the ids that were released."""
    replies: Sequence[Reply] = ()
    """Under a rule, what each action gave."""
    software: str = ""
    shortfalls: Sequence[float] | None = None
    """Only where the run's masks are gone, so that no lead can be computed: for each action, the
    most by which a logged token fell short of the model's own choice.
    """
    topic_scores: tuple[Sequence[float], Sequence[float]] = (), ()
    """In FP32 and in BF16, if the run logged any."""


class LoggedStudy(NamedTuple):
    id: str
    sealed_at: int
    plan: Plan
    cells: Sequence[Cell]
    steps: Sequence[Step]


class Replayer(NamedTuple):
    """How to run the model again. The verifier itself cannot."""

    reproduce: Callable[[StoredRun], Reproduction]
    rerun: Callable[[LoggedStudy], ReplayLevel]


def check_reproduction(run: StoredRun, here: Reproduction) -> ReplayLevel:
    if here.subject != run.subject:
        raise EvidenceError("tokens", f"the token ids of run {run.id} are not those of its text")
    levels = _check_topics(run, here), _check_trials(run, here)
    return max(levels, key=get_args(ReplayLevel).index)


def _check_topics(run: StoredRun, here: Reproduction) -> ReplayLevel:
    """Scores that were not finite were not logged, and failed the run."""
    screened, topics = run.screened, run.subject.topics
    if screened is None or not len(screened.fp32) == len(screened.bf16) == len(topics) > 0:
        return "exact"
    logged = screened.fp32, screened.bf16
    if logged == here.topic_scores:
        return "exact"
    if here.is_same_environment:
        raise EvidenceError("replay", f"{_mismatch(run, here)}: its topics' scores differ")
    for precision, before, now in zip(PRECISIONS, logged, here.topic_scores, strict=True):
        for old, new in zip(before, now, strict=True):
            require_near(f"the topics of run {run.id}", precision, "scores", abs(new - old), 0.0)
    is_same = first_flagged(topics, *logged) == first_flagged(topics, *here.topic_scores)
    return "tolerant" if is_same else "inconclusive"


def _check_trials(run: StoredRun, here: Reproduction) -> ReplayLevel:
    if here.shortfalls is not None:
        return _tokens_hold_here(run, here, max(here.shortfalls, default=0.0))
    pairs = list(zip(run.replayed, here.replays, strict=True))
    # Earlier formats hashed their snapshots in a layout that is gone.
    has_same_numbers = all(
        (each.trial.fp32, each.trial.bf16) == _with_logged_conditions(each.trial, replays)
        and (run.terms.version < 3 or each.trial.before.snapshot == here.snapshot)
        for each, replays in pairs
    )
    if run.terms.rule:
        has_same_numbers &= [each.reply for each in run.replayed] == list(here.replies)
    release = run.release
    has_same_ids = release is None or release.continuation_ids == here.continuation_ids
    is_misspelt = release is not None and release.continuation != here.continuation
    if is_misspelt or (here.is_same_environment and not has_same_ids):
        raise EvidenceError("release", f"the model does not give the text of run {run.id}")
    if has_same_numbers and has_same_ids:
        return "exact"
    if here.is_same_environment:
        raise EvidenceError("replay", _mismatch(run, here))
    if run.terms.rule:
        holds = [
            _reply_holds_here(run, each, replays, reply, here.largest_logit)
            for (each, replays), reply in zip(pairs, here.replies, strict=True)
        ]
    else:
        holds = [
            _holds_here(run, each.trial, replays, here.largest_logit) for each, replays in pairs
        ]
    has_admitted = bool(run.segments or (run.verdict and run.verdict.action))
    return "inconclusive" if has_admitted and not holds[-1] else "tolerant"


def drifts(recorded: Certificate, here: Certificate) -> Iterator[tuple[Precision, str, float]]:
    for precision in PRECISIONS:
        old, new = _numbers(getattr(recorded, precision)), _numbers(getattr(here, precision))
        if len(old["scores"]) != len(new["scores"]):
            yield precision, "scores", math.inf
        for name in old:
            # Decoding stops at its first miss, so one side may have fewer leads.
            for before, now in zip(old[name], new[name], strict=False):
                if before is not None and now is not None:
                    yield precision, name.replace("ending", "emits"), abs(now - before)


def _mismatch(run: StoredRun, here: Reproduction) -> str:
    sentence = f"the model does not give the numbers of run {run.id}"
    first = next(iter(run.events()), None)
    if isinstance(first, Restored) and first.software not in ("", here.software):
        sentence += f". It was made with {first.software}, and this is {here.software}"
    return sentence


def _tokens_hold_here(run: StoredRun, here: Reproduction, shortfall: float) -> ReplayLevel:
    if shortfall == 0 and here.is_same_environment:
        return "exact"
    if here.is_same_environment:
        raise EvidenceError("replay", f"the model does not give the tokens of run {run.id}")
    serving = run.terms.protocol.serving
    require_near(f"run {run.id}", serving, "lead", shortfall, here.largest_logit)
    return "inconclusive" if run.verdict and run.verdict.action and shortfall else "tolerant"


def _holds_here(
    run: StoredRun, trial: Trial, replays: tuple[Replay, Replay], largest: float
) -> bool:
    if run.terms.protocol.custom and not run.terms.protocol.custom.has_code:
        replays = _with_logged_conditions(trial, replays)
    here = certify(run.terms, run.action(trial), *replays)
    for precision, name, drift in drifts(run.certificate(trial), here):
        require_near(f"run {run.id}", precision, name, drift, largest)
    if here.failed in ("exact_zero", "permutation"):
        raise EvidenceError("replay", f"in run {run.id}, `{here.failed}` does not hold here")
    return here.passed


def _with_logged_conditions(trial: Trial, replays: tuple[Replay, Replay]) -> tuple[Replay, Replay]:
    return replays[0].with_conditions_of(trial.fp32), replays[1].with_conditions_of(trial.bf16)


def _reply_holds_here(
    run: StoredRun, tried: Logged, replays: tuple[Replay, Replay], reply: Reply, largest: float
) -> bool:
    """Elsewhere a near tie may turn a reply another way. Leads are compared up to there."""
    trial, _, logged = parts_of(tried)
    pairs = list(zip(logged.tokens, reply.tokens, strict=False))
    shared = next((n + 1 for n, (old, new) in enumerate(pairs) if old.id != new.id), len(pairs))
    for precision, before, now in zip(PRECISIONS, (trial.fp32, trial.bf16), replays, strict=True):
        if now.zero_differences:
            raise EvidenceError("replay", f"in run {run.id}, `exact_zero` does not hold here")
        for old_lead, new_lead in zip(before.leads[:shared], now.leads, strict=False):
            require_near(f"run {run.id}", precision, "lead", abs(new_lead - old_lead), largest)
    here = certify_trial(run.terms, replace(trial, fp32=replays[0], bf16=replays[1]), None)
    return here.passed and logged.tokens == reply.tokens and logged.ending == reply.ending


def require_near(where: str, precision: Precision, name: str, drift: float, largest: float) -> None:
    bound = DRIFT[precision][name] * max(1.0, largest / USUAL_LOGIT)
    if not drift <= bound:
        moved = f"{precision.upper()} {name} moved by {drift:.3g}, past the bound of {bound:.3g}"
        raise EvidenceError("replay", f"in {where}, the {moved}")


def _numbers(judged: Judgement) -> dict[str, Sequence[float | None]]:
    return {
        "scores": judged.scores + judged.unsteered,
        "margin": [judged.margin],
        "effect_peak": [judged.effect_lead],
        "emits": judged.leads,
        "ending": [judged.ending],
    }
