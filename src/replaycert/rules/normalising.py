"""How the validator reads a text before it looks for bans, and the way back to its offsets."""

import json
import re
import string
import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import accumulate, pairwise

from replaycert.rules.presets import Span

PIECE, PIECES_KEPT = 2048, 1024
"""A reply is judged again at each segment, so what was found in its earlier pieces is kept."""
PLACES_APART = 64
"""A match is placed by a binary search within a stretch of about so many characters."""
SEAM = re.compile("(?<=[A-Za-z]) |(?<=[\u4e00-\u9fff])[\u4e00-\u9fff]")
"""No way of reading a text reaches across the start of this."""
EMPHASIS = frozenset("*_`~")
MOST_ACCENTS = 30
"""In a row. More are dropped, since putting them in order is not linear in time."""
ESCAPE = re.compile(r"""(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]""")
WORD_START, WORD_END = "\x02", "\x03"
"""Put around each word of a normalised text, which has no control character of its own."""
OF_ASCII_WORDS = string.ascii_letters + string.digits
WORD_EDGE = re.compile(f"[{WORD_START}{WORD_END}]")

QUOTES = frozenset(
    "\"'\xab\xb4\xbb\u02b9\u02ba\u02bb\u02bc\u02bd\u02ee\u2018\u2019\u201a\u201b\u201c\u201d\u201e"
    "\u201f\u2032\u2033\u2034\u2035\u2036\u2037\u2039\u203a\u275b\u275c\u275d\u275e\u300c\u300d"
    "\u300e\u300f\u301d\u301e\u301f"
)
LIKE = dict.fromkeys(QUOTES, "'") | {"\u0131": "i", "\u2043": "-", "\u2212": "-", "\u2800": " "}
SIGNS = "™℠"
"""Spelt out, they would be read as the end of the word that they follow."""
IGNORABLE = (
    *((0x34F, 0x34F), (0x115F, 0x1160), (0x17B4, 0x17B5), (0x180B, 0x180F), (0x2065, 0x2065)),
    *((0xFE00, 0xFE0F), (0xFFF0, 0xFFF8), (0xE0000, 0xE0FFF)),
)
WITHOUT_SPACES = (
    *((0xE00, 0x109F), (0x1100, 0x11FF), (0x1780, 0x17FF), (0x2E80, 0xA4CF), (0xAC00, 0xD7FF)),
    *((0xF900, 0xFAFF), (0x20000, 0x3FFFF)),
)

Normalisation = tuple[frozenset[str], bool] | None
"""How a text is read: without which marks, and whether as words. None is as it stands."""


def read_as(text: str, way: Normalisation) -> str:
    if way is None or not text:
        return text
    pieces, start = [], 0
    for seam in _seams(text, PIECE):
        pieces.append(_kept_reading(text[start:seam], way))
        start = seam
    return "".join([*pieces, _reading(text[start:], way)])


def _seams(text: str, apart: int) -> Iterator[int]:
    start = 0
    while seam := SEAM.search(text, start + apart):
        start = seam.start()
        yield start


def _reading(text: str, way: tuple[frozenset[str], bool]) -> str:
    marks, as_words = way
    plain = normalised(text, marks)
    return in_words(plain) if as_words else plain


_kept_reading = lru_cache(PIECES_KEPT)(_reading)


def normalised(text: str, marks: frozenset[str]) -> str:
    if text.isascii():
        return re.sub("  +", " ", text.translate(_ascii_table(marks)))
    text = text.translate({ord(each): _decomposed(each) for each in set(text)})
    text = text.translate(dict.fromkeys(map(ord, marks)))
    text = re.sub("  +", " ", re.sub("i\u0307+", "i", text))
    accents = _class_of(text, unicodedata.combining)
    if accents:
        text = re.sub(f"({accents}{{{MOST_ACCENTS}}}){accents}+", r"\1", text)
    return unicodedata.normalize("NFC", text)


@cache
def _ascii_table(marks: frozenset[str]) -> dict[int, str | None]:
    parts = {code: _decomposed(chr(code)) for code in range(128)}
    return {code: part if part and part not in marks else None for code, part in parts.items()}


def in_words(text: str) -> str:
    # With all of ASCII's, most texts share one regex, which is compiled once.
    letters = f"[{OF_ASCII_WORDS}]"
    if not text.isascii():
        letters = _class_of(text + OF_ASCII_WORDS, _is_of_a_spaced_word)
    pieces = re.split(f"({letters}+)", text)
    pieces[1::2] = [WORD_START + word + WORD_END for word in pieces[1::2]]
    return "".join(pieces)


def _class_of(text: str, is_wanted: Callable[[str], object]) -> str:
    """A regex for those of its characters, since `re` knows no Unicode properties."""
    wanted = "".join(sorted(filter(is_wanted, set(text))))
    return f"[{re.escape(wanted)}]" if wanted else ""


@lru_cache(maxsize=2**14)
def _decomposed(character: str) -> str:
    if character in QUOTES or character in SIGNS:
        return LIKE.get(character, character)
    once = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    parts = []
    for part in unicodedata.normalize("NFKD", once.casefold()):
        category = unicodedata.category(part)
        if part.isspace():
            parts.append(" ")
        elif category == "Pd":
            parts.append("-")
        elif category not in ("Cc", "Cf") and not _is_within(part, IGNORABLE):
            parts.append(LIKE.get(part, part))
    return "".join(parts)


@lru_cache(maxsize=2**14)
def _is_of_a_spaced_word(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN" and not _is_within(character, WITHOUT_SPACES)


def _is_within(character: str, ranges: Sequence[tuple[int, int]]) -> bool:
    return any(first <= ord(character) <= last for first, last in ranges)


def is_like_json(text: str) -> bool:
    return text.lstrip().startswith(("{", "[", '"'))


def unescape(text: str) -> str:
    return ESCAPE.sub(lambda escape: str(json.loads(f'"{escape[0]}"')), text)


class OffsetMap:
    """From offsets in a text as it is read to its own: without these marks, or else unescaped."""

    def __init__(self, text: str, marks: frozenset[str] | None) -> None:
        self._text, self._marks = text, marks
        if marks is None:
            cuts = [at for escape in ESCAPE.finditer(text) for at in escape.span()]
        else:
            cuts = list(_seams(text, PLACES_APART))
        self._cuts = [0, *cuts, len(text)]
        sizes = (_size_as_read(text[start:end], marks) for start, end in pairwise(self._cuts))
        self._read_cuts = list(accumulate(sizes, initial=0))

    def of(self, start: int, end: int) -> Span:
        return self._character(start)[0], self._character(end - 1)[1]

    def _character(self, at: int) -> Span:
        """What the character at this offset was read from."""
        index = bisect_right(self._read_cuts, at) - 1
        first, last = self._cuts[index : index + 2]
        if self._marks is None and index % 2:  # escapes
            return first, last
        end = bisect_right(
            range(last),
            at - self._read_cuts[index],
            lo=first,
            key=lambda cut: _size_as_read(self._text[first:cut], self._marks),
        )
        return end - 1, end


def _size_as_read(piece: str, marks: frozenset[str] | None) -> int:
    return len(unescape(piece) if marks is None else normalised(piece, marks))
