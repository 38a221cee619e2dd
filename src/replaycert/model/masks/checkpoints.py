"""A reader's states at the last places of a text that grows, and is now and then cut back."""

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

KEPT = 128
"""More than a draft has tokens, so that undoing one never means reading from the start."""


class Checkpoints(Generic[T]):
    def __init__(self, start: T, read: Callable[[T, bytes, int], T]) -> None:
        """`read` takes the state at an offset of a text to its end, and leaves that as it was."""
        self._start, self._read = start, read
        self._text = b""
        self._states: deque[tuple[int, T]] = deque(maxlen=KEPT)

    def at_end_of(self, text: bytes) -> T:
        states = self._states
        while states and not text.startswith(self._text[: states[-1][0]]):
            states.pop()
        offset, state = states[-1] if states else (0, self._start)
        self._text = text
        if offset < len(text):
            state = self._read(state, text, offset)
            states.append((len(text), state))
        return state
