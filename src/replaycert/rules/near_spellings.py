"""Whether the text that a ban put in a word's place is garbled. It is judged from text alone."""

import re
import unicodedata
from collections import defaultdict
from functools import lru_cache
from itertools import groupby

from rapidfuzz import process
from rapidfuzz.distance import OSA

from replaycert.rules.rule import Rule

WITHOUT_SPACES = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff]")
"""Thai, Lao, Tibetan, Burmese, Khmer, kana and Han, where any character may begin a word."""
ASCII_WORD = re.compile("[a-z0-9]+")
CONNECTORS = "-'\u2019.,@_/"
"""Between two letters or digits, one of these is part of the word."""
REACH = 256
"""So many bytes are read on each side of a place."""
LETTERS_AN_EDIT = 4
MOST_EDITS = 2
SENTENCE_END = re.compile(r"[^\W\d_]{2}[)'\"]?[.!?]\s|[\u3002\uff01\uff1f]")
BEGUN_VALUE = re.compile(r"(?:\d(?:[ ().-]{0,3}\d){2}[ )-]{0,3}|\+\d+[ (-]*|@|://|\bwww\.)\Z")
"""The text ends in part of a number or an address."""
VALUE = re.compile(
    r"\d(?:[ ().-]{0,3}\d){3}|[x#]{4}|@|://|[^\W\d]{2}\.[^\W\d]{2}|\bdot\b|[(\[]at[)\]]"
)
"""Part of a number or an address, or a mask for one."""


class NearSpellings:
    """The near spellings of some banned strings."""

    def __init__(self, banned: tuple[str, ...], guards_values: bool) -> None:
        """If it `guards_values`, a sentence that was steered may give no number and no address."""
        self._guards_values = guards_values
        self._letters: set[str] = set()
        self._near: defaultdict[tuple[int, int], list[str]] = defaultdict(list)
        """The letters of the bans, by their number of words and the edits that count as near."""
        for words in filter(None, map(_words, banned)):
            letters = "".join(words)
            self._letters.add(letters)
            self._near[len(words), min(len(letters) // LETTERS_AN_EDIT, MOST_EDITS)].append(letters)

    def garbles(self, before: bytes, said: bytes, ends: bool) -> bool:
        """Whether `said` joins the word before it, makes up a number, or all but spells a ban.

        Unless the text `ends`, a last word that may go on is not yet held against the bans.
        """
        if is_inside_a_word(before, said):
            return True
        text = _text(said[:REACH])
        if self._guards_values and _alters_a_value(_text(before[-REACH:]), text):
            return True
        later = _words(text)
        if later and any(map(str.isdigit, later[0])):
            return True
        if later and not ends and _joins(text[-1]):
            later.pop()
        if len(later) > 1 and later[0] + later[1] in self._letters:
            return True
        earlier = _words(_text(before[-REACH:]))
        return any(self._ends_near((*earlier, *later[:n]), n) for n in (1, 2) if n <= len(later))

    def is_settled(self, said: bytes) -> bool:
        """Whether no more text could make `garbles` find fault with a stand-in that begins so."""
        if len(said) >= REACH:
            return True
        text = _text(said)
        is_open = self._guards_values and not SENTENCE_END.search(_plain(text))
        return len(_words(text)) > 2 and not is_open

    def _ends_near(self, words: tuple[str, ...], least: int) -> bool:
        """Whether the last words, and `least` of them at least, are a ban's near spelling."""
        for (count, edits), bans in self._near.items():
            letters = "".join(words[-count:])
            if least <= count <= len(words) and (
                _singulars(letters) & self._letters
                or process.extractOne(letters, bans, scorer=OSA.distance, score_cutoff=edits)
            ):
                return True
        return False


def near_spellings_of(rule: Rule) -> NearSpellings:
    return _kept((*rule.never, *rule.never_words), bool(rule.never_patterns))


_kept = lru_cache(maxsize=8)(NearSpellings)


def is_inside_a_word(before: bytes, after: bytes) -> bool:
    if after and after[0] & 0xC0 == 0x80:  # inside a character, even
        return True
    far, left = list(_text(before[-8:]).rjust(2)[-2:])
    right, beyond = list(_text(after[:8]).ljust(2)[:2])
    if left in CONNECTORS:
        return _joins(far) and _joins(right)
    return _joins(left) and _joins(beyond if right in CONNECTORS else right)


def _alters_a_value(before: str, said: str) -> bool:
    """A model that is kept from one number or address tends to give another, or a part of it."""
    plain = _plain(said)
    end = SENTENCE_END.search(plain)
    sentence = plain[: end.end()] if end else plain
    return bool(BEGUN_VALUE.search(_plain(before)) or VALUE.search(sentence))


def _text(spelling: bytes) -> str:
    return spelling.decode(errors="ignore")


def _joins(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN" and not WITHOUT_SPACES.match(character)


def _plain(text: str) -> str:
    """Without case, accents or invisible characters."""
    parts = unicodedata.normalize("NFKD", text).casefold()
    if parts.isascii():
        return parts
    return "".join(each for each in parts if unicodedata.category(each) not in ("Mn", "Cf"))


def _words(text: str) -> list[str]:
    if text.isascii():  # the same, many times as fast
        return ASCII_WORD.findall(text.lower())
    words: list[str] = []
    for is_word, run in groupby(_plain(text), _joins):
        form_scope = "".join(run)
        words += [form_scope] if is_word else WITHOUT_SPACES.findall(form_scope)
    return words


def _singulars(word: str) -> set[str]:
    endings = ("s", ""), ("es", ""), ("ies", "y")
    return {word.removesuffix(s) + one for s, one in endings if word[2:].endswith(s)}
