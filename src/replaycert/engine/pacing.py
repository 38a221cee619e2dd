"""Long work as a generator that pauses between passes, so that its caller can share the model."""

import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import TypeVar

T = TypeVar("T")

Paced = Generator[None, None, T]
"""It returns its result. No hook, lock or torch setting outlives a pause."""


def finish(work: Paced[T]) -> T:
    while True:
        try:
            next(work)
        except StopIteration as done:
            result: T = done.value
            return result


def unless(is_stopped: Callable[[], object], work: Paced[T]) -> Paced[T | None]:
    """None if it is stopped at one of its pauses."""
    with closing(work):
        while True:
            try:
                next(work)
            except StopIteration as done:
                result: T = done.value
                return result
            yield
            if is_stopped():
                return None


def in_slices(seconds: float, work: Paced[T]) -> Paced[T]:
    """The same work, which pauses only once it has run so long."""
    ends = time.monotonic() + seconds
    with closing(work):
        while True:
            try:
                next(work)
            except StopIteration as done:
                result: T = done.value
                return result
            if time.monotonic() >= ends:
                yield
                ends = time.monotonic() + seconds
