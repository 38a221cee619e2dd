"""The body of a chat request. A field is honoured, listed as having no effect, or refused."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from replaycert.certs.chat import MAX_MESSAGES, Effort, Message
from replaycert.daemon.problems import BadField
from replaycert.errors import BadInput
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Amount, Label, Limit, Share
from replaycert.wire.v2 import MAX_TOOLS, JsonObject
from replaycert.wire.v3 import (
    MAX_TOP_LOGPROBS,
    Penalty,
    RepetitionPenalty,
    SamplingSeed,
    Temperature,
)

T = TypeVar("T")

MAX_CHOICES = 16
WITHOUT_EFFECT = frozenset(
    {
        # Hints, and a provider's own bookkeeping.
        *("prediction", "verbosity"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        *("safety_identifier", "service_tier", "store", "user"),
        # The same, of vLLM and llama.cpp.
        *("cache_prompt", "guided_decoding_backend", "mm_processor_kwargs", "priority"),
        "spaces_between_special_tokens",
    }
)
NOT_HONOURED: dict[str, tuple[object, str]] = {
    "logit_bias": ({}, "nothing is added to the logits. To ban a word, use `bad_words`"),
    "modalities": (["text"], "a reply is text"),
    "audio": (None, "a reply is text"),
    "functions": ([], "give them as `tools`"),
    "function_call": (None, "use `tool_choice`"),
    "web_search_options": (None, "nothing is searched"),
    "never": (None, "this route bans whole words, as `bad_words`. A policy may hold `never`"),
    "never_words": (None, "on this route it is `bad_words`"),
    "never_patterns": (None, "this route bans whole words, as `bad_words`. A policy may hold it"),
    "allow": (None, "a policy may hold it, and a request cannot loosen that"),
    "moderation": (None, "there is no moderation model. The operator can give a policy"),
    # vLLM's own.
    "add_special_tokens": (False, "the chat template alone lays out the prompt"),
    "allowed_token_ids": (None, "no token is masked. Give a form in `structured_outputs`"),
    "best_of": (1, "each reply that is drawn is released. Use `n`"),
    "cache_salt": (None, "all of a daemon's clients share its prefix cache"),
    "chat_template": (None, "the model's own template is used"),
    "documents": ([], "put them in a message"),
    "echo": (False, "only certified text is sent"),
    "guided_grammar": (None, "a form is a choice, a regex or a JSON schema"),
    "guided_whitespace_pattern": (None, "the model chooses its own white space"),
    "ignore_eos": (False, "a reply ends where the model ends it"),
    "include_reasoning": (True, "all that is released is sent"),
    "include_stop_str_in_output": (False, "the text is certified without its stop string"),
    "length_penalty": (1, "there is no beam search"),
    "min_tokens": (0, "a reply ends where the model ends it"),
    "prompt_logprobs": (None, "only the reply has logprobs"),
    "return_token_ids": (False, "GET /v1/runs/ID gives them"),
    "return_tokens_as_token_ids": (False, "GET /v1/runs/ID gives the ids"),
    "skip_special_tokens": (True, "a reply's text never holds its end token"),
    "stop_token_ids": ([], "give their text as `stop`"),
    "truncate_prompt_tokens": (None, "the model is given all of a prompt"),
    "use_beam_search": (False, "there is no beam search"),
}
"""For each, the value that asks for nothing, and why any other is refused."""
OUTPUTS_NOT_HONOURED = {
    "disable_additional_properties": "say so in the schema, by `additionalProperties`",
    "disable_any_whitespace": "the model chooses its own white space",
    "whitespace_pattern": "the model chooses its own white space",
    "grammar": "a form is a choice, a regex or a JSON schema",
    "structural_tag": "a form is a choice, a regex or a JSON schema",
}
"""vLLM's other keys of `structured_outputs`. Each is refused unless it is empty or false."""
WHOLE_NUMBERS = {
    *("max_tokens", "max_completion_tokens", "max_output_tokens"),
    *("n", "seed", "top_k", "top_logprobs"),
}
"""As in vLLM, 40.0 is 40. A slider or a spreadsheet gives that."""
PLACE = re.compile(r" - at (?:`key` in )?`\$\.?(.*)`$")
KEY_AT_FAULT = re.compile(r"Object (?:missing required|contains unknown) field `(.*)`$", re.DOTALL)
"""These two read msgspec's errors, which have only a message."""
ONLY_IN_SAMPLING = {"top_p": (1,), "top_k": (0, -1), "min_p": (0,), "seed": (None,)}
"""For each, the values that ask for nothing."""
UNSET_BY_MINUS_ONE = "max_tokens", "max_completion_tokens", "seed"
"""As in llama.cpp."""
ECHOED = "annotations", "parsed", "parsed_arguments", "index", "provider_specific_fields"
"""What client libraries add to a reply, and so send back in the next turn."""


