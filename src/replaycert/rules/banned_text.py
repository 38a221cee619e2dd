"""The validator's matching of bans, as docs/log-format.md defines it.

It works on whole texts and shares no code with what steers. A text costs at most one binary
search for each character, however long the list is.
"""

import json
import re
import string
import unicodedata
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from replaycert.errors import BadInput
from replaycert.rules.automaton import Automaton
from replaycert.rules.presets import PRESETS, Span

LISTS_KEPT = 8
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
BETWEEN_BANS = "\ud800"
"""A list is normalised as one text. No ban holds this, since it is not valid text."""
WORD_START, WORD_END = "\x02", "\x03"
"""Put around each word of a normalised text, which has no control character of its own."""
OF_ASCII_WORDS = string.ascii_letters + string.digits
WORD_EDGE = re.compile(f"[{WORD_START}{WORD_END}]")
CONTROLS = {r"\n": "\n", r"\r": "\r", r"\t": "\t", '\\"': '"'}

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


class BanMatch(NamedTuple):
    key: str
    """`never`, `never_words` or `never_patterns`."""
    entry: str
    start: int
    end: int


class _RawMatch(NamedTuple):
    """A match, with its offsets in the text as it was read."""

    match: BanMatch
    marks: frozenset[str] | None
    is_unescaped: bool


class BanList:
    def __init__(
        self,
        never: Sequence[str],
        never_words: Sequence[str],
        never_patterns: Sequence[str] = (),
        allow: Sequence[str] = (),
    ) -> None:
        by_way: defaultdict[Normalisation, dict[str, str]] = defaultdict(dict)
        for bans, as_words in ((never, False), (never_words, True)):
            for way, spelling, ban in _spellings(bans, as_words):
                by_way[way].setdefault(spelling, ban)
        self._searches = {way: _StringSearch(bans) for way, bans in by_way.items()}
        self._never = frozenset(never)
        self._presets = [each for each in never_patterns if each in PRESETS]
        self._regexes = {each: automaton_of(each) for each in never_patterns if each not in PRESETS}
        self._allow = allow
        self._allowed = lru_cache(maxsize=None)(self._search_for_allowed)

    def found_in(self, text: str, before: str = "") -> str | None:
        """A ban that the text holds, or that it completes after the caller's text."""
        return next((each.match.entry for each in self._found(text, before)), None)

    def matches_in(self, text: str, before: str = "") -> list[BanMatch]:
        """In order, with those of one entry joined where they overlap. Offsets are the text's."""
        whole, matches = before + text, []
        unescaped = _unescaped(whole)
        in_whole = lru_cache(maxsize=None)(_OffsetMap)
        for (key, entry, start, end), marks, is_unescaped in self._found(text, before):
            if marks is not None:
                start, end = in_whole(unescaped if is_unescaped else whole, marks).of(start, end)
            if is_unescaped and unescaped != whole:
                start, end = in_whole(whole, None).of(start, end)
            matches.append(BanMatch(key, entry, max(start - len(before), 0), end - len(before)))
        joined: list[BanMatch] = []
        for each in sorted(matches):
            if joined and joined[-1][:2] == each[:2] and each.start < joined[-1].end:
                joined[-1] = joined[-1]._replace(end=max(joined[-1].end, each.end))
            else:
                joined.append(each)
        return sorted(joined, key=lambda each: (each.start, each.end))

    def _found(self, text: str, before: str) -> Iterator[_RawMatch]:
        plain = before, before + text
        unescaped = (_unescaped(before), _unescaped(plain[1])) if "\\" in plain[1] else plain
        readings = {False: plain}
        if unescaped != plain and (_is_like_json(text) or _is_like_json(before + text)):
            readings[True] = unescaped
        for way, search in self._searches.items():
            for is_unescaped, (given, whole) in readings.items():
                marks, read = way[0] if way else None, _read(whole, way)
                matches = self._of_strings(search, way, _kept_of(_read(given, way), read), read)
                for each in self._not_allowed(matches, marks, whole):
                    yield _RawMatch(each, marks, is_unescaped)
        if self._presets or self._regexes:
            yield from self._of_patterns(*unescaped, is_unescaped=True)
        if unescaped != plain and any(r"\\" in each for each in self._regexes):
            yield from self._of_patterns(*plain, is_unescaped=False)

    def _of_strings(
        self, search: "_StringSearch", way: Normalisation, given: int, read: str
    ) -> Iterator[BanMatch]:
        as_words = way is not None and way[1]
        edges: list[int] | None = None
        for ban, start, end in search.ending_after(given, read):
            if edges is None:
                edges = [each.start() for each in WORD_EDGE.finditer(read)] if as_words else []
            key = "never" if ban in self._never and not as_words else "never_words"
            yield BanMatch(key, ban, *(at - bisect_left(edges, at) for at in (start, end)))

    def _of_patterns(self, given: str, whole: str, is_unescaped: bool) -> Iterator[_RawMatch]:
        """A regex may name a mark of emphasis, so it also reads the text with them."""
        for marks in (EMPHASIS, frozenset[str]()) if self._regexes else (EMPHASIS,):
            read = _read(whole, (marks, False))
            kept = _kept_of(_read(given, (marks, False)), read) if given else 0
            found = {pattern: automaton.spans(read) for pattern, automaton in self._regexes.items()}
            if marks and is_unescaped:
                found |= {name: PRESETS[name](read, 0) for name in self._presets}
            matches = (
                BanMatch("never_patterns", entry, start, end)
                for entry, spans in found.items()
                for start, end in spans
                if end > kept
            )
            for each in self._not_allowed(matches, marks, whole):
                yield _RawMatch(each, marks, is_unescaped)

    def _not_allowed(
        self, matches: Iterator[BanMatch], marks: frozenset[str] | None, whole: str
    ) -> Iterator[BanMatch]:
        """Those that lie wholly in no string of `allow`."""
        starts: list[int] = []
        reaches: list[int] = []
        for match in matches:
            if self._allow and not reaches:
                search, read = self._allowed(marks), _read(whole, _as_string(marks))
                spans = sorted(each[1:] for each in search.ending_after(0, read)) if search else []
                starts = [start for start, _ in spans]
                reaches = list(accumulate((end for _, end in spans), max, initial=0))
            if not reaches or match.end > reaches[bisect_right(starts, match.start)]:
                yield match

    def _search_for_allowed(self, marks: frozenset[str] | None) -> "_StringSearch | None":
        spellings = {_read(each, _as_string(marks)): each for each in self._allow}
        spellings.pop("", None)
        return _StringSearch(spellings) if spellings else None


