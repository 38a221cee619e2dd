"""The tokens that would finish a stop string, however it is split among tokens."""

from collections.abc import Sequence

from replaycert.certs.reply import text_start
from replaycert.model.masks.spellings import Mask, Spellings


class Stops:
    def __init__(self, spellings: Spellings, stops: Sequence[str], joiner: bytes) -> None:
        self._spellings = spellings
        self._joiner = joiner
        self._stops = [each.encode() for each in stops]
        self._holders = [
            token for token, spelling in enumerate(spellings.of) if self._is_in(spelling)
        ]

    def finishers(self, said: bytes) -> Mask:
        """After what has been said, which starts at the joiner and holds no stop string."""
        spellings, start = self._spellings, text_start(said, self._joiner)
        if start == len(said) < len(self._joiner):  # the joiner is no part of the text
            holders = [token for token in self._holders if self.is_said(said + spellings.of[token])]
            return spellings.mask_of(holders)
        tokens = list(self._holders)
        for stop in self._stops:
            for cut in range(1, len(stop)):
                if said.endswith(stop[:cut], start):
                    tokens += spellings.starting_with_bytes(stop[cut:])
        return spellings.mask_of(tokens)

    def is_said(self, said: bytes) -> bool:
        return self._is_in(said[text_start(said, self._joiner) :])

    def _is_in(self, text: bytes) -> bool:
        return any(stop in text for stop in self._stops)
