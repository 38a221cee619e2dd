"""The steering judge of `never_patterns`: which matches a text has, and which it may yet have.

A match has no bound on its length, so each step goes on from the last one's reading.
"""

import re
import threading
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Literal, NamedTuple, Protocol

from llguidance import LLMatcher, LLTokenizer

from replaycert.errors import BadInput
from replaycert.model.masks.allowed import AllowedStrings, TextSpan, allowed_of
from replaycert.model.masks.folding import EMPHASIS, Folded, characters_of
from replaycert.rules.presets import IN_A_MAILBOX, IN_A_URL, PRESETS

CONTEXT = 40
"""So many characters are kept before the first that is open, beside any that `allow` needs."""
UNFINISHED = {
    "email": rf"(?:{IN_A_MAILBOX}|@)*",
    "url": rf"{IN_A_URL}*",
    "phone": r"(?:[\d ().+-]*\d[+(]*|[+(]*)",
    "card": r"(?:[\d .-]*\d)?",
    "iban": r"(?:[ -]?(?:[a-z\d][ -]?){0,30}\d\d ?[a-z]{2}|\d? ?[a-z]{2}|[a-z])(?![a-z\d])|",
}
"""Backwards from a text's end: all that more text could make a match of, or could change."""
PERSONAL_DIGITS = 7
"""The fewest of a phone number. A regex can match a part of a card before `card` sees it whole."""
SURROGATE = re.compile("[\ud800-\udfff]")

BanKind = Literal["personal", "pattern", "string"]
"""Of a ban. Nothing may be said in place of what is personal: a long number, or what a preset
other than `url` finds."""


class _Pattern(Protocol):
    kind: BanKind

    def open_from(self, text: str, first: int) -> int:
        """The least index, from `first` on, at which a match may begin that is not yet settled."""

    def spans(self, text: str, first: int, judged: int, ends: bool) -> Iterator[TextSpan]:
        """The matches from `first` on that more text would leave as they are.

        It may leave out those in the characters that are `judged`, and any inside a longer one.
        """


class _Preset:
    def __init__(self, name: str) -> None:
        self._spans, self._unfinished = PRESETS[name], re.compile(UNFINISHED[name])
        self.kind: BanKind = "pattern" if name == "url" else "personal"

    def open_from(self, text: str, first: int) -> int:
        unfinished = next(self._unfinished.finditer(text[::-1]))
        return max(len(text) - unfinished.end(), first)

    def spans(self, text: str, first: int, judged: int, ends: bool) -> Iterator[TextSpan]:
        for start, end in self._spans(text, first):
            if ends or start < self.open_from(text, first):
                yield start, end


class _Regex:
    """llguidance says how many bytes of a text a match could begin with."""

    kind: BanKind = "pattern"

    def __init__(self, pattern: str) -> None:
        self._lock = threading.Lock()
        self._alone, self._ending, self._within = (
            _matcher(pattern, f"(?is){before}(?:{pattern}){after}")
            for before, after in (("", ""), (".*", ""), (".*", ".*"))
        )

    def open_from(self, text: str, first: int) -> int:
        """The last letter is not judged, since it may yet take an accent."""
        settled = text[:-1]
        starts = range(first, len(settled))
        found = (at for at in starts if self._fits(self._alone, settled[at:], is_whole=False))
        return next(found, max(len(settled), first))

    def spans(self, text: str, first: int, judged: int, ends: bool) -> Iterator[TextSpan]:
        if not self._fits(self._within, text[first:], is_whole=True):
            return
        for end in range(max(first, judged) + 1, len(text) + 1):
            if self._fits(self._ending, text[first:end], is_whole=True):
                for start in range(first, end):
                    if self._fits(self._alone, text[start:end], is_whole=True):
                        yield start, end
                        break

    def _fits(self, matcher: LLMatcher, text: str, is_whole: bool) -> bool:
        """Where llguidance gives up, the text stays open, and the validator has the last word."""
        tokens = list(SURROGATE.sub("\ufffd", text).encode())
        if is_whole:
            tokens.append(_bytes().eos_token)
        with self._lock:
            fits = matcher.validate_tokens(tokens) == len(tokens)
            return not is_whole if matcher.is_error() else fits


