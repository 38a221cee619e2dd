"""A conversation as the text that the model's answer follows."""

import json
from collections.abc import Sequence
from datetime import datetime

from msgspec.structs import replace

from replaycert.certs.chat import Conversation, FunctionCall, Message
from replaycert.errors import BadInput
from replaycert.model.text.markers import MarkedConversation
from replaycert.model.text.prompt import Prompt, templated_prompt, usual_join
from replaycert.model.text.reasoning_blocks import (
    SWITCHES,
    TagPair,
    split_reasoning,
    tags_in,
    tags_left_open,
    without_tags,
)
from replaycert.model.text.template import ChatTemplate, TemplateMessage
from replaycert.model.text.vocabulary import Vocabulary
from replaycert.rules.reasoning import ReasoningTags
from replaycert.wire.v2 import JsonObject

PLAIN = (Message("user", "Hello"),)
"""A conversation that shows how a template lays out any reply."""


def chat_prompt(
    vocabulary: Vocabulary,
    conversation: Conversation,
    date: datetime,
    joiner: str | None = None,
    may_think: bool = False,
) -> Prompt:
    """Open the model's reply, or continue it if it is the last message.

    It follows closed reasoning, unless the model `may_think` and the conversation asks it to.
    """
    _refuse_special_tokens(vocabulary, conversation)
    history, begun = _split_reply(conversation.messages)
    template = ChatTemplate(vocabulary.tokenizer, date, has_tools=bool(conversation.tools))
    chat = _Chat(template, conversation._replace(messages=history))
    thinking = chat.thinking(begun) if may_think and joiner is None else None
    if thinking:
        text, reasoning_tags = thinking
        return templated_prompt(vocabulary, text.rstrip(" "), "")._replace(
            reasoning_tags=reasoning_tags
        )
    if begun:
        whole = chat.continued(begun)
        text, usual = usual_join(whole)
        if not split_reasoning(begun)[1].strip():  # the answer starts here, as after any reasoning
            usual = whole[len(text) :]
    else:
        whole = chat.opened()
        text = whole.rstrip(" ")
        usual = whole[len(text) :]
    if joiner is None:
        return templated_prompt(vocabulary, text, usual)._replace(gap=whole[len(text) :])
    return templated_prompt(vocabulary, whole if begun else text, joiner)


