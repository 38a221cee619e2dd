"""The plain search as an arm."""

import time

from plain_search import Context, Hooks, Nnsight

BACKENDS = {"hooks": Hooks, "nnsight": Nnsight}


class PlainArm:
    def __init__(self, backend, model, has_bf16):
        self._backend = BACKENDS[backend](model, has_bf16)
        self._context = None

    def set_up(self, cell):
        """Seconds for the work that the cells of one context share."""
        began = time.perf_counter()
        self._context = Context(self._backend, cell["prompt"], cell["candidates"])
        return time.perf_counter() - began

    def search(self, cell):
        """Seconds, the witness's energy if there is one, and the updates that it took."""
        began = time.perf_counter()
        energy, updates = self._context.search(cell["target"])
        return time.perf_counter() - began, energy, updates
