"""Tools and their calls as ordinary messages, for a chat template that would leave them out."""

from typing import NamedTuple

from replaycert.certs.chat import (
    SYSTEM_ROLES,
    Conversation,
    FunctionCall,
    Message,
    ToolCall,
    function_of,
)
from replaycert.daemon.chat.tools import as_json

LISTING = "You have these tools:"
HOW_TO_CALL = 'To call one, reply with only JSON: {"name": "...", "arguments": {...}}'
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
    first, *rest = map(_plain, conversation.messages)
    if conversation.tools:
        if has_system and first.role not in SYSTEM_ROLES:
            first, rest = Message("system", ""), [first, *rest]
        lines = [LISTING, *(as_json(function_of(tool)) for tool in conversation.tools)]
        listing = "\n".join([*lines, HOW_TO_CALL] if may_call else lines)
        texts = [first.text, listing] if first.role in SYSTEM_ROLES else [listing, first.text]
        first = Message(first.role, "\n\n".join(filter(None, texts)), first.name)
    return conversation._replace(messages=[first, *rest], tools=())


def _plain(message: Message) -> Message:
    if message.role == "tool":
        return Message("user", f"The tool answered: {message.text}")
    if not message.calls:
        return message
    calls = [as_json({"name": c.name, "arguments": c.argument_values}) for c in message.calls]
    return Message(message.role, "\n".join(filter(None, [message.text, *calls])), message.name)
