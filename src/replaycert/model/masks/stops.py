"""The tokens that would finish a stop string, however it is split among tokens."""

from collections.abc import Sequence

from replaycert.certs.reply import text_start
from replaycert.model.masks.spellings import Mask, Spellings
from replaycert.rules.stretch import Stretch


class Stops:
    def __init__(self, spellings: Spellings, stops: Sequence[str], stretch: Stretch) -> None:
        self._spellings = spellings
        self._joiner, self._thought = stretch.joiner, stretch.thought
        self._stops = [each.encode() for each in stops]
        self._holders = [
            token for token, spelling in enumerate(spellings.of) if self._is_in(spelling)
        ]

    def finishers(self, said: bytes) -> Mask:
        """After what has been said, which starts at the joiner and holds no stop string."""
        spellings, start = self._spellings, self._start(said)
        if start is None:
            return spellings.mask_of([])
        is_in_a_gap = self._thought is not None or len(said) < len(self._joiner)
        if start == len(said) and is_in_a_gap:  # what comes before the answer is no part of it
            holders = [token for token in self._holders if self.is_said(said + spellings.of[token])]
            return spellings.mask_of(holders)
        tokens = list(self._holders)
        for stop in self._stops:
            for cut in range(1, len(stop)):
                if said.endswith(stop[:cut], start):
                    tokens += spellings.starting_with_bytes(stop[cut:])
        return spellings.mask_of(tokens)

    def is_said(self, said: bytes) -> bool:
        start = self._start(said)
        return start is not None and self._is_in(said[start:])

    def _start(self, said: bytes) -> int | None:
        """Of the answer. No stop string ends a thought."""
        return self._thought.answer_start(said) if self._thought else text_start(said, self._joiner)

    def _is_in(self, text: bytes) -> bool:
        return any(stop in text for stop in self._stops)
