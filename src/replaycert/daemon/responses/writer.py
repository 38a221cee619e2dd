"""A reply's events as those of a response. A plain response is what the last of them holds."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count

from msgspec.structs import replace

from replaycert.daemon.chat.delivery import server_sent
from replaycert.daemon.chat.events import (
    CallDelta,
    ContentDelta,
    Logprob,
    ReasoningDelta,
    ReplyEnded,
    ReplyEvent,
    ReplyOpened,
    WholeReply,
)
from replaycert.daemon.problems import HttpRefusal
from replaycert.daemon.responses.output import (
    CallOutput,
    Incomplete,
    InputDetails,
    ItemStatus,
    MessageOutput,
    ModelResponse,
    OutputDetails,
    OutputItem,
    OutputPart,
    OutputRefusal,
    OutputText,
    ReasoningOutput,
    ReasoningText,
    ResponseFailure,
    ResponseUsage,
)
from replaycert.daemon.responses.request import NAMES_HERE, Asked
from replaycert.wire.v2 import JsonObject

INCOMPLETE = {
    "length": Incomplete("max_output_tokens"),
    "content_filter": Incomplete("content_filter"),
}
"""By the reason that the reply finished."""

ResponseEvent = tuple[str, JsonObject]
"""An event's type and fields. They go on changing, so it is encoded before the next is made."""


class ResponseWriter:
    def __init__(self, asked: Asked) -> None:
        self._asked = asked
        self._numbers = count()
        self._builder: ResponseBuilder | None = None

    def whole(self, replies: Sequence[WholeReply]) -> ModelResponse:
        [reply] = replies
        builder = ResponseBuilder(self._asked, reply.opened)
        for event in *reply.said, reply.ended:
            list(builder.add(event))
        return builder.response

    def streamed(self, choice: int, event: ReplyEvent) -> Iterator[bytes]:
        if isinstance(event, ReplyOpened):
            self._builder = ResponseBuilder(self._asked, event)
        if self._builder is None:
            raise RuntimeError("a reply's first event must open it")
        return self._encoded(self._builder.add(event))

    def failed(self, refusal: HttpRefusal) -> Iterator[bytes]:
        error = refusal.in_chat().error
        # The API's types have these fields, but its client raises only for `error`.
        fields = {"code": error.code, "message": error.message, "param": error.param}
        updates: list[ResponseEvent] = [("error", fields | {"error": error})]
        if self._builder:
            response = self._builder.response
            response.status, response.error = "failed", ResponseFailure(message=error.message)
            updates.append(("response.failed", {"response": response}))
        return self._encoded(updates)

    def _encoded(self, updates: Iterable[ResponseEvent]) -> Iterator[bytes]:
        for kind, fields in updates:
            yield server_sent({"type": kind, "sequence_number": next(self._numbers)} | fields, kind)


