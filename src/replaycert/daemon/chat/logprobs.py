"""The logprobs of a reply's released tokens."""

from collections import deque
from itertools import zip_longest

from replaycert.certs.outcome import Piece
from replaycert.daemon.chat.events import Logprob, TopLogprob


class LogprobReader:
    """A token is given once all of it is in the text. No gate judged what lies past a stop."""

    def __init__(self) -> None:
        self._waiting = deque[Logprob]()
        self._room: int | None = None
        """Released bytes that no token given has covered. None until the text begins."""

    def read(self, piece: Piece) -> list[Logprob]:
        steps = zip(piece.tokens, piece.logprobs, strict=True)
        for (token, logprob), best in zip_longest(steps, piece.alternatives):
            top = [
                TopLogprob(each.token.text, each.logprob, list(each.token.spelling))
                for each in best or ()
            ]
            self._waiting.append(Logprob(token.text, logprob, list(token.spelling), top))
        text = piece.text.encode()
        if self._room is None:
            if not text:
                return []
            spelt = b"".join(bytes(each.bytes) for each in self._waiting)
            self._room = max(spelt.find(text), 0)  # the joiner's
        self._room += len(text)
        given = []
        while self._waiting and max(len(self._waiting[0].bytes), 1) <= self._room:
            given.append(self._waiting.popleft())
            self._room -= len(given[-1].bytes)
        return given
