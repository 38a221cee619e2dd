"""Long work as a generator that pauses between passes, so that its caller can share the model."""

import time
from collections.abc import Callable, Generator
from typing import Generic, TypeVar

T = TypeVar("T")

Paced = Generator[None, None, T]
"""It returns its result. No hook, lock or torch setting outlives a pause."""


class InHand(Generic[T]):
    """Paced work that has been taken up. It has a `result` once `go_on` has said no."""

    result: T

    def __init__(self, work: Paced[T]) -> None:
        self._work = work

    def go_on(self) -> bool:
        """To its next pause. Returns whether there is more to do."""
        try:
            next(self._work)
        except StopIteration as done:
            self.result = done.value
            return False
        return True


def finish(work: Paced[T]) -> T:
    in_hand = InHand(work)
    while in_hand.go_on():
        pass
    return in_hand.result


def unless(is_stopped: Callable[[], object], work: Paced[T]) -> Paced[T | None]:
    """None if it is stopped at one of its pauses."""
    in_hand = InHand(work)
    while in_hand.go_on():
        yield
        if is_stopped():
            return None
    return in_hand.result


def in_slices(seconds: float, work: Paced[T]) -> Paced[T]:
    """The same work, which pauses only once it has run so long."""
    in_hand, ends = InHand(work), time.monotonic() + seconds
    while in_hand.go_on():
        if time.monotonic() >= ends:
            yield
            ends = time.monotonic() + seconds
    return in_hand.result
