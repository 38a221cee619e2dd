"""A response and its items, in the OpenAI API's shapes."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from replaycert.daemon.chat.events import Logprob, Provenance
from replaycert.wire.v2 import JsonObject

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputText(Struct, tag="output_text"):
    text: str = ""
    logprobs: list[Logprob] = []
    annotations: tuple[()] = ()


class OutputRefusal(Struct, tag="refusal"):
    refusal: str = ""


class ReasoningText(Struct, tag="reasoning_text"):
    text: str = ""


OutputPart = OutputText | OutputRefusal | ReasoningText


class MessageOutput(Struct, tag="message"):
    id: str
    content: list[OutputPart] = []
    role: Literal["assistant"] = "assistant"
    status: ItemStatus = "in_progress"


class ReasoningOutput(Struct, tag="reasoning"):
    id: str
    content: list[OutputPart] = []
    summary: tuple[()] = ()
    status: ItemStatus = "in_progress"


class CallOutput(Struct, tag="function_call"):
    id: str
    call_id: str
    name: str
    arguments: str = ""
    status: ItemStatus = "in_progress"


OutputItem = MessageOutput | ReasoningOutput | CallOutput


class InputDetails(Struct):
    """Clients require these. They are not counted, so that no client learns what another sent."""

    cached_tokens: int = 0
    cache_write_tokens: int = 0


class OutputDetails(Struct):
    reasoning_tokens: int


class ResponseUsage(Struct, kw_only=True):
    input_tokens: int
    input_tokens_details: InputDetails
    output_tokens: int
    output_tokens_details: OutputDetails
    total_tokens: int


class Incomplete(Struct):
    reason: Literal["max_output_tokens", "content_filter"]


class ResponseFailure(Struct, kw_only=True):
    code: Literal["server_error"] = "server_error"
    message: str


class ModelResponse(Struct, kw_only=True):
    id: str
    """The run's."""
    object: Literal["response"] = "response"
    created_at: int
    model: str
    status: ItemStatus | Literal["failed"] = "in_progress"
    output: list[OutputItem] = []
    incomplete_details: Incomplete | None = None
    error: ResponseFailure | None = None
    usage: ResponseUsage | None = None
    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, str]
    parallel_tool_calls: bool
    temperature: float
    top_p: float
    tool_choice: str | JsonObject
    tools: tuple[JsonObject, ...]
    store: bool = False
    replaycert: Provenance | UnsetType = UNSET
