"""Refusing a role that nothing knows. Many templates print any role, and so accept a typo."""

import re
from datetime import datetime

from transformers import PreTrainedTokenizerBase

from replaycert.certs.chat import API_ROLES, Conversation
from replaycert.errors import BadInput
from replaycert.model.text.template import ChatTemplate


def require_known_roles(tokenizer: PreTrainedTokenizerBase, conversation: Conversation) -> None:
    for number, message in enumerate(conversation.messages, start=1):
        if message.role in API_ROLES:
            continue
        template = ChatTemplate(tokenizer, datetime.now(), has_tools=bool(conversation.tools))
        if not _is_named(message.role, template.source):
            raise BadInput(
                f"message {number} has the role {message.role!r}, which neither the API nor the "
                f"model's chat template knows. The API's roles are {', '.join(API_ROLES)}"
            )


def _is_named(role: str, source: str) -> bool:
    """As a whole string, or as a turn's header. A word of prose or a message's key is neither."""
    name = re.escape(role)
    string = rf"""(?<![\w\]]\[)(?<!\.get\()(['"]){name}\1"""
    header = rf"<\|{name}\|>|>{name}(?:<|\\n|\n| \{{)"
    return re.search(f"{string}|{header}", source) is not None
