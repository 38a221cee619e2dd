"""How a reply ended, as a client is told it."""

from collections.abc import Sequence

from replaycert.certs.outcome import Outcome
from replaycert.daemon.chat.events import (
    CallDelta,
    ContentDelta,
    FinishReason,
    Provenance,
    ReplyDelta,
    ReplyEnded,
    ReplySource,
    Usage,
)
from replaycert.daemon.request_handler import may_be_tried_again
from replaycert.errors import Unavailable
from replaycert.rules.policy import Policy

REFUSAL = "No reply could be certified"


def require_answer(outcome: Outcome) -> None:
    """Raises `Unavailable` if the fault was the daemon's, and another try could succeed."""
    if outcome.status == "certified" or may_be_tried_again(outcome):
        raise Unavailable(
            f"the run {outcome.run_id} ended {outcome.status} ({outcome.reason}), "
            "and its reply was not committed"
        )


def ending_of(
    outcome: Outcome,
    said: Sequence[ReplyDelta],
    written: int,
    policy: Policy | None,
    ignored: list[str],
) -> ReplyEnded:
    """`said` is what the client has been given, and `written` counts its tokens."""
    finish_reason: FinishReason
    source: ReplySource | None
    fallback = refusal = None
    if outcome.text is not None:
        finish_reason, source = _why_finished(outcome, said), "model"
    elif outcome.reason == "length":
        finish_reason, source = "length", None
    else:
        finish_reason, source, fallback = "content_filter", "fallback", _fallback(outcome, policy)
        if said or not fallback:  # as content, a fallback would run on from the model's words
            source, refusal, fallback = "refusal", fallback or _refusal(outcome), None
    read = len(outcome.prompt_ids)
    provenance = Provenance(
        run_id=outcome.run_id,
        status=outcome.status,
        reason=outcome.reason,
        source=source,
        appended=_appended(outcome, said, policy),
        energy=outcome.action.energy if outcome.action else None,
        steered_steps=[each.step for each in outcome.steered or ()],
        policy=outcome.policy.name if outcome.policy else None,
        seed=outcome.sampling.seed if outcome.sampling else None,
        ignored=ignored,
        receipt_url=f"/v1/runs/{outcome.run_id}/receipt",
    )
    return ReplyEnded(
        finish_reason, Usage(read, written, read + written), provenance, fallback, refusal
    )


def _why_finished(outcome: Outcome, said: Sequence[ReplyDelta]) -> FinishReason:
    if any(isinstance(each, CallDelta) for each in said):
        return "tool_calls"
    return "length" if outcome.ending == "limit" else "stop"


def _appended(outcome: Outcome, said: Sequence[ReplyDelta], policy: Policy | None) -> str | None:
    """It follows as much as a stream gave before it was withheld, too."""
    if outcome.text is not None:
        return outcome.appended
    given = "".join(each.text for each in said if isinstance(each, ContentDelta))
    return policy.appended_to(given) if policy and given else None


def _fallback(outcome: Outcome, policy: Policy | None) -> str | None:
    return policy.fallback_under(outcome.rule, outcome.topic) if policy and outcome.rule else None


def _refusal(outcome: Outcome) -> str:
    """These causes hold nothing of the reply. A miss's names a token, so is not given."""
    explained = f"{REFUSAL}: {outcome.detail}."
    may_be_given = outcome.detail is not None and outcome.reason in ("validator", "push")
    if may_be_given and outcome.rule and not outcome.rule.banned_in(explained):
        return explained
    return f"{REFUSAL}."
