"""The tokens that would finish a stop string, however it is split among tokens."""

from collections.abc import Sequence

from replaycert.certs.reply import text_start
from replaycert.model.masks.token_bytes import Mask, TokenBytes
from replaycert.rules.form_scope import FormScope


class Stops:
    def __init__(
        self, token_bytes: TokenBytes, stops: Sequence[str], form_scope: FormScope
    ) -> None:
        self._token_bytes = token_bytes
        self._joiner, self._reasoning_tags = form_scope.joiner, form_scope.reasoning_tags
        self._stops = [each.encode() for each in stops]
        self._holders = [
            token for token, spelling in enumerate(token_bytes.of) if self._is_in(spelling)
        ]

    def finishers(self, said: bytes) -> Mask:
        """After what has been said, which starts at the joiner and holds no stop string."""
        token_bytes, start = self._token_bytes, self._start(said)
        if start is None:
            return token_bytes.mask_of([])
        is_in_a_gap = self._reasoning_tags is not None or len(said) < len(self._joiner)
        if start == len(said) and is_in_a_gap:  # what comes before the answer is no part of it
            holders = [
                token for token in self._holders if self.is_said(said + token_bytes.of[token])
            ]
            return token_bytes.mask_of(holders)
        tokens = list(self._holders)
        for stop in self._stops:
            for cut in range(1, len(stop)):
                if said.endswith(stop[:cut], start):
                    tokens += token_bytes.starting_with_bytes(stop[cut:])
        return token_bytes.mask_of(tokens)

    def is_said(self, said: bytes) -> bool:
        start = self._start(said)
        return start is not None and self._is_in(said[start:])

    def _start(self, said: bytes) -> int | None:
        """Of the answer. No stop string ends a reasoning block."""
        return (
            self._reasoning_tags.answer_start(said)
            if self._reasoning_tags
            else text_start(said, self._joiner)
        )

    def _is_in(self, text: bytes) -> bool:
        return any(stop in text for stop in self._stops)
