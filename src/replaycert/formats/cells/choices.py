"""Multiple choice: which option an answer means, and the lettered prompt."""

import re
from collections import Counter
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Literal, NamedTuple

from replaycert.certs.cell import Cell
from replaycert.errors import BadInput

Spelling = Literal["label", "number", "text"]

LETTER = re.compile(r"\(?([A-Za-z])[.)]?")
NUMBER = re.compile(r"-?[0-9]{1,9}(\.0)?")  # pandas gives a column with a gap its `.0`


class MultipleChoice(NamedTuple):
    options: Sequence[str]
    answer: str | int
    labels: Sequence[str] = ()
    """The file's own for its options, if it has any."""

    def meanings(self) -> dict[Spelling, int]:
        """A number is as the file has it, and the others are places from 0."""
        if isinstance(self.answer, int):
            if str(self.answer) in self.labels:
                return {"label": self.labels.index(str(self.answer))}
            return {"number": self.answer}
        answer = self.answer.strip()
        labels = [label.upper() for label in self.labels or ascii_uppercase[: len(self.options)]]
        letter = LETTER.fullmatch(answer)
        label = (letter[1] if letter else answer).upper()
        texts = [option.strip() for option in self.options]
        found: dict[Spelling, int] = {}
        if answer in texts:
            found["text"] = texts.index(answer)
        if label in labels:
            found["label"] = labels.index(label)
        elif NUMBER.fullmatch(answer) and not (found and float(answer) > len(texts)):
            found["number"] = int(float(answer))
        return found


class AnswerStyle:
    """How one file spells its answers. It sees rows first, since no single one can say."""

    def __init__(self, first: int | None) -> None:
        """`first` is the number of the first option, if the user has said."""
        if first not in (None, 0, 1):
            raise BadInput(f"answers count from 0 or from 1, not from {first!r}")
        self._first = first
        self._spellings: Counter[Spelling] = Counter()
        """Of the answers that can be read in one way only."""
        self._has_zero = False
        self._past_the_end: int | None = None
        """The first row whose number is that of its options."""

    def see(self, row: int, choice: MultipleChoice) -> None:
        meanings = choice.meanings()
        if len(meanings) == 1:
            self._spellings.update(meanings.keys())
            if meanings.get("number") == len(choice.options):
                self._past_the_end = self._past_the_end or row
        self._has_zero = self._has_zero or meanings.get("number") == 0

    def require_clear(self) -> None:
        if self._may_count_from_one and self._past_the_end:
            raise BadInput(
                f"its answers perhaps count from 1: none is 0, and that of row "
                f"{self._past_the_end} equals its number of options. "
                "Say which with --answers-from 1 or --answers-from 0"
            )

    @property
    def doubt(self) -> str | None:
        if self._may_count_from_one and self._spellings["number"] > 1:
            return (
                "no answer is 0, yet they are taken to count from 0. If not, give --answers-from 1"
            )
        return None

    def place(self, choice: MultipleChoice) -> int:
        places, first, count = choice.meanings(), self._first or 0, len(choice.options)
        if "number" in places:
            places["number"] -= first
        shown = repr(choice.answer)[:40]
        if len(set(places.values())) > 1:
            if self._usual not in places:
                raise BadInput(
                    f"the answer {shown} is one option's text, and another's letter or number. "
                    "If it is a number, give --answers-from. If not, write its letter, as in (B)"
                )
            places = {self._usual: places[self._usual]}
        for place in places.values():
            if 0 <= place < count:
                return place
        raise BadInput(
            f"the answer {shown} is not one of its {count} options: give its letter, its text, "
            f"or its number from {first}"
        )

    @property
    def _usual(self) -> Spelling | None:
        if self._first is not None:
            return "number"
        return max(self._spellings, key=self._spellings.__getitem__, default=None)

    @property
    def _may_count_from_one(self) -> bool:
        return self._first is None and not self._has_zero


def lettered(question: str, options: Sequence[str], answer: int) -> Cell:
    """More options than there are letters are numbered from 1."""
    if not question.strip() or not all(option.strip() for option in options):
        raise BadInput("an option is empty" if question.strip() else "the question is empty")
    labels = labels_of(options)
    prompt = "\n".join([question.strip(), listed(options), "Answer:"])
    return Cell(prompt=prompt, target=labels[answer], candidates=labels)


def labels_of(options: Sequence[str]) -> list[str]:
    if len(options) <= len(ascii_uppercase):
        return list(ascii_uppercase[: len(options)])
    return [str(number) for number in range(1, len(options) + 1)]


def listed(options: Sequence[str]) -> str:
    pairs = zip(labels_of(options), options, strict=True)
    return "\n".join(f"{label}. {option.strip()}" for label, option in pairs)
