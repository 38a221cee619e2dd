"""Showing that a template prints all that it is given.

Finding a message's text in the prompt shows nothing, since "yes" may be there by chance. So the
template is run again on a copy, in which each piece carries markers that are nowhere else.
"""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from replaycert.certs.chat import Conversation, Message, ToolCall, function_of
from replaycert.errors import BadInput
from replaycert.model.text.reasoning_blocks import split_reasoning
from replaycert.wire.encoding import digest, encode
from replaycert.wire.v2 import JsonObject

COMMAND = re.compile(r"/(no_?think|think|system_override)\b")
"""Words in a message that some templates obey, and leave out."""


class _MarkedText(NamedTuple):
    place: str
    marker: str
    text: str
    """What must stand between two of the marker. If it is empty, one marker will do."""


class MarkedConversation:
    def __init__(self, conversation: Conversation) -> None:
        self._stem = "m" + digest("inputs", encode(conversation)).hex()[:16]
        self._pieces: list[_MarkedText] = []
        self.reply = f"{self._stem}reply"
        """A marker to stand for the model's reply."""
        self.messages = [
            self._message(message, f"message {number} ({message.role!r})")
            for number, message in enumerate(conversation.messages, start=1)
        ]
        self.tools = [
            self._tool(tool, f"the tool {function_of(tool)['name']!r}")
            for tool in conversation.tools
        ]

    def check(self, rendered: str) -> None:
        for piece in self._pieces:
            if piece.marker not in rendered:
                raise BadInput(f"the model's chat template leaves out {piece.place}")
            if piece.text and not _is_whole(piece.text, rendered.split(piece.marker)[1:-1]):
                raise BadInput(f"the model's chat template leaves out part of {piece.place}")

    def _marker(self, place: str, text: str = "") -> str:
        marker = f"{self._stem}n{len(self._pieces)}x"
        self._pieces.append(_MarkedText(place, marker, text))
        return marker

    def _message(self, message: Message, place: str) -> Message:
        # Models are trained to see no reasoning in earlier turns, so a template may drop it.
        is_models = message.role == "assistant"
        reasoning, text = split_reasoning(message.text) if is_models else ("", message.text)
        if text.strip():
            marker = self._marker(place, text)
            message = replace(message, content=f"{reasoning}{marker}{text}{marker}")
        if message.name and message.role != "tool":  # a tool's name only repeats its call's
            message = replace(message, name=message.name + self._marker(f"the `name` of {place}"))
        calls = [self._call(call, place) for call in message.tool_calls or ()]
        return replace(message, tool_calls=calls)

    def _call(self, call: ToolCall, message: str) -> ToolCall:
        place = f"the call to {call.function.name!r} in {message}"
        name, arguments = call.function.name + self._marker(place), call.function.argument_values
        if arguments:
            marker = self._marker(f"the arguments of {place}")
            arguments = arguments | {marker: marker}
        return replace(call, function=replace(call.function, name=name, arguments=arguments))

    def _tool(self, tool: JsonObject, place: str) -> JsonObject:
        function = function_of(tool)
        marked = function | {"name": function["name"] + self._marker(place)}
        return marked if function is tool else tool | {"function": marked}


def _is_whole(text: str, printings: Sequence[str]) -> bool:
    """A template may change white space, and may quote or escape the text as JSON."""
    wanted = "".join(COMMAND.sub("", text).split())
    spellings = wanted, json.dumps(wanted)[1:-1]
    return any(_is_within(each, printed) for printed in printings for each in spellings)


def _is_within(wanted: str, printed: str) -> bool:
    """Whether each character is there, in order."""
    remaining = iter(printed)
    return all(character in remaining for character in wanted)