class _Chat:
    """The turns before a reply, under one template."""

    def __init__(self, template: ChatTemplate, conversation: Conversation) -> None:
        self._template = template
        self._messages, self._tools = conversation.messages, conversation.tools
        self._marked = MarkedConversation(conversation)
        self._settings = _settings(template, conversation.template_kwargs or {})
        self._tags = tags_in(template.source)
        self._arguments_as_text = False
        self._arguments_as_text = self._wants_arguments_as_text()

    def opened(self) -> str:
        """Up to the place where an answer's first word would stand."""
        return self._after_reasoning(self._generation_prompt())

    def thinking(self, begun: str) -> tuple[str, ReasoningTags] | None:
        """The text that the model's reasoning follows, if that is asked for and still to come."""
        tags = tags_left_open(begun) if begun else self._tags
        if tags is None or not any(self._settings[name] for name in SWITCHES):
            return None
        self._marked.check(self._render(self._marked.messages, self._marked.tools))
        text = self._render(self._messages, self._tools)
        if begun:
            text = text.removesuffix(tags.last_block(text)) + begun.lstrip()
            return text, ReasoningTags(*tags, is_open=True)
        if tags.is_closed(text):  # a word in a message has overruled the switch
            return None
        return text, ReasoningTags(*tags, is_open=bool(tags.last_block(text)))

    def continued(self, begun: str) -> str:
        reasoning, said = split_reasoning(begun)
        if tags_left_open(begun):
            raise BadInput(
                "the last message leaves its reasoning open. Close it, or to have the model go on "
                "with it, give a rule and set `enable_thinking`"
            )
        start = self._start_of(begun)
        tags = tags_in(reasoning)
        if tags is None:
            return self._after_reasoning(start) + begun.lstrip()
        if (
            tags.opening not in reasoning
        ):  # as a model replies when its template opens the reasoning
            reasoning = f"{tags.opening}\n{reasoning.lstrip()}"
        gap = self._empty_block(tags).partition(tags.closing)[2]
        return start.removesuffix(tags.last_block(start)) + reasoning.lstrip() + (said or gap)

    def _generation_prompt(self) -> str:
        """With whatever more the template puts before a finished reply, such as a space."""
        self._marked.check(self._render(self._marked.messages, self._marked.tools))
        opened = self._render(self._messages, self._tools)
        finished = self._before_reply(self._messages, self._tools)
        if finished.startswith(opened):
            return finished
        # Some templates move the system message or the tools when a reply follows.
        plain, finished = self._render_plain(self._settings), self._before_reply(PLAIN, ())
        return opened + finished[len(plain) :] if plain and finished.startswith(plain) else opened

    def _start_of(self, begun: str) -> str:
        """What the template puts before a reply's text, unless it then drops something."""
        try:
            self._marked.check(self._before_reply(self._marked.messages, self._marked.tools))
        except BadInput:
            return self._generation_prompt()
        indent = begun.removesuffix(begun.lstrip())
        return self._before_reply(self._messages, self._tools, indent) or self._generation_prompt()

    def _after_reasoning(self, text: str) -> str:
        tags = self._tags
        if tags is None or tags.is_closed(text):
            return text
        if tags.last_block(text):
            return tags.close(text)
        return text + self._empty_block(tags) if self._expects_reasoning(tags) else text

    def _expects_reasoning(self, tags: TagPair) -> bool:
        """Whether the model would begin its reply by opening a reasoning block."""
        switches = [name for name in SWITCHES if self._template.reads(name)]
        if not switches or any(self._settings[name] for name in switches):
            return True
        # A word in a message may have overruled the switch.
        return bool(self._block_when_off(tags))

    def _empty_block(self, tags: TagPair) -> str:
        own = self._block_when_off(tags)
        return own if tags.is_closed(own) else tags.empty_block

    def _block_when_off(self, tags: TagPair) -> str:
        return tags.last_block(self._render_plain(dict.fromkeys(SWITCHES, False)))

    def _wants_arguments_as_text(self) -> bool:
        """Most templates take a call's arguments as an object. Others fail, or print its repr."""
        calls = [call for message in self._marked.messages for call in message.calls]
        if not calls:
            return False
        try:
            rendered = self._render(self._marked.messages, self._marked.tools)
        except BadInput:
            return True
        return any(call.arguments and str(call.arguments) in rendered for call in calls)

    def _before_reply(
        self, messages: Sequence[Message], tools: Sequence[JsonObject], indent: str = ""
    ) -> str:
        """The text before a finished reply's, or nothing if the template will not show one."""
        reply = Message("assistant", indent + self._marked.reply)
        try:
            rendered = self._render([*messages, reply], tools, opens_reply=False)
        except BadInput:
            return ""
        before, found, _ = rendered.partition(self._marked.reply)
        return before if found else ""

    def _render_plain(self, settings: JsonObject) -> str:
        turns = list(map(self._turn, PLAIN))
        try:
            return self._template.render(turns, opens_reply=True, settings=settings)
        except BadInput:
            return ""

    def _render(
        self, messages: Sequence[Message], tools: Sequence[JsonObject], opens_reply: bool = True
    ) -> str:
        turns = list(map(self._turn, messages))
        return self._template.render(
            turns, opens_reply=opens_reply, tools=tools, settings=self._settings
        )

    def _turn(self, message: Message) -> TemplateMessage:
        calls = [
            _without_none({"id": call.id, "type": call.type, "function": self._call(call.function)})
            for call in message.tool_calls or ()
        ]
        return _without_none(
            {
                "role": "system" if message.role == "developer" else message.role,
                "content": message.text,
                "name": message.name,
                "tool_calls": calls or None,
                "tool_call_id": message.tool_call_id,
                # Templates know it by either name.
                "reasoning_content": message.reasoning_content or None,
                "reasoning": message.reasoning_content or None,
            }
        )

    def _call(self, call: FunctionCall) -> JsonObject:
        if not self._arguments_as_text:
            return {"name": call.name, "arguments": call.argument_values}
        if isinstance(call.arguments, str) and call.arguments.strip():
            return {"name": call.name, "arguments": call.arguments}
        text = json.dumps(call.argument_values, ensure_ascii=False)
        return {"name": call.name, "arguments": text}


def _split_reply(messages: Sequence[Message]) -> tuple[Sequence[Message], str]:
    """The turns before the reply, and as much of the reply as is given."""
    if not messages:
        raise BadInput("the prompt is empty")
    *history, last = messages
    if last.role != "assistant":
        return messages, ""
    if last.tool_calls:
        raise BadInput("the last message calls a tool. Follow it with the tool's message")
    if last.name:
        raise BadInput("the last message is continued, and its `name` would be left out")
    if last.reasoning_content:
        raise BadInput(
            "the last message is continued, and its `reasoning_content` would be left out. "
            "Put the reasoning in its text, between the model's own tags"
        )
    return history, last.text if last.text.strip() else ""


def _settings(template: ChatTemplate, given: JsonObject) -> JsonObject:
    """Thinking is off unless it is asked for. A setting that would do nothing is refused."""
    for name, value in given.items():
        is_ours = name in SWITCHES and (not value or tags_in(template.source) is not None)
        if not is_ours and not template.reads(name):
            raise BadInput(f"the model's chat template has no setting named `{name}`")
    thinks = any(given.get(name) for name in SWITCHES)
    return dict.fromkeys(SWITCHES, thinks) | given


def _refuse_special_tokens(vocabulary: Vocabulary, conversation: Conversation) -> None:
    """The tokenizer would read one as the template's own, and a message could forge a turn."""
    messages = [
        _without_reasoning_tags(message) if message.role == "assistant" else message
        for message in conversation.messages
    ]
    for place, text in conversation._replace(messages=messages).texts():
        for token in vocabulary.special_tokens_in(text):
            raise BadInput(
                f"{place} holds {token!r}, which the model would read as a special token and not "
                "as text. To write special tokens, give a raw prompt"
            )


def _without_reasoning_tags(message: Message) -> Message:
    return replace(
        message,
        content=without_tags(message.text),
        reasoning_content=without_tags(message.reasoning_content or ""),
    )


def _without_none(fields: JsonObject) -> JsonObject:
    return {key: value for key, value in fields.items() if value is not None}
