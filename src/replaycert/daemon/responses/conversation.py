"""A request's input items, as the messages of a chat request."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from replaycert.daemon.problems import BadField
from replaycert.wire.v1 import Label
from replaycert.wire.v2 import JsonObject

TEXT_PARTS = "input_text", "output_text", "reasoning_text", "summary_text", "text"

InputContent = str | list[JsonObject]


class MessageInput(Struct, tag="message"):
    """Its `type` may be left out."""

    role: Label
    content: InputContent | None


class CallInput(Struct, tag="function_call"):
    call_id: Label
    name: Label
    arguments: str


class ResultInput(Struct, tag="function_call_output"):
    call_id: Label
    output: InputContent


class ReasoningInput(Struct, tag="reasoning"):
    content: list[JsonObject] | None = None
    summary: list[JsonObject] | None = None


InputItem = MessageInput | CallInput | ResultInput | ReasoningInput
ITEM_TYPES = "message", "function_call", "function_call_output", "reasoning"


def with_type(item: Any) -> Any:
    """Refuses by name an item that cannot be used."""
    if not isinstance(item, dict):
        return item
    is_reference = "id" in item and "role" not in item
    kind = item.get("type") or ("item_reference" if is_reference else "message")
    if kind == "item_reference":
        advice = "Send the item itself, as clients do when `store` is false"
        raise BadField("input", f"holds an `item_reference`, but no item is stored. {advice}")
    if kind not in ITEM_TYPES:
        known = ", ".join(ITEM_TYPES)
        raise BadField("input", f"holds an item of the type {kind!r}; the types here are {known}")
    return item | {"type": kind}


def messages_of(items: Sequence[InputItem]) -> list[JsonObject]:
    """The items of one turn of the assistant are one message, as a template expects."""
    messages: list[JsonObject] = []
    for item in items:
        match item:
            case MessageInput("assistant", content):
                _add_text(_turn(messages), "content", _text(content or ""))
            case MessageInput(role, content):
                text = None if content is None else _text(content)
                messages.append({"role": role, "content": text})
            case CallInput(call_id, name, arguments):
                call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
                _turn(messages).setdefault("tool_calls", []).append(call)
            case ResultInput(call_id, output):
                messages.append({"role": "tool", "tool_call_id": call_id, "content": _text(output)})
            case ReasoningInput(content, summary):
                reasoning = _text(content or summary or "")
                if reasoning:
                    _add_text(_turn(messages), "reasoning_content", reasoning)
    return messages


def _turn(messages: list[JsonObject]) -> JsonObject:
    """The assistant's message at their end, which is added if there is none."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _add_text(message: JsonObject, key: str, text: str) -> None:
    message[key] = f"{message[key]}\n{text}" if message.get(key) else text


def _text(parts: InputContent) -> str:
    return parts if isinstance(parts, str) else "\n".join(map(_text_of_part, parts))


def _text_of_part(part: JsonObject) -> str:
    kind = part.get("type")
    if kind not in (*TEXT_PARTS, "refusal"):
        raise BadField("input", f"holds a part of the type {kind!r}; only text can be used")
    key = "refusal" if kind == "refusal" else "text"
    text = part.get(key)
    if not isinstance(text, str):
        raise BadField("input", f"holds a part of the type {kind!r} that lacks its `{key}`")
    return text
