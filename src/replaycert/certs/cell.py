"""A cell: one prompt, and what the model must answer."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta

from replaycert.errors import BadInput
from replaycert.wire import v1
from replaycert.wire.codec import Codec
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Label

MAX_CANDIDATES = 1024
MAX_CHARACTERS = 1_000_000
MAX_MESSAGES = 1000


class Message(Record, frozen=True):
    role: Label
    content: str


class Cell(Record, frozen=True, kw_only=True):
    """Give `prompt` or `messages`. The target joins the candidates if it is not among them.

    `chat` sends `prompt` through the model's chat template as one user message. `joiner` is the
    text between the prompt and an answer, where the usual one is wrong.
    """

    prompt: str | None = None
    messages: Annotated[Sequence[Message], Meta(max_length=MAX_MESSAGES)] | None = None
    target: str
    candidates: Sequence[str] = ()
    chat: bool = False
    joiner: str | None = None
    id: Label | Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None

    @property
    def stripped_target(self) -> str:
        """The target as it is scored and released, without outer white space."""
        return self.target.strip()

    @property
    def answers(self) -> tuple[str, ...]:
        """The list that is scored: the candidates and the target, without outer white space."""
        listed = tuple(candidate.strip() for candidate in self.candidates)
        target = self.stripped_target
        return listed if target in listed else (target, *listed)

    @property
    def target_index(self) -> int:
        return self.answers.index(self.stripped_target)

    @property
    def prompt_key(self) -> bytes:
        """Equal for cells whose answers follow the same prompt. It is never stored."""
        return msgspec.msgpack.encode((self.prompt, self.messages, self.chat, self.joiner))

    @property
    def prompt_text(self) -> str:
        """For a person to read."""
        return self.prompt or "\n".join(f"{m.role}: {m.content}" for m in self.messages or ())

    def to_dict(self) -> dict[str, Any]:
        """The cell's JSON object, without the fields that it leaves unset."""
        fields = msgspec.to_builtins(self).items()
        return {k: v for k, v in fields if v is not None and v is not False and v not in ((), [])}

    @classmethod
    def parse(cls, source: "Cell | dict[str, Any]") -> Self:
        """Check a cell, or its JSON object, as far as is possible without a tokenizer."""
        try:
            cell = msgspec.convert(msgspec.to_builtins(source), cls)
            msgspec.json.encode(cell)
        except UnicodeEncodeError as error:
            raise BadInput("the cell holds text that is not valid UTF-8") from error
        except (msgspec.ValidationError, TypeError) as error:
            raise BadInput(f"not a cell: {error}") from error
        cell._check_prompt()
        cell._check_answers()
        return cell

    def _check_prompt(self) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise BadInput("a cell needs either `prompt` or `messages`, and not both")
        texts = [self.prompt or "", *(message.content for message in self.messages or ())]
        if not any(text.strip() for text in texts):
            raise BadInput("the prompt is empty")
        size = sum(map(len, [*texts, *self.answers, self.joiner or ""]))
        if size > MAX_CHARACTERS:
            raise BadInput(
                f"the prompt and answers are too long: {size:,} characters, "
                f"and the limit is {MAX_CHARACTERS:,}"
            )

    def _check_answers(self) -> None:
        answers = self.answers
        if not self.stripped_target:
            raise BadInput("the target is empty")
        if not all(answers):
            raise BadInput("a candidate is empty")
        if len(answers) > MAX_CANDIDATES:
            raise BadInput(
                f"too many candidates: {len(answers):,}, and the limit is {MAX_CANDIDATES:,}"
            )
        [(answer, times)] = Counter(answers).most_common(1)
        if times > 1:
            raise BadInput(f"duplicate candidate: {answer!r} is listed {times} times")


CELL = Codec[Cell](Cell, {1: v1.Cell})
