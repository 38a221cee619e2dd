"""The body of a request for a response, and the chat request that it stands for."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from replaycert.daemon.chat.request import ChatRequest, as_meant, converted, read_request
from replaycert.daemon.problems import BadField
from replaycert.daemon.responses.conversation import (
    InputItem,
    MessageInput,
    messages_of,
    with_type,
)
from replaycert.wire.encoding import Record
from replaycert.wire.v2 import MAX_TOOLS, JsonObject

NO_STATE = "no conversation is stored. Send all of it as `input`"
NOT_HONOURED = {
    "previous_response_id": NO_STATE,
    "conversation": NO_STATE,
    "context_management": NO_STATE,
    "prompt": "no prompt is stored. Give its text as `instructions`",
    "background": "no response is stored to be fetched later",
    "n": "a response is one reply",
    # Chat's names for what has another here.
    "messages": "on this route it is `input`",
    "max_tokens": "on this route it is `max_output_tokens`",
    "max_completion_tokens": "on this route it is `max_output_tokens`",
    "response_format": "on this route it is `text.format`",
    "reasoning_effort": "on this route it is `reasoning.effort`",
    "verbosity": "on this route it is `text.verbosity`",
    "logprobs": "on this route it is asked for in `include`",
}
"""Each is refused unless it is empty or false."""
ASKING_FOR_NOTHING = {"max_output_tokens": -1, "n": 1}
WITHOUT_EFFECT = "client_metadata", "max_tool_calls", "stream_options", "truncation"
NAMES_HERE = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "verbosity": "text.verbosity",
    "logprobs": "include",
}
"""By a chat request's names."""
LOGPROBS = "message.output_text.logprobs"
FUNCTION_KEYS = "name", "description", "parameters"


class TextFormat(Record, frozen=True):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: JsonObject | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    """A schema is always kept strictly."""


class TextOptions(Record, frozen=True):
    format: TextFormat | None = None
    verbosity: str | None = None


class ResponseRequest(Struct, frozen=True, kw_only=True):
    """As in the OpenAI API. Any other field, such as `stream` or `temperature`, is as in chat."""

    input: str | Annotated[list[InputItem], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    text: TextOptions = TextOptions()
    tools: Annotated[tuple[JsonObject, ...], Meta(max_length=MAX_TOOLS)] = ()
    tool_choice: Literal["none", "auto", "required"] | JsonObject = "auto"
    reasoning: JsonObject = {}
    include: tuple[str, ...] = ()


class Asked(NamedTuple):
    given: ResponseRequest
    chat: ChatRequest
    ignored: list[str]
    """The fields that have no effect."""


def read_response_request(body: JsonObject) -> Asked:
    fields = as_meant(body)
    for name, value in ASKING_FOR_NOTHING.items():
        if fields.get(name) == value:
            del fields[name]
    for name, why in NOT_HONOURED.items():
        if fields.pop(name, None):
            raise BadField(name, f"cannot be honoured: {why}")
    if isinstance(fields.get("input"), list):
        fields["input"] = list(map(with_type, fields["input"]))
    given = converted(fields, ResponseRequest)
    own = *ResponseRequest.__struct_fields__, *WITHOUT_EFFECT
    shared = {name: value for name, value in fields.items() if name not in own}
    wants_logprobs = LOGPROBS in given.include or bool(shared.get("top_logprobs"))
    with names_of_this_route():
        chat, ignored = read_request(shared | _in_chat(given) | {"logprobs": wants_logprobs})
    ignored += [name for name in fields if name in WITHOUT_EFFECT]
    ignored += [
        f"reasoning.{key}" for key, value in given.reasoning.items() if value and key != "effort"
    ]
    if set(given.include) - {LOGPROBS}:
        ignored.append("include")
    return Asked(given, chat, ignored)


@contextmanager
def names_of_this_route() -> Iterator[None]:
    """A field that the chat request is refused for is named as the client gave it."""
    try:
        yield
    except BadField as error:
        outermost = re.split(r"[.\[]", error.field)[0]  # the places within it differ here
        why = re.sub(r"`(\w+)`", lambda name: f"`{NAMES_HERE.get(name[1], name[1])}`", error.why)
        raise BadField(NAMES_HERE.get(outermost, error.field), why) from error


def _in_chat(given: ResponseRequest) -> JsonObject:
    items = [MessageInput("user", given.input)] if isinstance(given.input, str) else given.input
    system = [MessageInput("system", given.instructions)] if given.instructions else []
    functions, choice = _offered(list(map(_function, given.tools)), given.tool_choice)
    return {
        "messages": messages_of([*system, *items]),
        "max_tokens": given.max_output_tokens,
        "response_format": _response_format(given.text.format),
        "verbosity": given.text.verbosity,
        "reasoning_effort": given.reasoning.get("effort"),
        "tools": [{"type": "function", "function": each} for each in functions],
        "tool_choice": choice,
    }


def _response_format(wanted: TextFormat | None) -> JsonObject | None:
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return {"type": wanted.type}
    if wanted.schema is None:
        raise BadField("text.format", "of the type `json_schema` needs its `schema`")
    return {"type": wanted.type, "json_schema": {"schema": wanted.schema}}


def _function(tool: JsonObject, field: str = "tools") -> JsonObject:
    kind = tool.get("type")
    if kind != "function":
        raise BadField(field, f"has the type {kind!r}. Only a `function` can be used here")
    if not isinstance(tool.get("name"), str):
        raise BadField(field, "has a function with no `name` beside its `type`")
    return {key: tool[key] for key in FUNCTION_KEYS if tool.get(key) is not None}


def _offered(
    functions: list[JsonObject], choice: str | JsonObject
) -> tuple[list[JsonObject], object]:
    """The functions to show the model, and chat's `tool_choice`."""
    if isinstance(choice, str):
        return functions, choice
    if choice.get("type") != "allowed_tools":
        name = _function(choice, "tool_choice")["name"]
        return functions, {"type": "function", "function": {"name": name}}
    try:
        allowed = msgspec.convert(choice.get("tools"), list[JsonObject])
    except msgspec.ValidationError as error:
        raise BadField("tool_choice", f"needs a list of `tools`: {error}") from error
    names = {_function(each, "tool_choice")["name"] for each in allowed}
    return [each for each in functions if each["name"] in names], choice.get("mode")
