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
        tensors = (part for past in self.state.snapshots.values() for kv in past for part in kv)
        return sum(t.nbytes for t in tensors) + sum(p.nbytes for p in self.pullbacks.values())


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
        size = context.size + self.size
        while self._kept and (size > self._budget or len(self._kept) >= MAX_CONTEXTS):
            size -= self._kept.popitem(last=False)[1].size
        self._kept[key] = context
        return context

    def clear(self) -> None:
        self._kept.clear()

    @property
    def size(self) -> int:
        return sum(context.size for context in self._kept.values())
