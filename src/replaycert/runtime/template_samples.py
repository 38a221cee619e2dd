"""Sample conversations, by which a chat template shows what it can print."""

from collections.abc import Callable

from replaycert.certs.chat import Conversation, Message

SAMPLE_SYSTEM, SAMPLE_USER = Message("system", "Be brief."), Message("user", "Hello")
SAMPLE_DATES = "2024-01-01", "2025-06-15"

PromptText = Callable[[Conversation, str], str | None]
"""On a date. None unless the model's chat template prints all of it."""


def takes_messages(prompt_text: PromptText) -> bool:
    return prompt_text(Conversation([SAMPLE_USER]), SAMPLE_DATES[0]) is not None


def takes_system(prompt_text: PromptText) -> bool:
    return prompt_text(Conversation([SAMPLE_SYSTEM, SAMPLE_USER]), SAMPLE_DATES[0]) is not None


def takes_thinking(prompt_text: PromptText) -> bool:
    asked = Conversation([SAMPLE_USER], (), {"enable_thinking": True})
    return prompt_text(asked, SAMPLE_DATES[0]) is not None
