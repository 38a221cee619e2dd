"""The steering judge of bans. It reads the end of the reply's text, and knows no vocabulary.

Offsets are bytes from the start of the joiner, so those of a begun message are negative.
"""

import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from replaycert.certs.reply import text_start
from replaycert.common_prefix import shared_length
from replaycert.lazy import cached_property
from replaycert.model.masks.allowed import allowed_of
from replaycert.model.masks.folding import (
    EMPHASIS,
    MOST_ACCENTS,
    Folded,
    characters_of,
    fold,
    is_in_words,
)
from replaycert.model.masks.patterns import BanKind, PatternReading, readings_of
from replaycert.rules.rule import Rule

__all__ = ["BanMatcher", "BannedSpan", "Tail", "fold"]

LISTS_KEPT = 8
CUT_CHARACTERS = MOST_ACCENTS + 12
"""So many may be misread where reading starts part-way: an escape, or a letter's accents."""
LAST = "\U0010ffff" * 2
"""It sorts after every ban, so that a search always lands on a string."""
JSON_OPENINGS = "{", "[", '"'


class BannedSpan(NamedTuple):
    start: int
    end: int
    kind: BanKind = "string"


class _BanGroup:
    """The bans that read a text alike: without these marks of emphasis, or exactly if None."""

    def __init__(
        self, ignored: str | None, strings: set[str], words: set[str], allow: tuple[str, ...]
    ) -> None:
        self.ignored = ignored
        self.allowed = allowed_of(allow, ignored)
        self.strings = strings
        self.bans = [*sorted(strings | words), LAST]
        self.longest = max(map(len, strings | words))
        self._is_ascii = all(map(str.isascii, strings | words))
        self._open_strings, self._open_words = self._decomposed(strings), self._decomposed(words)

    def _decomposed(self, bans: set[str]) -> list[str]:
        if self._is_ascii or self.ignored is None:
            return [each for each in self.bans if each in bans] + [LAST]
        return [*sorted(unicodedata.normalize("NFD", each) for each in bans), LAST]

    def starts_in(self, text: str, first: int) -> Iterable[int]:
        places = range(first, len(text))
        return places if self.strings else [at for at in places if _is_boundary(text, at)]

    def spans(self, text: str, starts: Iterable[int], ends: bool) -> Iterator[tuple[int, int]]:
        bans, size = self.bans, len(text)
        for start in starts:
            index = 0
            for end in range(start + 1, size + 1):
                piece = text[start:end]
                index = bisect_left(bans, piece, index)
                if not bans[index].startswith(piece):
                    break
                if bans[index] == piece and (
                    piece in self.strings or _is_word(text, start, end, ends)
                ):
                    yield start, end

    def may_begin(self, text: str, start: int) -> bool:
        """Whether a ban may run from here to the end of the text, or past it."""
        piece = text[start:]
        if not (self._is_ascii or self.ignored is None):  # its last letter may take more accents
            piece = unicodedata.normalize("NFD", piece)
            while piece and unicodedata.combining(piece[-1]):
                piece = piece[:-1]
        if _begins_one_of(piece, self._open_strings):
            return True
        return _is_boundary(text, start) and _begins_one_of(piece, self._open_words)


class _GroupReading(NamedTuple):
    """The end of a text, as one group reads it."""

    group: _BanGroup
    decodes_escapes: bool
    folded: Folded
    unfinished: bytes
    end: int

    def then(self, more: bytes, ends: bool = False) -> "_GroupReading":
        offset = self.end - len(self.unfinished)
        characters, left = characters_of(self.unfinished + more, offset, self.decodes_escapes, ends)
        folded = self.folded.extended(characters, self.group.ignored)
        return _GroupReading(self.group, self.decodes_escapes, folded, left, self.end + len(more))

    def at_end_of(self, data: bytes) -> "_GroupReading":
        """Reads no more than the longest ban needs, and whatever is ignored among that."""
        needed = self.group.longest + 2 * self.group.allowed.longest + CUT_CHARACTERS
        size = needed + 16
        while True:
            cut = max(len(data) - size, 0)
            while self.decodes_escapes and cut and data[cut - 1] == ord("\\"):
                cut -= 1
            start = self._replace(folded=Folded(), unfinished=b"", end=self.end + cut)
            reading = (start if cut else self).then(data[cut:])
            if not cut or len(reading.folded.text) > needed:
                return reading._replace(folded=reading.folded.last(needed))
            size *= 4


