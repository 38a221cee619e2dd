"""Where a reply's reasoning ends and its answer begins. It is told from the text alone."""

import re
from typing import NamedTuple

from replaycert.wire.encoding import Record

BLANKS = " \t\r\n"
GAP = re.compile(rb"[ \t\r\n]*")


class Parts(NamedTuple):
    reasoning: str
    """Without its tags, and the newlines next to them."""
    answer: str


class Thought(Record, frozen=True):
    """The model may begin its reply with reasoning, between these tags."""

    opening: str
    closing: str
    is_open: bool
    """Whether the prompt has opened it. If not, the model does so first or not at all."""

    def answer_start(self, said: bytes) -> int | None:
        """Past any thought and then any white space. None while the thought is open."""
        start = self._reasoning_start(said)
        if start is None:
            return _past_blanks(said, 0)
        closing = self.closing.encode()
        end = said.find(closing, start)
        return None if end < 0 else _past_blanks(said, end + len(closing))

    def is_open_after(self, said: bytes) -> bool:
        return self.answer_start(said) is None

    def split(self, text: str) -> Parts:
        start = self._reasoning_start(text.encode())
        if start is None:
            return Parts("", text.lstrip(BLANKS))
        reasoning, _, answer = text.encode()[start:].decode().partition(self.closing)
        return Parts(reasoning.strip("\n"), answer.lstrip(BLANKS))

    def settled(self, text: str) -> str:
        """Without any end that could still turn out to be a tag."""
        if not self.is_open and self.opening.startswith(text.lstrip(BLANKS)):
            return ""
        if not self.is_open_after(text.encode()):
            return text
        beginnings = (self.closing[:size] for size in range(len(self.closing), -1, -1))
        return text.removesuffix(next(filter(text.endswith, beginnings)))

    def _reasoning_start(self, said: bytes) -> int | None:
        if self.is_open:
            return 0
        first, opening = _past_blanks(said, 0), self.opening.encode()
        return first + len(opening) if said.startswith(opening, first) else None


class Splitter:
    """Splits a reply as it comes. However it is cut up, the parts add up to those of the whole."""

    def __init__(self, thought: Thought | None) -> None:
        self._thought = thought
        self._text, self._given = "", Parts("", "")

    def read(self, more: str, is_last: bool = False) -> Parts:
        """What this text adds to each part."""
        thought, given = self._thought, self._given
        if thought is None:
            return Parts("", more)
        self._text += more
        now = self._given = thought.split(self._text if is_last else thought.settled(self._text))
        return Parts(now.reasoning[len(given.reasoning) :], now.answer[len(given.answer) :])


def _past_blanks(said: bytes, start: int) -> int:
    return next(GAP.finditer(said, start)).end()
