"""The options that add to a conversation, for one cell or for every cell of a file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from replaycert.errors import BadInput
from replaycert.terminal import options

chat_options = options.together(
    click.option("--system", metavar="TEXT", help="A system message. It implies --chat."),
    click.option(
        "--tools", type=options.FILE, help="A JSON list of tools that the model is shown."
    ),
    click.option(
        "--chat-template-kwargs",
        metavar="JSON",
        help="Settings for the chat template, such as '{\"enable_thinking\": true}'.",
    ),
)


@dataclass(frozen=True)
class ChatOptions:
    system: str | None
    tools: Path | None
    chat_template_kwargs: str | None

    def read_tools(self) -> list[Any] | None:
        from replaycert.formats.json_text import read_json_list

        return read_json_list(self.tools) if self.tools else None

    def read_kwargs(self) -> dict[str, Any] | None:
        from replaycert.formats.json_text import json_object

        if self.chat_template_kwargs is None:
            return None
        try:
            return json_object(self.chat_template_kwargs)
        except BadInput as error:
            raise BadInput(f"--chat-template-kwargs: {error}") from error
