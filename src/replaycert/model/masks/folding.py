"""Text as bans see it, read a character at a time so that each keeps its place in the reply.

docs/log-format.md lists what is ignored. The validator does the same with code of its own.
"""

import codecs
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from replaycert.common_prefix import shared_length

EMPHASIS = "*_`~"
MOST_ACCENTS = 30
"""On one letter. More are ignored, since sorting them is not linear in time."""

QUOTE = re.compile(
    "[\"'\xb4\u02b9-\u02bd\u02ee\u201a\u201e\u2032-\u2037\u275b-\u275e\u300c-\u300f"
    "\u301d-\u301f\xab\xbb\u2018-\u201f\u2039\u203a]"
)
INVISIBLE = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2065\ufe00-\ufe0f\ufff0-\ufff8"
    "\U000e0000-\U000e0fff]"
)
"""Unicode's default ignorables, but for those of the category Cf."""
UNSPACED = re.compile(
    "[\u0e00-\u109f\u1100-\u11ff\u1780-\u17ff\u2e80-\ua4cf\uac00-\ud7ff\uf900-\ufaff"
    "\U00020000-\U0003ffff]"
)
"""Thai, Lao, Tibetan, Burmese, Khmer, Chinese and Japanese, and Korean for its particles."""
ESCAPE = re.compile(
    r'\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt]'
)
OPEN_ESCAPE = re.compile(r"(?:\\u[dD][89abAB][0-9a-fA-F]{2})?(?:\\(?:u[0-9a-fA-F]{0,3})?)?")
ESCAPED = dict(zip('"\\/bfnrt', '"\\/\b\f\n\r\t', strict=True))

Character = tuple[str, int, int]
"""With the offsets of its first byte, and of the byte after its last."""


def fold(text: str, ignored: str = EMPHASIS) -> str:
    """The normalised text, without these marks of emphasis."""
    if text.isascii() and text.isalnum():
        return text.lower()
    return Folded().extended(((each, 0, 0) for each in text), ignored).text


class Folded(NamedTuple):
    text: str = ""
    spans: tuple[tuple[int, int], ...] = ()
    """For each character, the bytes that it was folded from."""
    letter: str = ""
    """The last letter and its accents as they came, since another accent may yet join them."""

    def extended(self, characters: Iterable[Character], ignored: str | None) -> "Folded":
        """With `ignored` None, nothing is folded."""
        text, spans, letter = list(self.text), list(self.spans), self.letter
        for character, start, end in characters:
            for part in character if ignored is None else _parts(character):
                if ignored is not None and (part in ignored or _is_spare(part, letter)):
                    continue
                if ignored is None or not letter or not _joins(part, letter):
                    text.append(part)
                    spans.append((start, end))
                    letter = part
                    continue
                was, now = (unicodedata.normalize("NFC", each) for each in (letter, letter + part))
                first, same = len(text) - len(was), shared_length(was, now)
                changed_from = spans[first + same][0] if same < len(was) else start
                spans[first + same :] = [(changed_from, end)] * (len(now) - same)
                text[first:] = now
                letter += part
        return Folded("".join(text), tuple(spans), letter)

    def last(self, size: int) -> "Folded":
        return Folded(self.text[-size:], self.spans[-size:], self.letter)


def characters_of(
    data: bytes, offset: int, decodes_escapes: bool, ends: bool
) -> tuple[list[Character], bytes]:
    """The whole characters, and the bytes of a last one, or an escape, that is not finished."""
    text, _ = codecs.utf_8_decode(data, "surrogateescape", False)
    characters, place, at = [], 0, offset
    while place < len(text):
        character = spelt = text[place]
        if decodes_escapes and character == "\\":
            if not ends and OPEN_ESCAPE.fullmatch(text, place):
                break
            escape = ESCAPE.match(text, place)
            if escape:
                character, spelt = _unescaped(escape[0]), escape[0]
        size = len(spelt.encode(errors="surrogateescape"))
        characters.append((character, at, at + size))
        place, at = place + len(spelt), at + size
    return characters, data[at - offset :]


@lru_cache(maxsize=2**14)
def is_in_words(character: str) -> bool:
    """Whether it makes one word with another such character beside it."""
    is_letter = character.isalnum() or unicodedata.category(character).startswith("M")
    return is_letter and not UNSPACED.match(character)


def _unescaped(escape: str) -> str:
    if escape[1] != "u":
        return ESCAPED[escape[1]]
    return bytes.fromhex(escape.replace("\\u", "")).decode("utf-16-be", "surrogatepass")


@lru_cache(maxsize=2**14)
def _parts(character: str) -> str:
    if QUOTE.match(character):
        return "'"
    if character in "™℠":  # as letters they would lengthen the word before them
        return character
    for _ in range(2):
        character = unicodedata.normalize("NFKD", character).casefold()
    return "".join(map(_plain, unicodedata.normalize("NFKD", character)))


def _plain(character: str) -> str:
    category = unicodedata.category(character)
    if character.isspace() or character == "\u2800":
        return " "
    if category in ("Cc", "Cf") or INVISIBLE.match(character):
        return ""
    if category == "Pd" or character in "\u2043\u2212":
        return "-"
    if QUOTE.match(character):
        return "'"
    return "i" if character == "\u0131" else character


def _is_spare(part: str, letter: str) -> bool:
    """A second space, the dot of a Turkish capital I, or one accent too many."""
    if (letter[-1:], part) in ((" ", " "), ("i", "\u0307")):
        return True
    accents = (letter + part)[-MOST_ACCENTS - 1 :]
    return len(accents) > MOST_ACCENTS and all(map(unicodedata.combining, accents))


def _joins(part: str, letter: str) -> bool:
    """Whether it is an accent, or composes with the letter as the parts of a syllable do."""
    if part.isascii():
        return False
    if unicodedata.combining(part):
        return True
    last = unicodedata.normalize("NFC", letter)[-1]
    return len(unicodedata.normalize("NFC", last + part)) == 1
