"""The body of a chat request. A field is honoured, listed as having no effect, or refused."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from replaycert.certs.chat import MAX_MESSAGES, Message
from replaycert.errors import BadInput
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Amount, Label, Limit, Share
from replaycert.wire.v2 import MAX_TOOLS, JsonObject
from replaycert.wire.v3 import MAX_TOP_LOGPROBS, Penalty, RepetitionPenalty, Seed, Temperature

MAX_CHOICES = 16
WITHOUT_EFFECT = frozenset(
    {
        # Decoding is greedy.
        *("temperature", "top_p", "top_k", "min_p", "seed"),
        *("frequency_penalty", "presence_penalty", "repetition_penalty"),
        # Hints, and a provider's own bookkeeping.
        *("parallel_tool_calls", "prediction", "reasoning_effort", "verbosity"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        *("safety_identifier", "service_tier", "store", "user"),
    }
)
NOT_HONOURED: dict[str, tuple[object, str]] = {
    "n": (1, "decoding is greedy, so there is one reply"),
    "logprobs": (False, "only the reply is released"),
    "top_logprobs": (0, "only the reply is released"),
    "logit_bias": ({}, "nothing is added to the logits. To ban a word, use `bad_words`"),
    "modalities": (["text"], "a reply is text"),
    "audio": (None, "a reply is text"),
    "functions": ([], "give them as `tools`"),
    "function_call": (None, "use `tool_choice`"),
    "web_search_options": (None, "nothing is searched"),
    "never": (None, "this route bans whole words, as `bad_words`. A policy may hold `never`"),
    "never_words": (None, "on this route it is `bad_words`"),
    "moderation": (None, "there is no moderation model. The operator can give a policy"),
}
"""For each, the value that asks for nothing, and why any other is refused."""
ECHOED = "annotations", "parsed", "parsed_arguments", "index", "provider_specific_fields"
"""What client libraries add to a reply, and so send back in the next turn."""


class BadField(BadInput):
    def __init__(self, field: str, why: str) -> None:
        self.field, self.why = field[:100], why
        super().__init__(f"`{self.field}` {why}")


class NamedSchema(Record, frozen=True):
    schema: JsonObject
    name: str = ""
    description: str | None = None
    strict: bool | None = None
    """A schema is always kept strictly."""


class ResponseFormat(Record, frozen=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Record, frozen=True):
    """As in vLLM."""

    choice: list[str] | None = None
    regex: str | None = None
    json: JsonObject | str | None = None


class FunctionName(Record, frozen=True):
    name: Label


class NamedTool(Record, frozen=True):
    type: Literal["function"]
    function: FunctionName


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None


class ChatRequest(Struct, frozen=True, kw_only=True):
    """As in the OpenAI API. Sampling fields are accepted too, and have no effect."""

    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    model: str | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    stop: str | list[str] | None = None
    temperature: Temperature = 0.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] = 0
    min_p: Share = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    seed: Seed | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    bad_words: tuple[str, ...] = ()
    tools: Annotated[tuple[JsonObject, ...], Meta(max_length=MAX_TOOLS)] = ()
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    max_energy: Limit | None = None
    max_push: Amount | None = None
    chat_template_kwargs: JsonObject | None = None
    metadata: dict[str, Label] | None = None
    """Its key `id` becomes the cell's, by which the log can be searched."""
    deadline: Annotated[float, Meta(gt=0, description="Seconds from arrival.")] | None = None


def read_request(body: JsonObject) -> tuple[ChatRequest, list[str]]:
    """The request, and the names of its fields that have no effect."""
    fields = _without_nulls(body)
    for name, value in fields.items():
        if name in NOT_HONOURED:
            harmless, why = NOT_HONOURED[name]
            if value != harmless:
                raise BadField(name, f"cannot be honoured: {why}")
        elif name not in WITHOUT_EFFECT and name not in ChatRequest.__struct_fields__:
            raise BadField(name, "is not a field that this server knows")
    if isinstance(fields.get("messages"), list):
        fields["messages"] = [_as_written(message) for message in fields["messages"]]
    try:
        request = msgspec.convert(fields, ChatRequest)
    except msgspec.ValidationError as error:
        raise BadInput(str(error)) from error
    return request, [name for name in fields if name in WITHOUT_EFFECT]


def _as_written(message: Any) -> Any:
    """A message without what came back with it. An earlier refusal is that turn's text."""
    if not isinstance(message, dict):
        return message
    fields = _without_echoes(message)
    refusal = fields.pop("refusal", None)
    if refusal and not fields.get("content"):
        fields["content"] = refusal
    if isinstance(fields.get("tool_calls"), list):
        fields["tool_calls"] = [_call_as_written(call) for call in fields["tool_calls"]] or None
    return fields


def _call_as_written(call: Any) -> Any:
    if not (isinstance(call, dict) and isinstance(call.get("function"), dict)):
        return call
    return _without_echoes(call) | {"function": _without_echoes(call["function"])}


def _without_echoes(fields: JsonObject) -> JsonObject:
    return {name: value for name, value in _without_nulls(fields).items() if name not in ECHOED}


def _without_nulls(fields: JsonObject) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}
