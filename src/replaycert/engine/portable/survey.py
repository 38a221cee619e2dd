"""Listing the operators that a model really calls, and replacing those that vary by CPU."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from transformers.activations import SiLUActivation

from replaycert.engine.portable import layers
from replaycert.kernels import functions
from replaycert.kernels.known_answers import sample
from replaycert.kernels.library import Library
from replaycert.kernels.operators import PortableOperators, is_exact

EPSILON_NAMES = "variance_epsilon", "eps"


class Survey(PortableOperators):
    def __init__(self, library: Library) -> None:
        super().__init__(library)
        self.inexact: set[str] = set()
        """Operators that are neither ours nor exactly rounded."""
        self.replacing: set[nn.Module] = set()
        """Modules whose own code calls an operator that we replace."""
        self._running: list[nn.Module] = []

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        def enter(module: nn.Module, _: object) -> None:
            self._running.append(module)

        def leave(*_: object) -> None:
            self._running.pop()

        with ExitStack() as hooks, self:
            for module in model.modules():
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave))
            yield

    def note_replaced(self, name: str) -> None:
        self.replacing.update(self._running[-1:])

    def note_stock(
        self, name: str, arguments: Sequence[Any], keywords: dict[str, Any], result: object
    ) -> None:
        if not is_exact(name, arguments, keywords, result):
            self.inexact.add(name)


def replace_operators(
    module: nn.Module, replacing: set[nn.Module], library: Library, is_inside: bool = False
) -> None:
    """Make a module and its children portable. `is_inside` says that its parent is `Replacing`."""
    has_children = next(module.children(), None) is not None
    if module in replacing:
        _make_portable(module, library)
    elif is_inside and has_children:
        layers.become(module, layers.NotReplacing, library)
    # A list of modules is never called itself, so its members run inside its parent.
    is_list = isinstance(module, nn.ModuleList)
    for child in module.children():
        replace_operators(child, replacing, library, module in replacing or (is_list and is_inside))


def _make_portable(module: nn.Module, library: Library) -> None:
    form = _norm_form(module, library)
    if form is not None:
        layers.become(module, layers.RmsNorm, library).form = form
    elif type(module) in (nn.SiLU, SiLUActivation):
        layers.become(module, layers.Silu, library)
    else:
        layers.become(module, layers.Replacing, library)


def _norm_form(module: nn.Module, library: Library) -> functions.NormForm | None:
    """The form in which our one kernel gives the very bits of the module's own code, if any."""
    weight = getattr(module, "weight", None)
    epsilons = [getattr(module, name) for name in EPSILON_NAMES if hasattr(module, name)]
    is_named_so = type(module).__name__.endswith("RMSNorm")
    if not (is_named_so and epsilons and isinstance(weight, torch.Tensor) and weight.dim() == 1):
        return None
    sizes = torch.tensor(
        [[1e-4], [0.01], [1], [300]], dtype=torch.float32
    )  # epsilon matters to the smallest
    rows = (sample(len(sizes), len(weight)) * sizes).to(weight.dtype)
    with PortableOperators(library):
        own = module(rows)
    # Only minus zero leaves every weight as it is when it is added.
    for offset, rounds_first in ((-0.0, True), (-0.0, False), (1.0, False)):
        form = functions.NormForm(epsilons[0], offset, rounds_first)
        ours = functions.rms_norm(library, rows, weight, form)
        if ours.dtype == own.dtype and torch.equal(ours, own):
            return form
    return None