class ResponseBuilder:
    """Only the last item is open, and only its last part."""

    def __init__(self, asked: Asked, opened: ReplyOpened) -> None:
        given, chat = asked.given, asked.chat
        self.response = ModelResponse(
            id=opened.run_id,
            created_at=opened.created,
            model=opened.model,
            instructions=given.instructions,
            max_output_tokens=given.max_output_tokens,
            metadata=chat.metadata or {},
            parallel_tool_calls=chat.parallel_tool_calls,
            temperature=chat.temperature,
            top_p=chat.top_p,
            tool_choice=given.tool_choice,
            tools=given.tools,
        )
        self._is_parsed = chat.response_format is not None
        self._item: OutputItem | None = None
        self._part: OutputPart | None = None
        self._content_index = 0
        self._logprobs: list[Logprob] = []
        """They wait for text, since only that can hold them."""

    def add(self, event: ReplyEvent) -> Iterator[ResponseEvent]:
        match event:
            case ReplyOpened():
                yield "response.created", {"response": self.response}
                yield "response.in_progress", {"response": self.response}
            case ReasoningDelta(text):
                yield from self._write(ReasoningText(text))
            case ContentDelta(text, logprobs):
                self._logprobs += logprobs
                if text or isinstance(self._part, OutputText):
                    more, self._logprobs = OutputText(text, self._logprobs), []
                    yield from self._write(more)
            case CallDelta():
                yield from self._call(event)
            case ReplyEnded():
                yield from self._end(event)

    def _write(self, more: OutputPart) -> Iterator[ResponseEvent]:
        if type(self._part) is not type(more):
            yield from self._open_part(type(more)())
        match self._part, more:
            case ReasoningText() as part, ReasoningText(text):
                part.text += text
                yield self._of_part("reasoning_text.delta", delta=text)
            case OutputText() as part, OutputText(text, logprobs):
                part.text += text
                part.logprobs += logprobs
                yield self._of_part("output_text.delta", delta=text, logprobs=logprobs)
            case OutputRefusal() as part, OutputRefusal(text):
                part.refusal += text
                yield self._of_part("refusal.delta", delta=text)

    def _call(self, call: CallDelta) -> Iterator[ResponseEvent]:
        yield from self._close_item("completed")
        item = CallOutput(self._new_id("fc"), call.id, call.name)
        yield self._open_item(item)
        item.arguments = call.arguments
        yield self._of_item("function_call_arguments.delta", delta=call.arguments)
        yield self._of_item("function_call_arguments.done", arguments=call.arguments)
        yield from self._close_item("completed")

    def _end(self, ended: ReplyEnded) -> Iterator[ResponseEvent]:
        response, usage = self.response, ended.usage
        ignored = [NAMES_HERE.get(name, name) for name in ended.provenance.ignored]
        provenance = replace(ended.provenance, ignored=ignored)
        for kind, fields in self._last_updates(ended):
            # On each, so that no client shows a fallback before it can know what that is.
            yield kind, fields | {"replaycert": provenance}
        response.incomplete_details = INCOMPLETE.get(ended.finish_reason)
        response.status = "incomplete" if response.incomplete_details else "completed"
        yield from self._close_item(response.status)
        response.usage = ResponseUsage(
            input_tokens=usage.prompt_tokens,
            input_tokens_details=InputDetails(),
            output_tokens=usage.completion_tokens,
            output_tokens_details=OutputDetails(ended.reasoning_tokens),
            total_tokens=usage.total_tokens,
        )
        response.replaycert = provenance
        yield f"response.{response.status}", {"response": response}

    def _last_updates(self, ended: ReplyEnded) -> Iterator[ResponseEvent]:
        if ended.provenance.appended:
            yield from self._write(OutputText(ended.provenance.appended))
        last = self._last_part(ended)
        if last:
            yield from self._write(last)

    def _last_part(self, ended: ReplyEnded) -> OutputPart | None:
        if ended.refusal:
            return OutputRefusal(ended.refusal)
        if ended.fallback:  # a client parses any text under a format, whatever the status
            return OutputRefusal(ended.fallback) if self._is_parsed else OutputText(ended.fallback)
        has_answer = any(not isinstance(item, ReasoningOutput) for item in self.response.output)
        return OutputText() if ended.finish_reason == "stop" and not has_answer else None

    def _open_item(self, item: OutputItem) -> ResponseEvent:
        self._item = item
        self.response.output.append(item)
        return "response.output_item.added", {"output_index": self._output_index, "item": item}

    def _open_part(self, part: OutputPart) -> Iterator[ResponseEvent]:
        yield from self._close_part()
        item = self._item
        if isinstance(part, ReasoningText) or not isinstance(item, MessageOutput):
            yield from self._close_item("completed")
            if isinstance(part, ReasoningText):
                item = ReasoningOutput(self._new_id("rs"))
            else:
                item = MessageOutput(self._new_id("msg"))
            yield self._open_item(item)
        self._part, self._content_index = part, len(item.content)
        item.content.append(part)
        yield self._of_part("content_part.added", part=part)

    def _close_part(self) -> Iterator[ResponseEvent]:
        part, self._part = self._part, None
        match part:
            case None:
                return
            case ReasoningText(text):
                yield self._of_part("reasoning_text.done", text=text)
            case OutputText(text, logprobs):
                yield self._of_part("output_text.done", text=text, logprobs=logprobs)
            case OutputRefusal(refusal):
                yield self._of_part("refusal.done", refusal=refusal)
        yield self._of_part("content_part.done", part=part)

    def _close_item(self, status: ItemStatus) -> Iterator[ResponseEvent]:
        yield from self._close_part()
        item, self._item = self._item, None
        if item:
            item.status = status
            yield "response.output_item.done", {"output_index": self._output_index, "item": item}

    def _of_item(self, kind: str, **fields: object) -> ResponseEvent:
        place = {"item_id": self.response.output[-1].id, "output_index": self._output_index}
        return f"response.{kind}", place | fields

    def _of_part(self, kind: str, **fields: object) -> ResponseEvent:
        return self._of_item(kind, content_index=self._content_index, **fields)

    def _new_id(self, prefix: str) -> str:
        return f"{prefix}_{self.response.id}_{len(self.response.output)}"

    @property
    def _output_index(self) -> int:
        return len(self.response.output) - 1
