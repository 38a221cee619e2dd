"""Cheap measurements of a model's modules, which the audit takes around every trial."""

from collections.abc import Iterable
from itertools import chain
from operator import attrgetter

from torch import Tensor, nn

from replaycert.model.patches import count_global_hooks

_HOOKS = attrgetter("_forward_hooks", "_forward_pre_hooks")
_TENSORS = attrgetter("_parameters", "_buffers")
_OF_MODULE = attrgetter("__class__", "training")
_OF_TENSOR = attrgetter("_version", "requires_grad")


class ModuleWatch:
    """A model has a thousand modules, so these loops are left to the interpreter's own code."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._modules = [module for model in models for module in model.modules()]
        self._as_loaded = self._fingerprints()

    def count_hooks(self) -> int:
        """Ours never outlive a pass, so any hook that is here is foreign."""
        hooks = chain.from_iterable(map(_HOOKS, self._modules))
        patched = [module for module in self._modules if "forward" in module.__dict__]
        return count_global_hooks() + sum(map(len, hooks)) + len(patched)

    def count_changes(self) -> int:
        """Tensors and modules that were replaced or written since the model was loaded."""
        changes = 0
        for now, before in zip(self._fingerprints(), self._as_loaded, strict=True):
            if now != before:
                differing = [a for a, b in zip(now, before, strict=False) if a != b]
                changes = max(changes, len(differing) + abs(len(now) - len(before)))
        return changes

    def _tensors(self) -> list[Tensor]:
        held = filter(None, chain.from_iterable(map(_TENSORS, self._modules)))
        return [each for each in chain.from_iterable(map(dict.values, held)) if each is not None]

    def _fingerprints(self) -> list[list[object]]:
        tensors = self._tensors()
        children = filter(None, map(attrgetter("_modules"), self._modules))
        return [
            list(map(_OF_MODULE, self._modules)),
            list(chain.from_iterable(map(dict.values, children))),
            list(map(Tensor.data_ptr, tensors)),
            list(map(_OF_TENSOR, tensors)),
        ]