class _OpenMatches:
    """A reading, and the places in it at which a match may have begun."""

    def __init__(self, reading: _GroupReading) -> None:
        self._reading = reading
        self._group, self._text = group, text = reading.group, reading.folded.text
        self._ascii = None if reading.unfinished else _ascii_folding(group.ignored)
        first = max(len(text) - group.longest - 1, 0)
        self._starts = [at for at in group.starts_in(text, first) if group.may_begin(text, at)]
        if group.allowed.longest:  # a match is open while an allowed string may come to hold it
            waiting = group.spans(text, group.starts_in(text, group.allowed.open_from(text)), False)
            self._starts = sorted({*self._starts, *(start for start, _ in waiting)})

    @property
    def open_from(self) -> int:
        reading = self._reading
        if self._starts:
            return reading.folded.spans[self._starts[0]][0]
        return reading.end - len(reading.unfinished)

    def matches(self, more: bytes, ends: bool) -> list[tuple[int, int]]:
        if self._is_plainly_clear(more, ends):
            return []
        folded = self._reading.then(more, ends).folded
        same = shared_length(self._text, folded.text)
        starts = [*self._starts, *self._group.starts_in(folded.text, same)]
        found = self._group.spans(folded.text, starts, ends)
        spans = self._group.allowed.others(found, folded.text, ends)
        return [(folded.spans[start][0], folded.spans[end - 1][1]) for start, end in spans]

    def _is_plainly_clear(self, more: bytes, ends: bool) -> bool:
        """Most tokens are ASCII and match nothing, which is quick to see without offsets."""
        if self._ascii is None or not more.isascii():
            return False
        text = self._text + more.translate(*self._ascii).decode()
        if "  " in text or (self._reading.decodes_escapes and b"\\" in more):
            return False
        starts = [*self._starts, *self._group.starts_in(text, len(self._text))]
        return next(self._group.spans(text, starts, ends), None) is None


class BanMatcher:
    """A rule's bans, for replies that follow the caller's `begun` text and then the joiner.

    With `begun` None the caller gave neither, and the joiner is no part of what is judged.
    """

    def __init__(
        self, rule: Rule, joiner: bytes = b"", begun: str | None = None, thinks: bool = False
    ) -> None:
        self._has_later_json = thinks and rule.json_schema is not None
        self.joiner = joiner
        self.skips_joiner = begun is None
        begun = begun or ""
        self._opening = begun.lstrip()[:1]
        allow, data = tuple(rule.allow), begun.encode()
        groups = _groups_of(tuple(rule.never), tuple(rule.never_words), allow)
        self._patterns = readings_of(tuple(rule.never_patterns), allow, data)
        self._begun = [
            _GroupReading(group, decodes_escapes, Folded(), b"", -len(data)).at_end_of(data)
            for group in groups
            for decodes_escapes in (False, True)
        ]
        self.has_backslash = "\\" in begun

    def after(self, said: bytes, earlier: "Tail | None" = None) -> "Tail":
        """`said` starts at the joiner, and is taken to hold no complete match.

        The tail of an `earlier` step saves reading it all.
        """
        if earlier and len(earlier.said) >= len(self.joiner) and said.startswith(earlier.said):
            patterns = [each.then(said[len(earlier.said) :]) for each in earlier.patterns]
        else:
            first = self._first(said)
            patterns = [each._replace(end=first).then(said[first:]) for each in self._patterns]
        return Tail(self, said, patterns)

    def readings(self, said: bytes, decodes_escapes: bool) -> list[_OpenMatches]:
        alike = (each for each in self._begun if each.decodes_escapes == decodes_escapes)
        first = self._first(said)
        return [_OpenMatches(each._replace(end=first).at_end_of(said[first:])) for each in alike]

    def _first(self, said: bytes) -> int:
        return text_start(said, self.joiner) if self.skips_joiner else 0

    def is_json(self, said: bytes) -> bool:
        """Whether the reply, or the whole message, begins as JSON does, or its answer will."""
        if self._has_later_json:
            return True
        own = _opening_of(said, text_start(said, self.joiner))
        return own in JSON_OPENINGS or (self._opening or _opening_of(said, 0)) in JSON_OPENINGS


