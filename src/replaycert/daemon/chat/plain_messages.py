"""What a model needs to know of tools and its template would leave out, as ordinary messages."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from replaycert.certs.chat import (
    SYSTEM_ROLES,
    Conversation,
    FunctionCall,
    Message,
    ToolCall,
    function_of,
)
from replaycert.daemon.chat.tools import as_json
from replaycert.wire.v2 import JsonObject

LISTING = "You have these tools:"
HOW_TO_CALL = 'To call one, reply with only JSON: {"name": "...", "arguments": {...}}'
HOW_TO_ANSWER = "When you need no tool, or have its result, reply with only JSON of this schema:"
SAMPLE_WITH_TOOLS = Conversation(
    [
        Message("user", "What time is it?"),
        Message(
            "assistant",
            tool_calls=[ToolCall(id="abcdefghi", function=FunctionCall("clock", {"zone": "UTC"}))],
        ),
        Message("tool", "12:00", tool_call_id="abcdefghi"),
    ],
    [{"type": "function", "function": {"name": "clock", "description": "", "parameters": {}}}],
)
SAMPLE_WITH_SYSTEM = Conversation([Message("system", "Be brief."), Message("user", "Hello")])


class TemplateTakes(NamedTuple):
    """Which of the samples the model's chat template prints whole."""

    tools: bool
    system: bool


def in_plain_messages(conversation: Conversation, may_call: bool, has_system: bool) -> Conversation:
    """For a template that would leave tools out: the same, as the text of ordinary messages."""
    messages = list(map(_plain, conversation.messages))
    if conversation.tools:
        lines = [LISTING, *(as_json(function_of(tool)) for tool in conversation.tools)]
        listing = "\n".join([*lines, HOW_TO_CALL] if may_call else lines)
        messages = _instructed(messages, listing, has_system)
    return conversation._replace(messages=messages, tools=())


def with_answer_schema(
    conversation: Conversation, schema: JsonObject, has_system: bool
) -> Conversation:
    """A model that must write JSON, and knows of none but a call's, calls a tool at every turn."""
    instruction = f"{HOW_TO_ANSWER} {as_json(schema)}"
    messages = _instructed(conversation.messages, instruction, has_system)
    return conversation._replace(messages=messages)


def _instructed(messages: Sequence[Message], text: str, has_system: bool) -> list[Message]:
    """After the system message's own text, or if there can be none, before the first message's."""
    first, *rest = messages
    if has_system and first.role not in SYSTEM_ROLES:
        return [Message("system", text), *messages]
    texts = [first.text, text] if first.role in SYSTEM_ROLES else [text, first.text]
    return [replace(first, content="\n\n".join(filter(None, texts))), *rest]


def _plain(message: Message) -> Message:
    if message.role == "tool":
        return Message("user", f"The tool answered: {message.text}")
    if not message.calls:
        return message
    calls = [as_json({"name": c.name, "arguments": c.argument_values}) for c in message.calls]
    return Message(message.role, "\n".join(filter(None, [message.text, *calls])), message.name)
