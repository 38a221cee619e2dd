"""An outcome as the OpenAI API gives a reply: whole, or in chunks."""

from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from replaycert.certs.entries import Status
from replaycert.certs.outcome import Outcome
from replaycert.daemon.chat.tools import Offer
from replaycert.daemon.intake import may_be_tried_again
from replaycert.errors import Unavailable
from replaycert.rules.policy import Policy

REFUSAL = "No reply could be certified"
CALL_ID_LENGTH = 9
"""Mistral's templates take no other."""

Source = Literal["model", "fallback", "refusal"]
FinishReason = Literal["stop", "length", "tool_calls", "content_filter"]


class Called(Struct):
    name: str
    arguments: str


class CallMade(Struct, kw_only=True):
    id: str
    type: Literal["function"] = "function"
    function: Called


class ReplyMessage(Struct, omit_defaults=True):
    role: Literal["assistant"]
    content: str | None
    refusal: str | None
    tool_calls: list[CallMade] | None = None


class Choice(Struct, kw_only=True):
    index: int = 0
    message: ReplyMessage
    finish_reason: FinishReason
    logprobs: None = None


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Receipt(Struct, kw_only=True):
    """It names no token, since what the model would have said is often what is banned."""

    run_id: str
    status: Status
    reason: str | None
    source: Source | None
    """Whose text the message is, if it has any. Only the model's is certified."""
    energy: float | None
    steered_steps: list[int]
    policy: str | None
    ignored: list[str]
    """The fields of the request that had no effect."""


class Completion(Struct, kw_only=True):
    id: str
    object: Literal["chat.completion"] = "chat.completion"
    created: int
    model: str
    choices: list[Choice]
    usage: Usage
    replaycert: Receipt


class ServedModel(Struct, kw_only=True):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "replaycert"


class ServedModels(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[ServedModel]


class Exchange(NamedTuple):
    """What a reply needs to know of its request."""

    offer: Offer
    ignored: list[str]
    policy: Policy | None


def completion_of(outcome: Outcome, created: int, exchange: Exchange) -> Completion:
    """Raises `Unavailable` if the fault was the daemon's, and another try could succeed."""
    if outcome.status == "certified" or may_be_tried_again(outcome):
        raise Unavailable(
            f"the run {outcome.run_id} ended {outcome.status} ({outcome.reason}), "
            "and nothing was committed"
        )
    source: Source | None
    if outcome.text is None and outcome.reason == "length":
        empty = ReplyMessage("assistant", None, None)
        choice, source = Choice(message=empty, finish_reason="length"), None
    elif outcome.text is None:
        choice, source = _declined(outcome, exchange.policy)
    else:
        choice, source = _said(outcome, outcome.text, exchange.offer), "model"
    read, written = len(outcome.prompt_ids), len(outcome.reply_ids or ())
    return Completion(
        id=outcome.run_id,
        created=created,
        model=outcome.model.name,
        choices=[choice],
        usage=Usage(read, written, read + written),
        replaycert=Receipt(
            run_id=outcome.run_id,
            status=outcome.status,
            reason=outcome.reason,
            source=source,
            energy=outcome.action.energy if outcome.action else None,
            steered_steps=[each.step for each in outcome.steered or ()],
            policy=outcome.policy.name if outcome.policy else None,
            ignored=exchange.ignored,
        ),
    )


def chunks_of(completion: Completion, usage_apart: bool) -> list[dict[str, Any]]:
    """The message is one chunk, since all of it is released at once."""
    whole = msgspec.to_builtins(completion)
    [choice] = whole["choices"]
    head = {key: whole[key] for key in ("id", "created", "model")}
    head["object"] = "chat.completion.chunk"
    message = {key: value for key, value in choice["message"].items() if value is not None}
    for index, call in enumerate(message.get("tool_calls", ())):
        call["index"] = index
    said = {"index": 0, "delta": message, "finish_reason": None}
    ended = {"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}
    # Each has the receipt, so that no client shows a fallback before it can know what that is.
    chunks = [head | {"choices": [c], "replaycert": whole["replaycert"]} for c in (said, ended)]
    if usage_apart:
        chunks.append(head | {"choices": []})
    chunks[-1]["usage"] = whole["usage"]
    return chunks


def _said(outcome: Outcome, text: str, offer: Offer) -> Choice:
    calls = [
        CallMade(id=f"{outcome.run_id[: CALL_ID_LENGTH - 3]}{n:03x}", function=Called(*call))
        for n, call in enumerate(offer.calls_in(text, outcome.rule))
    ]
    if calls:
        message = ReplyMessage("assistant", None, None, calls)
        return Choice(message=message, finish_reason="tool_calls")
    finish_reason: FinishReason = "length" if outcome.ending == "limit" else "stop"
    return Choice(message=ReplyMessage("assistant", text, None), finish_reason=finish_reason)


def _declined(outcome: Outcome, policy: Policy | None) -> tuple[Choice, Source]:
    """A fallback is not given to a request that banned a string of it."""
    fallback = policy.fallback if policy else None
    if fallback and outcome.rule and not outcome.rule.banned_in(fallback):
        message = ReplyMessage("assistant", fallback, None)
        return Choice(message=message, finish_reason="content_filter"), "fallback"
    message = ReplyMessage("assistant", None, _refusal(outcome))
    return Choice(message=message, finish_reason="content_filter"), "refusal"


def _refusal(outcome: Outcome) -> str:
    """These causes hold nothing of the reply. A miss's names a token, so is not given."""
    explained = f"{REFUSAL}: {outcome.detail}."
    may_be_given = outcome.reason in ("validator", "push")
    if may_be_given and outcome.rule and not outcome.rule.banned_in(explained):
        return explained
    return f"{REFUSAL}."
