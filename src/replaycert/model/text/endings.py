"""Which tokens would carry an answer on past its end."""

import re
import unicodedata
from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from replaycert.certs.terms import Subject
from replaycert.model.text.vocabulary import Vocabulary

PARTIAL = "\ufffd"
ZERO_WIDTH_JOINER = "\u200d"
NUMBER_GOES_ON = re.compile(r"[.,]\d")
# Besides marks: the two zero-width joiners, kana's half-width voicing, skin tones and flags' tags.
MODIFIER = re.compile("[\u200c\u200d\uff9e\uff9f\U0001f3fb-\U0001f3ff\U000e0020-\U000e007f]")
FLAG_LETTERS = "".join(map(chr, range(0x1F1E6, 0x1F200)))


class Endings:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def continuers(self, subject: Subject) -> NDArray[np.bool]:
        """[vocabulary], true for tokens that go on with a character, word, number or rival."""
        target = subject.target
        mask = self._into_rivals(subject)
        if _in_word(target[-1]):
            mask |= self._word_parts
        if target[-1].isdigit():
            mask |= self._number_parts
        if subject.version > 1:
            mask |= self._character_parts
            if target.endswith(ZERO_WIDTH_JOINER):
                mask |= self._where(lambda piece: not piece[:1].isspace() and not piece.isascii())
            if _ends_in_half_a_flag(target):
                mask |= self._where(lambda piece: piece[:1] in FLAG_LETTERS)
        return mask

    def _into_rivals(self, subject: Subject) -> NDArray[np.bool]:
        answers, target = subject.cell.answers, subject.target
        mask = np.zeros(self._vocabulary.size, bool)
        size = len(subject.target_ids)
        for ids in subject.candidate_ids:
            if len(ids) > size and ids[:size] == subject.target_ids:
                mask[ids[size]] = True
        rests = tuple(
            a.removeprefix(target) for a in answers if a.startswith(target) and a != target
        )
        if rests:
            heads = {rest[:end] for rest in rests for end in range(1, len(rest))}
            mask |= self._where(lambda piece: piece in heads or piece.startswith(rests))
        return mask

    @cached_property
    def _word_parts(self) -> NDArray[np.bool]:
        return self._where(lambda piece: _is_unreadable(piece) or _in_word(piece[0]))

    @cached_property
    def _number_parts(self) -> NDArray[np.bool]:
        return self._where(lambda piece: bool(NUMBER_GOES_ON.match(piece)))

    @cached_property
    def _character_parts(self) -> NDArray[np.bool]:
        return self._where(lambda piece: _is_unreadable(piece) or _modifies(piece[0]))

    def _where(self, holds: Callable[[str], bool]) -> NDArray[np.bool]:
        return np.array([holds(piece) for piece in self._vocabulary.pieces])


def _is_unreadable(piece: str) -> bool:
    """A token with no text, or with part of a character, is not shown to end anything."""
    return not piece or piece[0] == PARTIAL


def _in_word(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN"  # letters, their marks, and numbers


def _modifies(character: str) -> bool:
    """Whether it changes the character before it. Variation selectors are marks."""
    return unicodedata.category(character)[0] == "M" or bool(MODIFIER.match(character))


def _ends_in_half_a_flag(text: str) -> bool:
    letters = len(text) - len(text.rstrip(FLAG_LETTERS))
    return letters % 2 == 1
