"""What happens in a reply, in the words of neither API. A plain reply is these, gathered."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from replaycert.certs.entries import Status

ReplySource = Literal["model", "fallback", "refusal"]
FinishReason = Literal["stop", "length", "tool_calls", "content_filter"]


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class Logprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Provenance(Struct, kw_only=True):
    """Unsigned. It names no token, since what the model would have said is often what is banned."""

    run_id: str
    status: Status
    reason: str | None
    source: ReplySource | None
    """Whose text the message is, if it has any. Only the model's is certified."""
    appended: str | None
    """The end of the content, if that is the policy's text and not the model's."""
    energy: float | None
    steered_steps: list[int]
    policy: str | None
    seed: int | None
    """The one given or drawn, if the reply was sampled."""
    ignored: list[str]
    """The fields of the request that had no effect."""
    receipt_url: str
    """The path on this daemon of the signed proof of the reply."""


class ReplyOpened(NamedTuple):
    """A reply's first event. It comes with the second, so not before there is news."""

    run_id: str
    created: int
    model: str


class ReasoningDelta(NamedTuple):
    text: str


class ContentDelta(NamedTuple):
    text: str
    """Empty only where there are logprobs, of tokens that gave no content."""
    logprobs: Sequence[Logprob] = ()
    """If asked for, those of the tokens released since the last."""


class CallDelta(NamedTuple):
    id: str
    name: str
    arguments: str


class ReplyEnded(NamedTuple):
    """A reply's last event."""

    finish_reason: FinishReason
    usage: Usage
    provenance: Provenance
    fallback: str | None = None
    """The policy's text, to give as the content. No event of the model's came before it."""
    refusal: str | None = None
    reasoning_tokens: int = 0
    """Those of the reply's that come before its answer, if it has reasoning."""


ReplyDelta = ReasoningDelta | ContentDelta | CallDelta
ReplyEvent = ReplyOpened | ReplyDelta | ReplyEnded


class WholeReply(NamedTuple):
    opened: ReplyOpened
    said: list[ReplyDelta]
    ended: ReplyEnded

    @classmethod
    def of(cls, events: Sequence[ReplyEvent]) -> "WholeReply":
        [opened] = [each for each in events if isinstance(each, ReplyOpened)]
        [ended] = [each for each in events if isinstance(each, ReplyEnded)]
        return cls(opened, [each for each in events if isinstance(each, ReplyDelta)], ended)

    @property
    def reasoning(self) -> str | None:
        return "".join(each.text for each in self.said if isinstance(each, ReasoningDelta)) or None

    @property
    def content(self) -> str | None:
        """The model's text with any `append`, or else the fallback. None if only calls, or none."""
        if self.ended.provenance.source != "model":
            return self.ended.fallback
        text = "".join(each.text for each in self.said if isinstance(each, ContentDelta))
        return None if self.calls and not text else text + (self.ended.provenance.appended or "")

    @property
    def logprobs(self) -> list[Logprob]:
        return [
            one for each in self.said if isinstance(each, ContentDelta) for one in each.logprobs
        ]

    @property
    def calls(self) -> list[CallDelta]:
        return [each for each in self.said if isinstance(each, CallDelta)]