def converted(fields: object, kind: type[T]) -> T:
    """What is wrong with a type or a range is told as a fault of that field."""
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        why = PLACE.sub("", str(error))
        found = PLACE.search(str(error)), KEY_AT_FAULT.match(why)
        field = ".".join(each[1] for each in found if each and each[1]).replace("[...]", "")
        if not field:
            raise BadInput(why) from error
        raise BadField(field, f"is not valid: {why}") from error


def as_meant(body: JsonObject) -> JsonObject:
    """Without the fields that are null, and with whole numbers as integers."""
    fields = _without_nulls(body)
    for name in WHOLE_NUMBERS & fields.keys():
        if isinstance(fields[name], float) and fields[name].is_integer():
            fields[name] = int(fields[name])
    return fields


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
    json_object: bool | None = None
    disable_fallback: bool | None = None
    """There is no other back end to fall back on."""


class FunctionName(Record, frozen=True):
    name: Label


class NamedTool(Record, frozen=True):
    type: Literal["function"]
    function: FunctionName


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None


class ChatRequest(Struct, frozen=True, kw_only=True):
    """As in the OpenAI API, and vLLM's. With no `temperature`, decoding is greedy."""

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
    seed: SamplingSeed | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    """The choices share a seed. A retry may change this, and gets the same first choices."""
    logprobs: bool = False
    """Of each released token. An end token has none, nor has one that holds any of a stop."""
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_choice: list[str] | None = None
    guided_regex: str | None = None
    guided_json: JsonObject | str | None = None
    bad_words: tuple[str, ...] = ()
    tools: Annotated[tuple[JsonObject, ...], Meta(max_length=MAX_TOOLS)] = ()
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    max_energy: Limit | None = None
    max_push: Amount | None = None
    chat_template_kwargs: JsonObject | None = None
    reasoning_effort: Effort | None = None
    """Any but `none` asks the model to think. How long it does so is its own choice."""
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    metadata: dict[str, Label] | None = None
    """Its key `id` becomes the cell's, by which the log can be searched."""
    request_id: Label | None = None
    """The same, if `metadata` has none."""
    deadline: Annotated[float, Meta(gt=0, description="Seconds from arrival.")] | None = None

    @property
    def stops(self) -> list[str]:
        given = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [each for each in given if each]

    @property
    def unused_sampling(self) -> list[str]:
        """The fields that ask for something, and do nothing without a temperature."""
        if self.temperature:
            return []
        return [name for name, off in ONLY_IN_SAMPLING.items() if getattr(self, name) not in off]


def read_request(body: JsonObject) -> tuple[ChatRequest, list[str]]:
    """The request, and the names of its fields that have no effect."""
    fields = as_meant(body)
    for name in UNSET_BY_MINUS_ONE:
        if fields.get(name) == -1:
            del fields[name]
    for name, value in fields.items():
        if name in NOT_HONOURED:
            harmless, why = NOT_HONOURED[name]
            if value != harmless:
                raise BadField(name, f"cannot be honoured: {why}")
        elif name not in WITHOUT_EFFECT and name not in ChatRequest.__struct_fields__:
            raise BadField(name, "is not a field that this server knows")
    if isinstance(fields.get("messages"), list):
        fields["messages"] = [_as_written(message) for message in fields["messages"]]
    if isinstance(fields.get("structured_outputs"), dict):
        fields["structured_outputs"] = _honoured_outputs(fields["structured_outputs"])
    request = converted(fields, ChatRequest)
    ignored = [name for name in fields if name in WITHOUT_EFFECT]
    for name, value in fields.get("stream_options", {}).items():
        if value and name not in StreamOptions.__struct_fields__:
            ignored.append(f"stream_options.{name[:100]}")
    return request, ignored


def _honoured_outputs(given: JsonObject) -> JsonObject:
    for name, why in OUTPUTS_NOT_HONOURED.items():
        if given.get(name):
            raise BadField(f"structured_outputs.{name}", f"cannot be honoured: {why}")
    return {name: value for name, value in given.items() if name not in OUTPUTS_NOT_HONOURED}


def _as_written(message: Any) -> Any:
    """A message without what came back with it. An earlier refusal is that turn's text."""
    if not isinstance(message, dict):
        return message
    fields = _without_echoes(message)
    refusal = fields.pop("refusal", None)
    if refusal and not fields.get("content"):
        fields["content"] = refusal
    if "reasoning" in fields:  # vLLM's later name
        fields.setdefault("reasoning_content", fields.pop("reasoning"))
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
