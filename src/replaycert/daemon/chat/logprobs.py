"""The logprobs of a reply's released tokens."""

from collections.abc import Sequence
from itertools import accumulate

from replaycert.certs.outcome import Piece
from replaycert.daemon.chat.events import Logprob, TopLogprob


def logprobs_in(piece: Piece, stops: Sequence[str]) -> list[Logprob]:
    entries = []
    for step, token in enumerate(piece.tokens[: _wholly_released(piece, stops)]):
        best = piece.alternatives[step] if piece.alternatives else ()
        top = [TopLogprob(one.token.text, one.logprob, list(one.token.spelling)) for one in best]
        entries.append(Logprob(token.text, piece.logprobs[step], list(token.spelling), top))
    return entries


def _wholly_released(piece: Piece, stops: Sequence[str]) -> int:
    """How many of its tokens. No gate judged what lies past the start of a stop string."""
    if piece.ending == "token":
        return len(piece.tokens) - 1
    if piece.ending != "stop":
        return len(piece.tokens)
    # The last token finishes the stop string, and no earlier piece holds its beginning.
    spellings = [token.spelling for token in piece.tokens]
    spelt, before_last = b"".join(spellings), sum(map(len, spellings[:-1]))
    places = (
        spelt.find(stop, max(before_last - len(stop) + 1, 0)) for stop in map(str.encode, stops)
    )
    start = min((place for place in places if place >= 0), default=0)
    return len([end for end in accumulate(map(len, spellings)) if end <= start])
