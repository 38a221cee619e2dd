"""What a model needs to know and its template would leave out, as ordinary messages."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from replaycert.certs.chat import (
    SYSTEM_ROLES,
    Conversation,
    Message,
    function_of,
)
from replaycert.daemon.chat.call_format import call_format
from replaycert.daemon.chat.outline import ANY, outline
from replaycert.daemon.chat.tools import as_json
from replaycert.rules.calls import CallFormat
from replaycert.runtime.template_samples import (
    SAMPLE_DATES,
    SAMPLE_SYSTEM,
    SAMPLE_USER,
    PromptText,
    takes_system,
    takes_thinking,
)
from replaycert.wire.v2 import JsonObject

LISTING = "You have these tools:"
HOW_TO_CALL = 'To call one, reply with only JSON: {"name": "...", "arguments": {...}}'
HOW_TO_ANSWER = "When you need no tool, or have its result, reply with only JSON of this schema:"
SCHEMA = "Your reply must match this JSON schema:"
HOW_TO_FILL = "Reply with only JSON, with the values filled in"
ANY_OBJECT = "Reply with only a JSON object"


class TemplateTakes(NamedTuple):
    """Which of the samples the model's chat template prints whole."""

    calls: CallFormat | None
    """How it writes them. Without that, tools and calls go into ordinary messages."""
    system: bool
    default_system: str = ""
    """What it says where there is no system message, unless that changes with the date."""
    thinking: bool = False
    """Whether the model can be asked to think."""

    @classmethod
    def of(cls, prompt_text: PromptText) -> "TemplateTakes":
        calls = call_format(lambda conversation: prompt_text(conversation, SAMPLE_DATES[0]))
        first, second = (_default_system(prompt_text, date) for date in SAMPLE_DATES)
        default = first if first == second else ""
        return cls(calls, takes_system(prompt_text), default, takes_thinking(prompt_text))


def _default_system(prompt_text: PromptText, date: str) -> str:
    """The system message that gives the same prompt as none does."""
    bare = prompt_text(Conversation([SAMPLE_USER]), date) or ""
    given = prompt_text(Conversation([SAMPLE_SYSTEM, SAMPLE_USER]), date) or ""
    before, _, after = given.partition(SAMPLE_SYSTEM.text)
    text = bare.removeprefix(before).removesuffix(after)
    is_the_same = prompt_text(Conversation([Message("system", text), SAMPLE_USER]), date) == bare
    return text if is_the_same else ""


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


def with_schema(
    conversation: Conversation, schema: JsonObject, takes: TemplateTakes
) -> Conversation:
    """A model that is not told its keys has to be steered to each, and to what it should hold."""
    messages = conversation.messages
    # Tools or settings may change what a template says by default.
    is_usual = not (conversation.tools or conversation.template_kwargs)
    if takes.default_system and is_usual and messages[0].role not in SYSTEM_ROLES:
        messages = [Message("system", takes.default_system), *messages]
    return conversation._replace(messages=_instructed(messages, _asking_for(schema), takes.system))


def _asking_for(schema: JsonObject) -> str:
    if schema.get("type") == "object" and set(schema) <= {"type", "additionalProperties"}:
        # Such a schema is itself a reply of nearly the right form, and a small model would give it.
        match schema.get("additionalProperties", True):
            case True:
                return f"{ANY_OBJECT}."
            case {"type": str(kind), **others} if not others:
                return f"{ANY_OBJECT} whose values are {kind}s."
    shape = outline(schema)
    return f"{SCHEMA} {as_json(schema)}\n{HOW_TO_FILL}" + ("." if shape == ANY else f": {shape}")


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
