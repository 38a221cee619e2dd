"""A cell as token ids, by the rules of a format version. The parts are in `engine/text`."""

from collections.abc import Sequence
from datetime import datetime

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from replaycert.certs.cell import Cell
from replaycert.certs.chat import Conversation
from replaycert.certs.reply import Token
from replaycert.certs.terms import Subject
from replaycert.errors import BadInput, PromptTooLong
from replaycert.model.masks.compiling import Grammars, TooFewTokens
from replaycert.model.text import first_version
from replaycert.model.text.answers import check_distinct, check_spelling, ids_of_answers
from replaycert.model.text.begun_json import begun_json
from replaycert.model.text.chat import chat_prompt
from replaycert.model.text.endings import Endings
from replaycert.model.text.prompt import Prompt, raw_prompt
from replaycert.model.text.subject_token import find_subject_token
from replaycert.model.text.template_eos import template_eos_ids
from replaycert.model.text.vocabulary import Vocabulary
from replaycert.rules.rule import Rule
from replaycert.wire.codec import LATEST
from replaycert.wire.v1 import Ids

MAX_TREE_ROWS = 4096


class Tokens:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, vocabulary: int, window: int, eos_ids: Ids = ()
    ) -> None:
        """`ends` are the end tokens that the model's config and tokenizer state."""
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self.window = window
        self._vocabulary = Vocabulary(tokenizer, vocabulary)
        self._endings = Endings(self._vocabulary)
        self._stated_eos_ids = eos_ids
        self._eos_ids = tuple(dict.fromkeys((*eos_ids, *template_eos_ids(self._vocabulary))))
        self.grammars = Grammars(tokenizer, vocabulary, self._eos_ids)

    def eos_ids(self, version: int = LATEST) -> Ids:
        """The tokens that end a reply. Before format version 3, the template had no say."""
        return self._eos_ids if version >= 3 else self._stated_eos_ids

    def prompt(
        self,
        given: str | Conversation,
        date: str,
        joiner: str | None = None,
        may_think: bool = False,
    ) -> Prompt:
        """A raw prompt or a checked conversation, with room for at least one token after it."""
        if isinstance(given, str):
            prompt = raw_prompt(self._vocabulary, given, joiner)
        else:
            when = datetime.fromisoformat(date)
            prompt = chat_prompt(self._vocabulary, given, when, joiner, may_think)
        self._check_prompt(prompt)
        lost = self._vocabulary.first_lost(prompt.text)
        if lost is not None:
            raise BadInput(
                f"the tokenizer cannot spell U+{ord(lost):04X}, so the model would not be given "
                "all of the prompt. Take that character out"
            )
        return prompt

    def subject(
        self, cell: Cell, salt: bytes, date: str, version: int = LATEST, fits_window: bool = False
    ) -> Subject:
        if cell.rule is not None:
            return self._subject_under_rule(cell, cell.rule, salt, date, version, fits_window)
        if version == 1:
            prompt = first_version.prompt_of(self._vocabulary, cell, datetime.fromisoformat(date))
            self._check_prompt(prompt)
        else:
            prompt = self.prompt(cell.conversation or cell.prompt or "", date, cell.joiner)
        answers = ids_of_answers(self._vocabulary, prompt, cell.answers)
        self._check_fits(len(prompt.ids), max(map(len, answers)))
        check_distinct(cell.answers, answers)
        for answer, ids in zip(cell.answers, answers, strict=True):
            check_spelling(answer, self.text_after(prompt.ids, ids, version))
            self._check_embedded(ids)
        token = self.subject_token(cell, prompt, date)
        subject = Subject(salt, cell, date, prompt.ids, answers, version, subject_token=token)
        if subject.rows > MAX_TREE_ROWS:
            raise BadInput(
                f"the candidates are too long together: {subject.rows:,} distinct prefixes, "
                f"and the limit is {MAX_TREE_ROWS:,}"
            )
        if subject.trial_rows > MAX_TREE_ROWS:
            raise BadInput(
                "the `subject` is too far from the prompt's end: with the answers it takes "
                f"{subject.trial_rows:,} tokens, and the limit is {MAX_TREE_ROWS:,}"
            )
        return subject

    def subject_token(self, cell: Cell, prompt: Prompt, date: str) -> int | None:
        """Where in the prompt's ids the cell's `subject` ends, if it has one."""
        if cell.subject is None:
            return None

        def render(conversation: Conversation) -> str:
            when = datetime.fromisoformat(date)
            return chat_prompt(self._vocabulary, conversation, when, cell.joiner).text

        return find_subject_token(self._vocabulary, cell, prompt, render)

    def encode(self, text: str, starts: bool = False) -> Ids:
        """If it `starts` a sequence, after any special tokens that the tokenizer puts first."""
        return (self._vocabulary.start_ids if starts else ()) + self._vocabulary.encode(text)

    def text_after(self, before: Ids, ids: Sequence[int], version: int = LATEST) -> str:
        """The text that `ids` add to `before`, which ends with a whole character."""
        if version == 1:
            return self._vocabulary.decode_after(before[-first_version.DECODING_CONTEXT :], ids)
        # The last tokens of `before` may start inside a character, which spoils the bytes after it.
        return self._vocabulary.decode_after(self._vocabulary.anchor, ids)

    def continuers(self, subject: Subject) -> NDArray[np.bool]:
        """[vocabulary], true for the tokens that would carry the target on past its end."""
        return self._endings.continuers(subject)

    def _subject_under_rule(
        self, cell: Cell, rule: Rule, salt: bytes, date: str, version: int, fits_window: bool
    ) -> Subject:
        if version == 1:
            raise BadInput("format version 1 has no rules")
        given = cell.conversation or cell.prompt or ""
        prompt = self.prompt(given, date, cell.joiner, may_think=version >= 3)
        room = self.window - len(prompt.ids)
        if rule.max_tokens > room and fits_window:
            cell = replace(cell, rule=replace(rule, max_tokens=room))
        elif rule.max_tokens > room:
            raise PromptTooLong(
                f"the prompt's {len(prompt.ids):,} tokens and `max_tokens` {rule.max_tokens:,} "
                f"exceed the model's {self.window:,} positions. Lower `max_tokens`"
            )
        gap = prompt.gap if version >= 3 else ""
        joiner = prompt.joiner if cell.forces_joiner else gap
        begun = ""
        if version >= 3 and rule.json_schema is not None and prompt.reasoning_tags is None:
            begun = begun_json(cell.begun or "")
        if begun and cell.joiner is None:  # no space is added, since a word may go on
            begun, joiner = begun.rstrip(" "), gap
        subject = Subject(
            salt, cell, date, prompt.ids, (), version, joiner, None, begun, prompt.reasoning_tags
        )
        try:
            self.grammars.of(subject)
        except TooFewTokens as error:
            if rule.max_tokens < room:
                raise
            raise PromptTooLong(
                f"the prompt is too long: its {len(prompt.ids):,} tokens leave {room:,} of the "
                f"model's {self.window:,} positions, and the rule's `{rule.form}` needs more"
            ) from error
        return subject

    def special_tokens_in(self, text: str) -> list[str]:
        return self._vocabulary.special_tokens_in(text)

    def spell(self, token: int) -> Token:
        """For a person to read, where no rule needs a token's very bytes."""
        return Token(token, self.text_after((), [token]).encode())

    def _check_prompt(self, prompt: Prompt) -> None:
        if not prompt.ids:
            raise BadInput("the prompt is empty once it is tokenised")
        self._check_fits(len(prompt.ids), 1)
        self._check_embedded(prompt.ids)

    def _check_fits(self, prompt: int, answer: int) -> None:
        if prompt + answer > self.window:
            raise PromptTooLong(
                f"the prompt is too long: its {prompt:,} tokens and {answer:,} for the answer "
                f"exceed the model's {self.window:,} positions"
            )

    def _check_embedded(self, ids: Ids) -> None:
        if max(ids) >= self.vocabulary:
            raise BadInput("the tokenizer gives a token that the model has no embedding for")
