"""A conversation, in the shape of the OpenAI API: messages, tools and a template's settings."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta
from msgspec.structs import force_setattr

from replaycert.errors import BadInput
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Label
from replaycert.wire.v2 import MAX_TOOLS, JsonObject, require_json

MAX_MESSAGES = 1000
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
SYSTEM_ROLES = "system", "developer"
API_ROLES = *SYSTEM_ROLES, "user", "assistant", "tool", "function"
RESERVED_KWARGS = frozenset(
    {
        # What a template is given, by us or by transformers.
        "add_generation_prompt",
        "clock",
        "dict",
        "documents",
        "messages",
        "namespace",
        "raise_exception",
        "range",
        "strftime_now",
        "tools",
        # What tells transformers how to render.
        "chat_template",
        "continue_final_message",
        "conversation",
        "conversations",
        "max_length",
        "padding",
        "return_assistant_tokens_mask",
        "return_dict",
        "return_tensors",
        "sanitize_control_tokens",
        "self",
        "tokenize",
        "tokenizer_kwargs",
        "truncation",
    }
)


class FunctionCall(Record, frozen=True):
    name: Label
    arguments: str | JsonObject = ""
    """A JSON object, or the text of one."""

    @property
    def argument_values(self) -> JsonObject:
        if not isinstance(self.arguments, str):
            return self.arguments
        try:
            return msgspec.json.decode(self.arguments.strip() or "{}", type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            what = f"the arguments of the call to {self.name!r}"
            raise BadInput(f"{what} are not a JSON object: {error}") from error


class ToolCall(Record, frozen=True, kw_only=True):
    id: Label | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Record, frozen=True):
    """`content` may be a list of text parts. They are joined at once, a line to a part."""

    role: Label
    content: str | list[JsonObject] | None = None
    name: Label | None = None
    tool_calls: Annotated[Sequence[ToolCall], Meta(max_length=MAX_TOOLS)] | None = None
    tool_call_id: Label | None = None
    reasoning_content: str | None = None
    """What the model thought before this reply. A template may leave it out."""

    def __post_init__(self) -> None:
        if isinstance(self.content, list):
            force_setattr(self, "content", "\n".join(map(_text_of_part, self.content)))

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else ""

    @property
    def calls(self) -> list[FunctionCall]:
        return [call.function for call in self.tool_calls or ()]

    def texts(self) -> Iterator[str]:
        """Everything in it that a template may print."""
        yield from (self.role, self.text, self.name or "", self.tool_call_id or "")
        yield self.reasoning_content or ""
        for call in self.tool_calls or ():
            yield from (call.id or "", call.function.name)
            yield from _texts_in(call.function.argument_values)


class Conversation(NamedTuple):
    """All that a chat template is given. It needs no target."""

    messages: Sequence[Message]
    tools: Sequence[JsonObject] = ()
    template_kwargs: JsonObject | None = None

    def check(self) -> None:
        """Refuse what no template could be given."""
        for number, message in enumerate(self.messages, start=1):
            _check_message(message, f"message {number}")
        for number, tool in enumerate(self.tools, start=1):
            _check_json(tool, f"tool {number}")
            if not isinstance(function_of(tool).get("name"), str):
                raise BadInput(f"tool {number} is not a function with a `name`")
        _check_json(self.template_kwargs or {}, "`chat_template_kwargs`")
        for key in self.template_kwargs or ():
            if key in RESERVED_KWARGS or key.endswith("_token"):
                raise BadInput(f"`chat_template_kwargs` may not set `{key}`, which is reserved")

    @property
    def characters(self) -> int:
        """The length of the messages' text, and of the rest as JSON."""
        rest = [*self.tools, self.template_kwargs, *(m.tool_calls for m in self.messages)]
        texts = [msgspec.json.encode(value).decode() for value in rest if value]
        texts += [message.reasoning_content or "" for message in self.messages]
        return sum(map(len, [*texts, *(message.text for message in self.messages)]))

    def texts(self) -> Iterator[tuple[str, str]]:
        """Each text that the user wrote, after the name of its place."""
        for number, message in enumerate(self.messages, start=1):
            yield from ((f"message {number}", text) for text in message.texts())
        for number, tool in enumerate(self.tools, start=1):
            yield from ((f"tool {number}", text) for text in _texts_in(tool))
        yield from (("`chat_template_kwargs`", text) for text in _texts_in(self.template_kwargs))


def function_of(tool: JsonObject) -> JsonObject:
    """A tool is a function's schema, bare or under the key `function`."""
    function = tool.get("function")
    return function if isinstance(function, dict) else tool


def _text_of_part(part: JsonObject) -> str:
    kind, text = part.get("type"), part.get("text")
    if kind != "text":
        raise BadInput(f"a content part of the type {kind!r} cannot be used; only text can")
    if not isinstance(text, str):
        raise BadInput("a text part needs its `text`")
    return text


def _check_message(message: Message, place: str) -> None:
    if message.content is None and not message.tool_calls:
        raise BadInput(f"{place} has neither `content` nor `tool_calls`")
    if message.tool_calls and message.role != "assistant":
        raise BadInput(f"{place} has `tool_calls`, and only an assistant's message may")
    if message.reasoning_content and message.role != "assistant":
        raise BadInput(f"{place} has `reasoning_content`, and only an assistant's message may")
    for call in message.calls:
        _check_json(call.argument_values, f"the arguments in {place}")


def _check_json(value: JsonObject, place: str) -> None:
    try:
        require_json(value)
    except ValueError as error:
        raise BadInput(f"{place}: {error}") from error


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts_in([*value, *value.values()])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts_in(item)