class Tail:
    """The end of a reply so far."""

    def __init__(self, banned: BanMatcher, said: bytes, patterns: list[PatternReading]) -> None:
        self._banned, self.said, self.patterns = banned, said, patterns
        self._readings = banned.readings(said, decodes_escapes=False)
        self._is_in_joiner = banned.skips_joiner and len(said) < len(banned.joiner)
        self._has_backslash = banned.has_backslash or b"\\" in said

    @property
    def open_from(self) -> int:
        """The least offset at which a match that is not yet complete may have begun."""
        has_escapes = self._has_backslash and self._banned.is_json(self.said)
        readings = self._with_escapes if has_escapes else self._readings
        return max(
            min([each.open_from for each in readings] + [each.open_from for each in self.patterns]),
            0,
        )

    def match(self, more: bytes, ends: bool) -> BannedSpan | None:
        """The earliest match in the text with these bytes, unless it is all the caller's.

        A word is complete once a boundary follows it, or the text `ends`.
        """
        if self._is_in_joiner:
            whole = self.said + more
            first = text_start(whole, self._banned.joiner)
            if first > len(self.said):
                return self._banned.after(whole[:first]).match(whole[first:], ends)
        readings = self._readings
        if (self._has_backslash or b"\\" in more) and self._banned.is_json(self.said + more):
            readings = self._with_escapes
        found = [BannedSpan(*span) for each in readings for span in each.matches(more, ends)]
        for pattern in self.patterns:
            found += [BannedSpan(*each) for each in pattern.matches(more, ends)]
        if not found:
            return None
        own = text_start(self.said + more, self._banned.joiner)
        ours = (each._replace(start=max(each.start, 0)) for each in found if each.end > own)
        return min(ours, default=None)

    @cached_property
    def _with_escapes(self) -> list[_OpenMatches]:
        return [*self._readings, *self._banned.readings(self.said, decodes_escapes=True)]


@lru_cache(maxsize=LISTS_KEPT)
def _groups_of(
    strings: tuple[str, ...], words: tuple[str, ...], allow: tuple[str, ...]
) -> list[_BanGroup]:
    found: defaultdict[str | None, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
    for ignored, ban in map(_as_matched, strings):
        found[ignored][0].add(ban)
    for ignored, ban in map(_as_matched, words):
        if ignored is None:
            found[ignored][0].add(ban)
        else:
            found[ignored][1].add(ban.strip(" "))
    return [_BanGroup(ignored, *bans, allow) for ignored, bans in found.items()]


def _as_matched(ban: str) -> tuple[str | None, str]:
    """A mark of emphasis that the ban itself holds is not ignored, or `a**` would ban `a`."""
    folded = fold(ban, "")
    if folded.isalnum() and ban.isalnum():
        return EMPHASIS, folded
    if not (any(map(str.isalnum, ban)) and any(map(str.isalnum, folded))):
        return None, ban
    return "".join(mark for mark in EMPHASIS if mark not in folded), folded


@lru_cache
def _ascii_folding(ignored: str | None) -> tuple[bytes | None, bytes]:
    """The arguments of `bytes.translate`."""
    if ignored is None:
        return None, b""
    folded = [fold(chr(byte), ignored).encode() for byte in range(128)]
    table = b"".join(each or b"?" for each in folded).ljust(256)
    return table, bytes(byte for byte, each in enumerate(folded) if not each)


def _opening_of(data: bytes, start: int) -> str:
    """Its first character that is not white space."""
    size = 16
    while True:
        opening = data[start : start + size].decode(errors="ignore").lstrip()[:1]
        if opening or start + size >= len(data):
            return opening
        size *= 4


def _begins_one_of(piece: str, bans: list[str]) -> bool:
    return bans[bisect_left(bans, piece)].startswith(piece)


def _is_boundary(text: str, at: int) -> bool:
    return at == 0 or not (is_in_words(text[at - 1]) and is_in_words(text[at]))


def _is_word(text: str, start: int, end: int, ends: bool) -> bool:
    if not _is_boundary(text, start):
        return False
    if end < len(text):
        return _is_boundary(text, end)
    return ends or not is_in_words(text[-1])
