"""The validator's matching of bans, as docs/log-format.md defines it.

It works on whole texts and shares no code with what steers. A text costs at most one binary
search for each character, however long the list is.
"""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from replaycert.errors import BadInput
from replaycert.rules.automaton import Automaton
from replaycert.rules.normalising import (
    EMPHASIS,
    PIECE,
    PIECES_KEPT,
    WORD_EDGE,
    Normalisation,
    OffsetMap,
    in_words,
    is_like_json,
    normalised,
    read_as,
    unescape,
)
from replaycert.rules.presets import PRESETS

LISTS_KEPT = 8
BETWEEN_BANS = "\ud800"
"""A list is normalised as one text. No ban holds this, since it is not valid text."""
CONTROLS = {r"\n": "\n", r"\r": "\r", r"\t": "\t", '\\"': '"'}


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
        unescaped = unescape(whole)
        in_whole = lru_cache(maxsize=None)(OffsetMap)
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
        unescaped = (unescape(before), unescape(plain[1])) if "\\" in plain[1] else plain
        readings = {False: plain}
        if unescaped != plain and (is_like_json(text) or is_like_json(before + text)):
            readings[True] = unescaped
        for way, search in self._searches.items():
            for is_unescaped, (given, whole) in readings.items():
                marks, read = way[0] if way else None, read_as(whole, way)
                matches = self._of_strings(search, way, _kept_of(read_as(given, way), read), read)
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
            read = read_as(whole, (marks, False))
            kept = _kept_of(read_as(given, (marks, False)), read) if given else 0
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
                search, read = self._allowed(marks), read_as(whole, _as_string(marks))
                spans = sorted(each[1:] for each in search.ending_after(0, read)) if search else []
                starts = [start for start, _ in spans]
                reaches = list(accumulate((end for _, end in spans), max, initial=0))
            if not reaches or match.end > reaches[bisect_right(starts, match.start)]:
                yield match

    def _search_for_allowed(self, marks: frozenset[str] | None) -> "_StringSearch | None":
        spellings = {read_as(each, _as_string(marks)): each for each in self._allow}
        spellings.pop("", None)
        return _StringSearch(spellings) if spellings else None


ban_list = lru_cache(maxsize=LISTS_KEPT)(BanList)


@lru_cache(maxsize=256)
def automaton_of(pattern: str) -> Automaton:
    """Refuses a character that no normalised text holds, since it would never match."""
    automaton = Automaton(pattern)
    for atom, places in automaton.atoms.items():
        character = CONTROLS.get(atom, atom)
        read = normalised(character, frozenset())
        if len(character) == 1 and not (len(read) == 1 and automaton.places_of(read) & places):
            raise BadInput(f"a ban reads {character!r} as {read!r}, so write that in its place")
    return automaton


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


def _as_string(marks: frozenset[str] | None) -> Normalisation:
    return None if marks is None else (marks, False)


def _spellings(bans: Sequence[str], as_words: bool) -> Iterator[tuple[Normalisation, str, str]]:
    if not bans:
        return
    joined = normalised(BETWEEN_BANS.join(bans), frozenset())
    spellings = (in_words(joined) if as_words else joined).split(BETWEEN_BANS)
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
