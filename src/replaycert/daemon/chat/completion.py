"""A reply as the chat API gives it: whole, or in chunks."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from replaycert.daemon.chat.delivery import server_sent
from replaycert.daemon.chat.events import (
    CallDelta,
    ContentDelta,
    FinishReason,
    Logprob,
    Provenance,
    ReasoningDelta,
    ReplyEnded,
    ReplyEvent,
    ReplyOpened,
    Usage,
    WholeReply,
)
from replaycert.daemon.chat.request import ChatRequest
from replaycert.daemon.problems import HttpRefusal

DONE = b"data: [DONE]\n\n"


class Function(Struct):
    name: str
    arguments: str


class CallMade(Struct, kw_only=True):
    id: str
    type: Literal["function"] = "function"
    function: Function

    @classmethod
    def of(cls, call: CallDelta) -> "CallMade":
        return cls(id=call.id, function=Function(call.name, call.arguments))


class ReplyMessage(Struct, omit_defaults=True):
    role: Literal["assistant"]
    content: str | None
    refusal: str | None
    tool_calls: list[CallMade] | None = None
    reasoning_content: str | None = None


class Logprobs(Struct):
    content: Sequence[Logprob]
    refusal: None = None


class Choice(Struct, kw_only=True):
    index: int
    message: ReplyMessage
    finish_reason: FinishReason
    logprobs: Logprobs | None
    replaycert: Provenance | msgspec.UnsetType = msgspec.UNSET
    """Where there are several choices, since each is a run."""


class Completion(Struct, kw_only=True):
    id: str
    object: Literal["chat.completion"] = "chat.completion"
    created: int
    model: str
    choices: list[Choice]
    usage: Usage
    replaycert: Provenance
    """The first choice's."""


class ServedModel(Struct, kw_only=True):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "replaycert"


class ServedModels(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[ServedModel]


class CompletionWriter:
    def __init__(self, request: ChatRequest) -> None:
        self._request = request
        self._head: dict[str, Any] = {}
        self._calls_made = Counter[int]()
        self._endings: list[ReplyEnded] = []

    def whole(self, replies: Sequence[WholeReply]) -> Completion:
        first = replies[0]
        return Completion(
            id=first.opened.run_id,
            created=first.opened.created,
            model=first.opened.model,
            choices=[self._choice(*each) for each in enumerate(replies)],
            usage=_usage([each.ended for each in replies]),
            replaycert=first.ended.provenance,
        )

    def streamed(self, choice: int, event: ReplyEvent) -> Iterator[bytes]:
        match event:
            case ReplyOpened(run_id, created, model) if not self._head:
                head = {"id": run_id, "object": "chat.completion.chunk", "created": created}
                self._head = head | {"model": model}
                for index in range(self._request.n):  # the official client needs them in order
                    yield self._chunk(index, {"role": "assistant"})
            case ReasoningDelta(text):
                yield self._chunk(choice, {"reasoning_content": text})
            case ContentDelta(text, logprobs):
                delta = {"content": text} if text else {}
                yield self._chunk(choice, delta, Logprobs(logprobs) if logprobs else None)
            case CallDelta():
                call = msgspec.to_builtins(CallMade.of(event)) | {"index": self._calls_made[choice]}
                self._calls_made[choice] += 1
                yield self._chunk(choice, {"tool_calls": [call]})
            case ReplyEnded():
                yield from self._last_chunks(choice, event)

    def failed(self, refusal: HttpRefusal) -> list[bytes]:
        return [server_sent(refusal.in_chat()), DONE]

    def _choice(self, index: int, reply: WholeReply) -> Choice:
        calls, ended = list(map(CallMade.of, reply.calls)) or None, reply.ended
        return Choice(
            index=index,
            message=ReplyMessage("assistant", reply.content, ended.refusal, calls, reply.reasoning),
            finish_reason=ended.finish_reason,
            logprobs=Logprobs(reply.logprobs) if self._request.logprobs else None,
            replaycert=ended.provenance if self._request.n > 1 else msgspec.UNSET,
        )

    def _last_chunks(self, choice: int, ended: ReplyEnded) -> Iterator[bytes]:
        self._endings.append(ended)
        is_last = len(self._endings) == self._request.n
        is_usage_apart = self._request.stream_options.include_usage
        # Each has it, so that no client shows a fallback before it can know what that is.
        more: dict[str, Any] = {"replaycert": ended.provenance}
        if ended.provenance.appended:
            yield self._chunk(choice, {"content": ended.provenance.appended}, more=more)
        if ended.fallback:
            yield self._chunk(choice, {"content": ended.fallback}, more=more)
        if ended.refusal:
            yield self._chunk(choice, {"refusal": ended.refusal}, more=more)
        usage = {"usage": _usage(self._endings)}
        if is_last and not is_usage_apart:
            more |= usage
        yield self._chunk(choice, {}, finish_reason=ended.finish_reason, more=more)
        if is_last and is_usage_apart:
            yield server_sent(self._head | {"choices": []} | usage)
        if is_last:
            yield DONE

    def _chunk(
        self,
        index: int,
        delta: dict[str, Any],
        logprobs: Logprobs | None = None,
        finish_reason: FinishReason | None = None,
        more: dict[str, Any] | None = None,
    ) -> bytes:
        one = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
        return server_sent(self._head | {"choices": [one]} | (more or {}))


def _usage(endings: Sequence[ReplyEnded]) -> Usage:
    """The choices share a prompt."""
    read = endings[0].usage.prompt_tokens
    written = sum(each.usage.completion_tokens for each in endings)
    return Usage(read, written, read + written)
