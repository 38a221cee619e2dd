"""The validator's matching of bans, as docs/rules.md describes it.

It works on whole texts and shares no code with what steers. A text costs one binary search for
each character, however long the list is.
"""

import json
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

LISTS_KEPT = 8
PIECE, PIECES_KEPT = 2048, 1024
"""A reply is judged again at each segment, so what was found in its earlier pieces is kept."""
SEAM = re.compile("(?<=[A-Za-z]) |(?<=[\u4e00-\u9fff])[\u4e00-\u9fff]")
"""No way of reading a text reaches across the start of this."""
EMPHASIS = frozenset("*_`~")
MOST_ACCENTS = 30
"""In a row. More are dropped, since putting them in order is not linear in time."""
ESCAPE = re.compile(r"""(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]""")
BETWEEN_BANS = "\ud800"
"""A list is normalised as one text. No ban holds this, since it is not valid text."""
WORD_START, WORD_END = "\x02", "\x03"
"""Put around each word of a normalised text, which has no control character of its own."""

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

Way = tuple[frozenset[str], bool] | None
"""How a text is read: without which marks, and whether as words. None is as it stands."""


class BanList:
    def __init__(self, never: Sequence[str], never_words: Sequence[str]) -> None:
        by_way: defaultdict[Way, dict[str, str]] = defaultdict(dict)
        for bans, as_words in ((never, False), (never_words, True)):
            for way, spelling, ban in _spellings(bans, as_words):
                by_way[way].setdefault(spelling, ban)
        self._searches = {way: _Search(bans) for way, bans in by_way.items()}

    def found_in(self, text: str, before: str = "") -> str | None:
        """A ban that the text holds, or that it completes after the caller's text."""
        readings = [(before, before + text)]
        if "\\" in before + text and (_is_like_json(text) or _is_like_json(before + text)):
            readings.append((_unescaped(before), _unescaped(before + text)))
        for way, search in self._searches.items():
            for given, whole in readings:
                read = _read(whole, way)
                found = search.ending_after(_kept_of(_read(given, way), read), read)
                if found:
                    return found
        return None


@lru_cache(maxsize=LISTS_KEPT)
def ban_list(never: tuple[str, ...], never_words: tuple[str, ...]) -> BanList:
    return BanList(never, never_words)


def banned_in_version_2(never: Sequence[str], text: str) -> bool:
    """Format version 2 ignored only letter case, and whether a ban's own accents are composed."""
    readings = [text, _unescaped(text)] if _is_like_json(text) else [text]
    forms = (unicodedata.normalize(form, ban) for ban in never for form in ("NFC", "NFD"))
    spellings = {each.casefold() for each in (*never, *forms)}
    return any(each in folded for folded in set(map(str.casefold, readings)) for each in spellings)


class _Search:
    def __init__(self, bans: dict[str, str]) -> None:
        self._bans = bans
        self._sorted = sorted(bans)
        self._longest = max(map(len, bans))
        self._kept_first_in = lru_cache(PIECES_KEPT)(self._first_in)
        self._shortest: list[str] = []
        """None begins with another, so only one can begin a given text: the last not above it."""
        for each in self._sorted:
            if not (self._shortest and each.startswith(self._shortest[-1])):
                self._shortest.append(each)

    def ending_after(self, given: int, text: str) -> str | None:
        if given == len(text):
            return None
        for start in range(max(given - self._longest, 0), given):
            for each in self._beginning_with(text[start : given + 1]):
                if text.startswith(each, start):
                    return self._bans[each]
        for start in range(given, len(text), PIECE):
            end = start + PIECE + self._longest
            found = (self._kept_first_in if end < len(text) else self._first_in)(text[start:end])
            if found:
                return found
        return None

    def _first_in(self, text: str) -> str | None:
        """Of those that begin in its first `PIECE` characters."""
        for start in range(min(len(text), PIECE)):
            rest = text[start : start + self._longest]
            nearest = self._shortest[bisect_right(self._shortest, rest) - 1]
            if rest.startswith(nearest):
                return self._bans[nearest]
        return None

    def _beginning_with(self, start: str) -> Iterator[str]:
        for index in range(bisect_left(self._sorted, start), len(self._sorted)):
            if not self._sorted[index].startswith(start):
                return
            yield self._sorted[index]


def _spellings(bans: Sequence[str], as_words: bool) -> Iterator[tuple[Way, str, str]]:
    if not bans:
        return
    joined = _normalised(BETWEEN_BANS.join(bans), frozenset())
    spellings = (_in_words(joined) if as_words else joined).split(BETWEEN_BANS)
    usual = EMPHASIS, as_words
    for ban, spelling in zip(bans, spellings, strict=True):
        if ban.isascii() and ban.isalnum():
            yield usual, spelling, ban
        elif any(map(str.isalnum, ban)) and any(map(str.isalnum, spelling)):
            way = EMPHASIS.difference(spelling), as_words
            yield way, spelling.strip(" ") if as_words else spelling, ban
        else:
            yield None, ban, ban


def _kept_of(given: str, whole: str) -> int:
    """How much of the caller's text reads as it did, now that the reply follows it."""
    return bisect_left(
        range(len(given)), True, key=lambda at: not whole.startswith(given[: at + 1])
    )


def _read(text: str, way: Way) -> str:
    if way is None:
        return text
    pieces, start = [], 0
    while seam := SEAM.search(text, start + PIECE):
        pieces.append(_kept_reading(text[start : seam.start()], way))
        start = seam.start()
    return "".join([*pieces, _reading(text[start:], way)])


def _reading(text: str, way: tuple[frozenset[str], bool]) -> str:
    marks, as_words = way
    normalised = _normalised(text, marks)
    return _in_words(normalised) if as_words else normalised


_kept_reading = lru_cache(PIECES_KEPT)(_reading)


def _normalised(text: str, marks: frozenset[str]) -> str:
    text = text.translate({ord(each): _decomposed(each) for each in set(text)})
    text = text.translate(dict.fromkeys(map(ord, marks)))
    text = re.sub("  +", " ", re.sub("i\u0307+", "i", text))
    accents = _class_of(text, unicodedata.combining)
    if accents:
        text = re.sub(f"({accents}{{{MOST_ACCENTS}}}){accents}+", r"\1", text)
    return unicodedata.normalize("NFC", text)


def _in_words(text: str) -> str:
    letters = _class_of(text, _is_of_a_spaced_word)
    if not letters:
        return text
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


def _is_like_json(text: str) -> bool:
    return text.lstrip().startswith(("{", "[", '"'))


def _unescaped(text: str) -> str:
    return ESCAPE.sub(lambda escape: str(json.loads(f'"{escape[0]}"')), text)
