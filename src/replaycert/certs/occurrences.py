"""Where a piece of text stands in a prompt."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Occurrence(NamedTuple):
    text: int
    """Which of the texts holds it."""
    end: int


def occurrences(piece: str, texts: Sequence[str]) -> list[Occurrence]:
    """If any is not part of a longer word, as "India" is of "Indiana", only those that are not."""
    found, whole = [], []
    for number, text in enumerate(texts):
        for start in _starts(piece, text):
            end = start + len(piece)
            found.append(Occurrence(number, end))
            if not (_is_inside_a_word(text, start) or _is_inside_a_word(text, end)):
                whole.append(found[-1])
    return whole or found


def _starts(piece: str, text: str) -> Iterator[int]:
    start = text.find(piece)
    while start >= 0:
        yield start
        start = text.find(piece, start + 1)


def _is_inside_a_word(text: str, cut: int) -> bool:
    """A script with no case may put no space between words, so there every cut may end one."""
    if not 0 < cut < len(text):
        return False
    return all(each.isdigit() or each.lower() != each.upper() for each in text[cut - 1 : cut + 1])
