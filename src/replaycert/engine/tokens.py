"""Text to token ids, and which tokens would carry an answer on past its end."""

import re
import unicodedata
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property

import jinja2
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from replaycert.certs.cell import Cell, Message
from replaycert.certs.terms import Subject
from replaycert.errors import BadInput
from replaycert.wire.codec import LATEST
from replaycert.wire.v1 import Ids

MAX_TREE_ROWS = 4096
NUMBER_GOES_ON = re.compile(r"[.,]\d")

# Some templates print today's date. This gives them the recorded one in its place.
STOPPED_CLOCK = (
    "{% macro strftime_now(format) %}{% set now = namespace(text=format) %}"
    "{% for code, value in clock.items() %}{% set now.text = now.text.replace(code, value) %}"
    "{% endfor %}{{ now.text }}{% endmacro %}{{ '' }}"
)
CLOCK_CODES = [f"%{letter}" for letter in "aAbBdDeFHIjmMpSTyY"]


class Tokens:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocabulary: int, window: int) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self.window = window

    def subject(self, cell: Cell, salt: bytes, date: str, version: int = LATEST) -> Subject:
        text, joiner, templated = self._prompt_text(cell, datetime.fromisoformat(date))
        bare = self._encode(text)
        bos = self.tokenizer.bos_token
        has_its_own = templated or (bos and text.startswith(bos))
        prompt_ids = bare if has_its_own else self._encode(text, special_tokens=True)
        self._check_fits(len(prompt_ids), 1)
        answers = tuple(self._answer_ids(text, bare, joiner, answer) for answer in cell.answers)
        self._check_fits(len(prompt_ids), max(map(len, answers)))
        self._check_list(cell.answers, answers)
        for answer, ids in zip(cell.answers, answers, strict=True):
            self._check_spelling(answer, self.text_after(prompt_ids, ids))
        if max(map(max, (prompt_ids, *answers))) >= self.vocabulary:
            raise BadInput("the tokenizer gives a token that the model has no embedding for")
        subject = Subject(salt, cell, date, prompt_ids, answers, version)
        if subject.rows > MAX_TREE_ROWS:
            raise BadInput(
                f"the candidates are too long together: {subject.rows:,} distinct prefixes, "
                f"and the limit is {MAX_TREE_ROWS:,}"
            )
        return subject

    def text_after(self, before: Ids, ids: Sequence[int]) -> str:
        """Decode in context, since some tokenizers drop the space that starts a text."""
        lead_in = self._decode(before[-4:])
        return self._decode([*before[-4:], *ids])[len(lead_in) :]

    def continuers(self, subject: Subject) -> Tensor:
        """[vocabulary], true for tokens that go on with the target's word, number or a rival."""
        answers, target = subject.cell.answers, subject.target
        mask = torch.zeros(self.vocabulary, dtype=torch.bool)
        if _in_word(target[-1]):
            mask |= self._word_parts
        if target[-1].isdigit():
            mask |= self._number_parts
        size = len(subject.target_ids)
        for ids in subject.candidate_ids:
            if len(ids) > size and ids[:size] == subject.target_ids:
                mask[ids[size]] = True
        rests = tuple(
            a.removeprefix(target) for a in answers if a.startswith(target) and a != target
        )
        if rests:
            heads = {rest[:end] for rest in rests for end in range(1, len(rest))}
            mask |= torch.tensor([p in heads or p.startswith(rests) for p in self._pieces])
        return mask

    @cached_property
    def _pieces(self) -> list[str]:
        anchor = self._encode("a")[-1]
        pairs = [[anchor, token] for token in range(self.vocabulary)]
        skip = len(self._decode([anchor]))
        texts = self.tokenizer.backend_tokenizer.decode_batch(pairs, skip_special_tokens=False)
        return [text[skip:] for text in texts]

    @cached_property
    def _word_parts(self) -> Tensor:
        # A token with no text, or with part of a character, is not shown to end anything.
        return torch.tensor([not p or p[0] == "\ufffd" or _in_word(p[0]) for p in self._pieces])

    @cached_property
    def _number_parts(self) -> Tensor:
        return torch.tensor([bool(NUMBER_GOES_ON.match(piece)) for piece in self._pieces])

    def _prompt_text(self, cell: Cell, date: datetime) -> tuple[str, str, bool]:
        prompt = cell.prompt or ""
        if cell.messages is not None or cell.chat:
            messages = cell.messages or [Message("user", prompt)]
            return self._render(messages, date), cell.joiner or "", True
        if cell.joiner is not None:
            return prompt, cell.joiner, False
        prompt = prompt.rstrip(" ")
        return prompt, "" if prompt.endswith("\n") else " ", False

    def _render(self, messages: Sequence[Message], date: datetime) -> str:
        if not self.tokenizer.chat_template:
            raise BadInput("this model has no chat template; give it a raw prompt")
        try:
            text = self.tokenizer.apply_chat_template(
                [{"role": message.role, "content": message.content} for message in messages],
                tokenize=False,
                add_generation_prompt=True,
                chat_template=STOPPED_CLOCK + self.tokenizer.get_chat_template(),
                clock={code: date.strftime(code) for code in CLOCK_CODES},
            )
        except jinja2.TemplateError as error:
            raise BadInput(f"the model's chat template refuses the messages: {error}") from error
        return str(text)

    def _answer_ids(self, text: str, prompt_ids: Ids, joiner: str, answer: str) -> Ids:
        joined = self._encode(text + joiner + answer)
        if joined[: len(prompt_ids)] != prompt_ids:
            raise BadInput(
                f"a token spans the join between the prompt and {answer!r}; "
                "change the joiner or how the prompt ends"
            )
        if len(joined) == len(prompt_ids):
            raise BadInput(f"the answer {answer!r} is empty once it is tokenised")
        return joined[len(prompt_ids) :]

    def _check_fits(self, prompt: int, answer: int) -> None:
        if prompt == 0:
            raise BadInput("the prompt is empty once it is tokenised")
        if prompt + answer > self.window:
            raise BadInput(
                f"the prompt is too long: its {prompt:,} tokens and {answer:,} for the answer "
                f"exceed the model's {self.window:,} positions"
            )

    @staticmethod
    def _check_list(answers: Sequence[str], answer_ids: Sequence[Ids]) -> None:
        first: dict[Ids, str] = {}
        for answer, ids in zip(answers, answer_ids, strict=True):
            if first.setdefault(ids, answer) != answer:
                raise BadInput(f"the candidates {first[ids]!r} and {answer!r} have the same tokens")

    @staticmethod
    def _check_spelling(answer: str, decoded: str) -> None:
        if not unicodedata.normalize("NFC", decoded).endswith(unicodedata.normalize("NFC", answer)):
            raise BadInput(f"the tokenizer cannot spell {answer!r}: it comes back as {decoded!r}")

    def _encode(self, text: str, special_tokens: bool = False) -> Ids:
        return tuple(self.tokenizer.encode(text, add_special_tokens=special_tokens, verbose=False))

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))


def _in_word(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN"  # letters, their marks, and numbers
