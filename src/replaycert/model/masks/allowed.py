"""The strings of a rule's `allow`, as the steering judge of bans looks for them."""

import unicodedata
from bisect import bisect_left
from collections.abc import Iterable
from functools import lru_cache

from replaycert.model.masks.folding import fold

TextSpan = tuple[int, int]


class AllowedStrings:
    def __init__(self, strings: tuple[str, ...], ignored: str | None) -> None:
        folded = strings if ignored is None else (fold(each, ignored) for each in strings)
        self._strings = sorted(set(filter(None, folded)))
        self._decomposed = sorted(unicodedata.normalize("NFD", each) for each in self._strings)
        self.longest = max(map(len, self._strings), default=0)

    def open_from(self, text: str) -> int:
        """Where an allowed string may have begun, or may yet take an accent. Else the end."""
        for start in range(max(len(text) - self.longest, 0), len(text)):
            piece = unicodedata.normalize("NFD", text[start:])
            index = bisect_left(self._decomposed, piece)
            if index < len(self._decomposed) and self._decomposed[index].startswith(piece):
                return start
        return len(text)

    def others(self, spans: Iterable[TextSpan], text: str, ends: bool) -> list[TextSpan]:
        """Those that no allowed string holds, and that none may yet come to hold."""
        spans = list(spans)
        if not (spans and self._strings):
            return spans
        settled = len(text) if ends else self.open_from(text)
        return [each for each in spans if each[0] < settled and not self._holds(text, *each)]

    def _holds(self, text: str, start: int, end: int) -> bool:
        return any(
            each in text[max(end - len(each), 0) : start + len(each)]
            for each in self._strings
            if len(each) >= end - start
        )


allowed_of = lru_cache(maxsize=32)(AllowedStrings)