ban_list = lru_cache(maxsize=LISTS_KEPT)(BanList)


@lru_cache(maxsize=256)
def automaton_of(pattern: str) -> Automaton:
    """Refuses a character that no normalised text holds, since it would never match."""
    automaton = Automaton(pattern)
    for atom, places in automaton.atoms.items():
        character = CONTROLS.get(atom, atom)
        read = _normalised(character, frozenset())
        if len(character) == 1 and not (len(read) == 1 and automaton.places_of(read) & places):
            raise BadInput(f"a ban reads {character!r} as {read!r}, so write that in its place")
    return automaton


def banned_in_version_2(never: Sequence[str], text: str) -> bool:
    """Format version 2 ignored only letter case, and whether a ban's own accents are composed."""
    readings = [text, _unescaped(text)] if _is_like_json(text) else [text]
    forms = (unicodedata.normalize(form, ban) for ban in never for form in ("NFC", "NFD"))
    spellings = {each.casefold() for each in (*never, *forms)}
    return any(each in folded for folded in set(map(str.casefold, readings)) for each in spellings)


class _StringSearch:
    def __init__(self, bans: dict[str, str]) -> None:
        self._bans = bans
        self._sorted = sorted(bans)
        self._longest = max(map(len, bans))
        self._opening = re.compile(f"[{re.escape(''.join({each[0] for each in bans}))}]")
        self._kept_starts_in = lru_cache(PIECES_KEPT)(self._starts_in)
        self._shortest: list[str] = []
        """None begins with another, so only one can begin a given text: the last not above it."""
        for each in self._sorted:
            if not (self._shortest and each.startswith(self._shortest[-1])):
                self._shortest.append(each)

    def ending_after(self, given: int, text: str) -> Iterator[tuple[str, int, int]]:
        """Each ban that ends past the first `given` characters, with its start and its end."""
        if given == len(text):
            return
        for start in range(max(given - self._longest, 0), given):
            for each in self._beginning_with(text[start : given + 1]):
                if text.startswith(each, start):
                    yield self._bans[each], start, start + len(each)
        for first in range(given, len(text), PIECE):
            last = first + PIECE + self._longest
            starts_in = self._kept_starts_in if last < len(text) else self._starts_in
            for offset in starts_in(text[first:last]):
                start = first + offset
                for end in range(start + 1, min(start + self._longest, len(text)) + 1):
                    if text[start:end] in self._bans:
                        yield self._bans[text[start:end]], start, end

    def _starts_in(self, text: str) -> list[int]:
        """Of the bans that begin in its first `PIECE` characters."""
        starts = []
        for opening in self._opening.finditer(text, 0, PIECE):
            start = opening.start()
            rest = text[start : start + self._longest]
            if rest.startswith(self._shortest[bisect_right(self._shortest, rest) - 1]):
                starts.append(start)
        return starts

    def _beginning_with(self, start: str) -> Iterator[str]:
        for index in range(bisect_left(self._sorted, start), len(self._sorted)):
            if not self._sorted[index].startswith(start):
                return
            yield self._sorted[index]


class _OffsetMap:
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
    return len(_unescaped(piece) if marks is None else _normalised(piece, marks))


def _as_string(marks: frozenset[str] | None) -> Normalisation:
    return None if marks is None else (marks, False)


def _spellings(bans: Sequence[str], as_words: bool) -> Iterator[tuple[Normalisation, str, str]]:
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


def _read(text: str, way: Normalisation) -> str:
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
    normalised = _normalised(text, marks)
    return _in_words(normalised) if as_words else normalised


_kept_reading = lru_cache(PIECES_KEPT)(_reading)


def _normalised(text: str, marks: frozenset[str]) -> str:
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


def _in_words(text: str) -> str:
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


def _is_like_json(text: str) -> bool:
    return text.lstrip().startswith(("{", "[", '"'))


def _unescaped(text: str) -> str:
    return ESCAPE.sub(lambda escape: str(json.loads(f'"{escape[0]}"')), text)