class _PatternGroup(NamedTuple):
    """Some patterns, and how they read a text."""

    patterns: tuple[_Pattern, ...]
    ignored: str
    decodes_escapes: bool
    allowed: AllowedStrings


class PatternReading(NamedTuple):
    """The end of a text, from a little before any match that is still open."""

    way: _PatternGroup
    firsts: tuple[int, ...]
    """For each pattern, the least index at which a match is not yet settled."""
    end: int
    folded: Folded = Folded()
    unfinished: bytes = b""

    @property
    def open_from(self) -> int:
        spans, first = self.folded.spans, min(self.firsts)
        return spans[first][0] if first < len(spans) else self.end - len(self.unfinished)

    def then(self, more: bytes) -> "PatternReading":
        """With bytes that complete no match."""
        way, (folded, unfinished) = self.way, self._read(more, ends=False)
        text, firsts = folded.text, []
        may_be_allowed = way.allowed.open_from(text)
        for pattern, first in zip(way.patterns, self.firsts, strict=True):
            starts = [pattern.open_from(text, first)]
            if may_be_allowed < len(text):
                spans = pattern.spans(text, first, may_be_allowed, ends=False)
                starts += [start for start, _ in spans if start >= may_be_allowed]
            firsts.append(min(starts))
        cut = max(min(firsts) - CONTEXT - way.allowed.longest, 0)
        kept = Folded(text[cut:], folded.spans[cut:], folded.letter)
        moved = tuple(each - cut for each in firsts)
        return PatternReading(way, moved, self.end + len(more), kept, unfinished)

    def matches(self, more: bytes, ends: bool) -> Iterator[tuple[int, int, BanKind]]:
        """With offsets of bytes."""
        way, (folded, _) = self.way, self._read(more, ends)
        judged = len(self.folded.text) - len(self.folded.letter) - way.allowed.longest
        for pattern, first in zip(way.patterns, self.firsts, strict=True):
            spans = pattern.spans(folded.text, first, judged, ends)
            for start, end in way.allowed.others(spans, folded.text, ends):
                is_a_number = sum(map(str.isdigit, folded.text[start:end])) >= PERSONAL_DIGITS
                kind = "personal" if is_a_number else pattern.kind
                yield folded.spans[start][0], folded.spans[end - 1][1], kind

    def _read(self, more: bytes, ends: bool) -> tuple[Folded, bytes]:
        data, offset = self.unfinished + more, self.end - len(self.unfinished)
        characters, left = characters_of(data, offset, self.way.decodes_escapes, ends)
        return self.folded.extended(characters, self.way.ignored), left


def readings_of(
    patterns: tuple[str, ...], allow: tuple[str, ...], begun: bytes
) -> list[PatternReading]:
    """After the caller's text. A regex also reads the marks of emphasis, which it may name."""
    presets = tuple(_Preset(each) for each in patterns if each in PRESETS)
    spelt = [each for each in patterns if each not in PRESETS]
    regexes = tuple(map(_regex_of, spelt))
    ways = [(presets + regexes, EMPHASIS, True), (regexes, "", True)]
    if any(r"\\" in each for each in spelt):
        ways += [(regexes, EMPHASIS, False), (regexes, "", False)]
    readings = []
    for read, ignored, decodes_escapes in ways:
        if read:
            way = _PatternGroup(read, ignored, decodes_escapes, allowed_of(allow, ignored))
            readings.append(PatternReading(way, (0,) * len(read), -len(begun)).then(begun))
    return readings


_regex_of = lru_cache(maxsize=256)(_Regex)


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")


def _matcher(pattern: str, regex: str) -> LLMatcher:
    matcher = LLMatcher(_bytes(), LLMatcher.grammar_from_regex(regex), log_level=0)
    if matcher.is_error():
        cause = matcher.get_error().splitlines()[0][:200]
        raise BadInput(f"`never_patterns` cannot enforce {pattern[:100]!r}: {cause}")
    return matcher
