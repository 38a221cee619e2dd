"""One call of a model's chat template, on a stopped clock."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import pairwise
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from replaycert.errors import BadInput

TemplateMessage = dict[str, Any]
"""A message, as a template is given it."""

# Some templates print today's date. This gives them the recorded one in its place.
STOPPED_CLOCK = (
    "{% macro strftime_now(format) %}{% set now = namespace(text=format) %}"
    "{% for code, value in clock.items() %}{% set now.text = now.text.replace(code, value) %}"
    "{% endfor %}{{ now.text }}{% endmacro %}{{ '' }}"
)
CLOCK_CODES = [f"%{letter}" for letter in "aAbBdDeFHIjmMpSTyY"]


class ChatTemplate:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, date: datetime, has_tools: bool = False
    ) -> None:
        if not tokenizer.chat_template:
            raise BadInput("this model has no chat template; give it a raw prompt")
        self._tokenizer = tokenizer
        self._clock = {code: date.strftime(code) for code in CLOCK_CODES}
        try:
            # Some models keep a second template for conversations with tools.
            self.source: str = tokenizer.get_chat_template(tools=[] if has_tools else None)
        except ValueError as error:
            raise BadInput("this model has several chat templates, and no default") from error

    def reads(self, name: str) -> bool:
        """Whether its code, as against its prose, names this variable."""
        return name in _names_in(self.source)

    def render(
        self,
        turns: Sequence[TemplateMessage],
        *,
        opens_reply: bool,
        tools: Sequence[Any] = (),
        settings: Mapping[str, Any] | None = None,
    ) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                list(turns),
                tools=list(tools) or None,
                tokenize=False,
                add_generation_prompt=opens_reply,
                chat_template=STOPPED_CLOCK + self.source,
                clock=self._clock,
                **(settings or {}),
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise BadInput(f"the model's chat template refuses the messages: {error}") from error
        return str(text)


@lru_cache(maxsize=16)
def _names_in(source: str) -> frozenset[str]:
    try:
        tokens = [(kind, text) for _, kind, text in jinja2.Environment().lex(source)]
    except jinja2.TemplateSyntaxError as error:
        raise BadInput(f"the model's chat template cannot be read: {error}") from error
    pairs = pairwise(tokens)
    return frozenset(
        text for (_, before), (kind, text) in pairs if kind == "name" and before != "."
    )
