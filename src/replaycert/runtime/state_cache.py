"""The states that runs may share, kept within a memory budget."""

from collections import OrderedDict

from replaycert.abi.abi import Abi
from replaycert.certs.terms import Environment
from replaycert.engine.model_pair import ModelPair
from replaycert.engine.state import State
from replaycert.tiers.objective import Frames
from replaycert.wire.v1 import Ids

MAX_STATES = 64
LEAST_SHARE = 8
"""A lender is hashed whole before it is trusted, which is worth it for one part in so many."""


class CachedState:
    """A state, and the K=8 frames that belong to it."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.frames: Frames = {}

    @property
    def size(self) -> int:
        return self.state.size + sum(frame.nbytes for frame in self.frames.values())


class StateCache:
    def __init__(self, pair: ModelPair, budget: int) -> None:
        self._pair = pair
        self._budget = budget
        self._kept: OrderedDict[tuple[Ids, Abi, Environment], CachedState] = OrderedDict()

    def get(self, prompt_ids: Ids, abi: Abi) -> CachedState:
        # Unless it is portable, a snapshot's last bits depend on the thread count above all.
        key = prompt_ids, abi, self._pair.environment()
        cached = self._kept.pop(key, None)
        if cached is None or cached.state.is_spoilt:
            cached = CachedState(State(self._pair, prompt_ids, abi, self._lender(prompt_ids)))
        self._kept[key] = cached
        return cached

    def trim(self) -> None:
        """A state grows as it is used, so this follows every turn. The newest always stays."""
        size = self.size
        while len(self._kept) > 1 and (size > self._budget or len(self._kept) > MAX_STATES):
            _, oldest = self._kept.popitem(last=False)
            size -= oldest.size

    def clear(self) -> None:
        self._kept.clear()

    @property
    def size(self) -> int:
        return sum(cached.size for cached in self._kept.values())

    def _lender(self, prompt_ids: Ids) -> State | None:
        """The state that saves the most reading of this prompt, if it saves enough."""
        states = [cached.state for cached in self._kept.values()]
        best = max(states, key=lambda state: state.shared_tokens(prompt_ids), default=None)
        if best is None:
            return None
        shared = best.shared_tokens(prompt_ids)
        return best if shared * LEAST_SHARE >= len(best.prompt_ids) else None
