"""Where a reply's reasoning ends and its answer begins. It is told from the text alone."""

import re
from typing import NamedTuple

from replaycert.wire.encoding import Record

BLANKS = " \t\r\n"
GAP = re.compile(rb"[ \t\r\n]*")


class ReplyParts(NamedTuple):
    reasoning: str
    """Without its tags, and the newlines next to them."""
    answer: str


class ReasoningTags(Record, frozen=True):
    """The model may begin its reply with reasoning, between these tags."""

    opening: str
    closing: str
    is_open: bool
    """Whether the prompt has opened it. If not, the model does so first or not at all."""

    def answer_start(self, said: bytes) -> int | None:
        """Past any reasoning and then any white space. None while the reasoning is open."""
        start = self._reasoning_start(said)
        if start is None:
            return _past_blanks(said, 0)
        closing = self.closing.encode()
        end = said.find(closing, start)
        return None if end < 0 else _past_blanks(said, end + len(closing))

    def is_open_after(self, said: bytes) -> bool:
        return self.answer_start(said) is None

    def split(self, text: str) -> ReplyParts:
        start = self._reasoning_start(text.encode())
        if start is None:
            return ReplyParts("", text.lstrip(BLANKS))
        reasoning, _, answer = text.encode()[start:].decode().partition(self.closing)
        return ReplyParts(reasoning.strip("\n"), answer.lstrip(BLANKS))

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


class ReasoningSplitter:
    """Splits a reply as it comes. However it is cut up, the parts add up to those of the whole."""

    def __init__(self, reasoning_tags: ReasoningTags | None) -> None:
        self._reasoning_tags = reasoning_tags
        self._text, self._given = "", ReplyParts("", "")

    def read(self, more: str, is_last: bool = False) -> ReplyParts:
        """What this text adds to each part."""
        reasoning_tags, given = self._reasoning_tags, self._given
        if reasoning_tags is None:
            return ReplyParts("", more)
        self._text += more
        now = self._given = reasoning_tags.split(
            self._text if is_last else reasoning_tags.settled(self._text)
        )
        return ReplyParts(now.reasoning[len(given.reasoning) :], now.answer[len(given.answer) :])


def _past_blanks(said: bytes, start: int) -> int:
    return next(GAP.finditer(said, start)).end()
