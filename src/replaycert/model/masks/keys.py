"""The mask that lets each key of a JSON object come once, and `}` only after the required ones."""

import re
from collections.abc import Iterable

import numpy as np

from replaycert.model.masks.any_order import AnyOrder
from replaycert.model.masks.checkpoints import Checkpoints
from replaycert.model.masks.key_states import KeyReading, KeyState
from replaycert.model.masks.token_bytes import Mask

BEFORE_A_KEY = re.compile(rb'[{,](\s*)"[^"]*"\s*:')


class Keys:
    """For one reply and its forks, so that the states which it has met go when it does.

    Each `said` is the text that the form has read.
    """

    def __init__(self, order: AnyOrder) -> None:
        self._token_bytes = order.token_bytes
        self._states = Checkpoints[KeyState | None](
            KeyState(order, KeyReading("value", None)), _read_on
        )

    def take_from(self, allowed: Mask, said: bytes) -> None:
        """If only white space would be left, nothing is taken, and the validator has the word."""
        state, token_bytes = self._states.at_end_of(said), self._token_bytes
        if state is None:
            return
        kept, doubtful = self._sorted(state, allowed)
        of, after = token_bytes.of, state.after
        kept[doubtful] = [after(of[token]) is not None for token in doubtful]
        if state.reading.stage in ("bare", "end"):
            eos_ids = list(token_bytes.eos_ids)
            kept[eos_ids] = allowed[eos_ids] & (after(b" ") is not None)
        is_quoted = state.reading.stage in ("key", "string")
        if (kept if is_quoted else kept & ~token_bytes.blanks).any():
            allowed &= kept

    def likely(self, said: bytes) -> bytes:
        """Where a key is due, the rest of the next one in the schema's order, with its colon."""
        state = self._states.at_end_of(said)
        if state is None or state.reading.stage not in ("opened", "key"):
            return b""
        keys = state.keys_left()
        if not keys:
            return b""
        if state.reading.stage == "key":
            return keys[0][len(state.reading.text) :] + b":"
        given = said[len(said.rstrip()) :]
        spaces = BEFORE_A_KEY.findall(said[-256:]) or [b""]
        usual = spaces[-1] or (b" " if said.rstrip().endswith(b",") else b"")
        return bytes(usual[len(given) :]) + keys[0] + b":"

    def _sorted(self, state: KeyState, allowed: Mask) -> tuple[Mask, list[int]]:
        """The allowed tokens that may be kept, and those of them that must be read to tell."""
        token_bytes, (stage, frame, _, begun, _) = self._token_bytes, state.reading
        if stage not in ("key", "string"):
            return allowed.copy(), np.flatnonzero(allowed).tolist()
        texts = state.only_texts()
        if texts is not None:
            rests = _rests(texts, begun)
            kept, doubtful = allowed & token_bytes.beginning_any(rests), self._closing(rests)
        else:
            kept, doubtful = allowed.copy(), token_bytes.quotes
        if texts is None and stage == "key" and frame:
            barred = state.barred_keys()
            if barred is None:
                doubtful = doubtful | token_bytes.beginning_any(_rests(frame.keys, begun))
            else:
                doubtful = token_bytes.past_a_key | self._closing(_rests(barred, begun))
        return kept, np.flatnonzero(allowed & doubtful).tolist()

    def _closing(self, rests: list[bytes]) -> Mask:
        """The tokens that begin with one of these ends of a string."""
        quoting = self._token_bytes.quoting
        return self._token_bytes.mask_of([each for rest in rests for each in quoting.get(rest, ())])


def _read_on(state: KeyState | None, text: bytes, offset: int) -> KeyState | None:
    return state and state.after(text[offset:])


def _rests(texts: Iterable[bytes], begun: bytes) -> list[bytes]:
    return [text[len(begun) :] for text in texts if text.startswith(begun)]
