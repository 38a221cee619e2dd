"""The states that runs may share, kept within a memory budget."""

from collections import OrderedDict

from replaycert.abi.action import Layers
from replaycert.certs.context import Environment, Ids
from replaycert.engine.pair import Pair
from replaycert.engine.state import State
from replaycert.tiers.gauge import Pullbacks

MAX_CONTEXTS = 64


class Context:
    """A state, and the K=8 frames that belong to it."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.pullbacks: Pullbacks = {}

    @property
    def size(self) -> int:
        return self.state.snapshot_bytes + sum(frame.nbytes for frame in self.pullbacks.values())


class Contexts:
    def __init__(self, pair: Pair, budget: int) -> None:
        self._pair = pair
        self._budget = budget
        self._kept: OrderedDict[tuple[Ids, Layers, Environment], Context] = OrderedDict()

    def get(self, prompt_ids: Ids, layers: Layers) -> Context:
        # A snapshot's last bits depend on the environment, and on the thread count above all.
        key = prompt_ids, layers, self._pair.environment()
        context = self._kept.pop(key, None)
        if context is None or context.state.is_spoilt:
            context = Context(State(self._pair, prompt_ids, layers))
        self._kept[key] = context
        return context

    def trim(self) -> None:
        """A context grows as it is used, so this follows every turn. The newest always stays."""
        size = self.size
        while len(self._kept) > (1 if size > self._budget else MAX_CONTEXTS):
            size -= self._kept.popitem(last=False)[1].size

    def clear(self) -> None:
        self._kept.clear()

    @property
    def size(self) -> int:
        return sum(context.size for context in self._kept.values())
