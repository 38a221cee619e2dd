"""A `cached_property` that takes no lock, for objects that each belong to one run.

Python 3.11's holds one lock for all instances of a class. One run that waits in it, for the
scheduler or the store, would hold up every other, or deadlock with one that has the store.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

T = TypeVar("T")


class cached_property(functools.cached_property[T]):
    def __init__(self, func: Callable[[Any], T]) -> None:
        super().__init__(func)
        self.lock = nullcontext()
