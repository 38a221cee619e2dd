"""A chat request's messages, as a template can be given them."""

from msgspec.structs import replace

from replaycert.certs.chat import Message, ToolCall
from replaycert.daemon.chat.request import ChatRequest
from replaycert.daemon.problems import BadField
from replaycert.errors import BadInput

INVALID_JSON = "invalid_json"
"""The one argument of an earlier call whose own were not an object. Templates take no other."""


def messages_of(request: ChatRequest) -> list[Message]:
    messages = list(map(_repaired, request.messages))
    continues, opens = request.continue_final_message, request.add_generation_prompt
    ends_with_reply = messages[-1].role == "assistant"
    if continues and opens:
        raise BadField("continue_final_message", "cannot go with `add_generation_prompt`")
    if continues and not ends_with_reply:
        raise BadField("continue_final_message", "needs the last message to be the assistant's")
    if opens is False and not continues:
        raise BadField("add_generation_prompt", "can be false only with `continue_final_message`")
    if ends_with_reply and (opens or continues is False) and not messages[-1].tool_calls:
        messages.append(Message("assistant", ""))  # a new turn, with nothing begun
    return messages


def _repaired(message: Message) -> Message:
    """An agent sends back turns that were empty or cut off."""
    if message.tool_calls:
        return replace(message, tool_calls=list(map(_repaired_call, message.tool_calls)))
    if message.content is None and message.role in ("assistant", "tool"):
        return replace(message, content="")
    return message


def _repaired_call(call: ToolCall) -> ToolCall:
    try:
        _ = call.function.argument_values
    except BadInput:
        arguments = {INVALID_JSON: call.function.arguments}
        return replace(call, function=replace(call.function, arguments=arguments))
    return call
