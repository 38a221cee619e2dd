"""The fallback: a model's stock code, one sequence at a time, on the model's own cache."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import scipy
import torch
from blake3 import blake3
from numpy.typing import NDArray
from torch import Tensor
from transformers import DynamicCache

from replaycert.certs.protocol import Precision
from replaycert.certs.terms import Environment
from replaycert.engine.environment import local_environment
from replaycert.engine.module_watch import ModuleWatch
from replaycert.engine.rows import Context, Floats, Gradient, Result, Rows, Site, Write
from replaycert.engine.switches import steady
from replaycert.model.architecture import Architecture, attach
from replaycert.model.hashing import hash_tensors
from replaycert.wire.encoding import hasher

if TYPE_CHECKING:  # importing it takes a second
    from transformers import PreTrainedModel


class _CopyingCache(DynamicCache):
    """Stock code overwrites a recurrent state, which a backward pass still needs."""

    def update_recurrent_state(
        self, recurrent_states: Tensor, layer_idx: int, state_idx: int = 0, **keywords: Any
    ) -> Tensor:
        held = getattr(self.layers[layer_idx], "recurrent_states", {})
        if held.get(state_idx) is not None:
            held[state_idx] = held[state_idx].clone()
        return super().update_recurrent_state(recurrent_states, layer_idx, state_idx, **keywords)


@dataclass
class StockCache:
    """A pass works on a copy, so it never changes this."""

    cache: DynamicCache
    is_spoilt: bool
    """Whether any of it was computed under a foreign hook or a changed weight."""
    sealed: bytes = b""

    def digest(self) -> bytes:
        return hash_tensors(hasher("snapshot"), self.tensors()).digest()

    def tensors(self) -> Iterator[Tensor]:
        for layer in self.cache.layers:
            for held in vars(layer).values():
                parts = held.values() if isinstance(held, dict) else [held]
                yield from (part for part in parts if isinstance(part, Tensor))


class _AutogradGraph(NamedTuple):
    logits: Tensor
    values: list[Tensor]


class _StockWork:
    def __init__(self, asked: Rows | Gradient) -> None:
        self.asked = asked
        self.left = 1
        self.found: Any = None

    def result(self) -> Any:
        return self.found


class StockBackend:
    is_portable = False
    resumes = False
    pass_scale = 1

    def __init__(
        self, models: Mapping[Precision, PreTrainedModel], architecture: Architecture
    ) -> None:
        self.models = models
        self._any_model = next(iter(models.values()))
        self.kernel_packages: set[str] = set()
        """Those that its admission was seen to call."""
        self._architecture = architecture
        self._watch = ModuleWatch(models.values())
        self._in_use = threading.RLock()
        """Our own hooks are on the model while a pass holds this."""

    def cache_bytes(self) -> int:
        """A model's own cache is not the scheduler's to share out."""
        return 0

    def bytes_for(self, rows: Rows) -> int:
        return 0

    def begin(self, asked: Rows | Gradient) -> _StockWork:
        return _StockWork(asked)

    def run(self, shares: Sequence[tuple[_StockWork, int]], threads: int) -> None:
        with self._in_use, _on_threads(threads), steady(self._any_model.device):
            for work, _ in shares:
                asked = work.asked
                work.found = _pull_back(asked) if isinstance(asked, Gradient) else self._run(asked)
                work.left = 0

    def parts_of(self, context: Context) -> dict[int, int]:
        return {id(part): part.nbytes for part in context.cache.tensors()} if context.ids else {}

    def seal(self, context: Context) -> bytes:
        cache: StockCache | None = context.cache
        if cache is None:
            return b""
        cache.sealed = cache.sealed or cache.digest()
        return cache.sealed

    def inspect(self, context: Context, rehashes: bool) -> bytes:
        cache: StockCache | None = context.cache
        if cache is None:
            return b""
        return b"spoilt" if cache.is_spoilt else cache.digest()

    def logsumexp(self, logits: Floats) -> Floats:
        return np.asarray(scipy.special.logsumexp(logits, axis=-1), np.float32)

    def exp(self, numbers: Floats) -> Floats:
        return np.exp(numbers)

    def gumbel(self, bits: NDArray[np.uint32]) -> Floats:
        return np.asarray(-np.log(-np.log((bits + 0.5) / 2**32)), np.float32)

    def environment(self, threads: int) -> Environment:
        return local_environment(self._any_model, threads, self.kernel_packages)

    def count_hooks(self) -> int:
        with self._in_use:
            return self._watch.count_hooks()

    def count_changes(self) -> int:
        return self._watch.count_changes()

    def hash_memory(self) -> bytes:
        found = (
            t for model in self.models.values() for t in (*model.parameters(), *model.buffers())
        )
        distinct = {tensor.data_ptr(): tensor for tensor in found}
        return hash_tensors(hasher("weights", max_threads=blake3.AUTO), distinct.values()).digest()

    def _run(self, rows: Rows) -> Result:
        """A tree is run a branch at a time, and a row takes its numbers from the first with it."""
        model, count = self.models[rows.after.precision], len(rows.ids)
        is_spoilt = rows.keeps and bool(self.count_hooks() or self.count_changes())
        with torch.set_grad_enabled(rows.differentiable):
            values = [_values_of(write, model, rows.differentiable) for write in rows.writes]
            branches = [_Branch(rows, path, values) for path in paths_of(rows)]
            for branch in branches:
                branch.run(model, self._architecture)
            first = {row: (each, at) for each in branches[::-1] for at, row in enumerate(each.path)}
            wanted = [first[row] for row in range(rows.logits_from, count)]
            logits = branches[0].logits[:0]
            if wanted:
                logits = torch.stack([each.logits[at - len(each.path)] for each, at in wanted])
        captured = {
            site: np.stack([each.captured[site][at] for each, at in map(first.get, range(count))])  # type: ignore[misc]
            for site in rows.captures
        }
        counts = (
            [each.fired[n] for each in branches if n in each.fired] for n in range(len(values))
        )
        is_spoilt = is_spoilt or bool(rows.after.ids and rows.after.cache.is_spoilt)
        cache = StockCache(branches[0].cache, is_spoilt)
        return Result(
            logits=logits.detach().float().cpu().numpy(),
            captured=captured,
            fired=[next((count for count in each if count != 1), 1) for each in counts],
            owners=rows.after.owners | {rows.owner},
            context=rows.after.then(rows, cache) if rows.keeps else None,
            saved=_AutogradGraph(logits, values) if rows.differentiable else None,
        )


class _Branch:
    """One plain pass."""

    logits: Tensor
    cache: DynamicCache

    def __init__(self, rows: Rows, path: list[int], values: Sequence[Tensor]) -> None:
        self.path, self._rows, self._values = path, rows, values
        self.captured: dict[Site, Floats] = {}
        self.fired: dict[int, int] = {}

    def run(self, model: PreTrainedModel, architecture: Architecture) -> None:
        rows, path = self._rows, self.path
        self.cache = _CopyingCache(config=model.config)
        if rows.after.ids:
            self.cache = copy.deepcopy(rows.after.cache.cache)
        # A lone row overwrites a recurrent state that the backward pass needs.
        repeats = 2 if rows.differentiable and len(path) == 1 else 1
        ids = torch.tensor([[rows.ids[row] for row in path] * repeats], device=model.device)
        wanted = max(1, len([row for row in path if row >= rows.logits_from]))
        call = {"input_ids": ids, "use_cache": True, "cache": self.cache}
        positions = rows.placed()[path]
        if positions[-1] != len(rows.after) + len(path) - 1:
            call["position_ids"] = torch.tensor(
                positions.repeat(repeats)[None], device=model.device
            )
        with ExitStack() as hooks:
            edits = [(write.site, partial(self._write, n)) for n, write in enumerate(rows.writes)]
            edits += [(site, partial(self._capture, site)) for site in rows.captures]
            for site, edit in edits:
                scaled = partial(edit, architecture.scale_at(site))
                hooks.enter_context(attach(model, architecture, site, scaled))
            self.fired = {n: 0 for n, write in enumerate(rows.writes) if {*write.rows} & {*path}}
            # Given only a count, a model may drop the other rows before a block that is edited.
            # It would also give its head a strided slice, for which torch copies the whole matrix.
            kept = torch.arange(ids.shape[1], device=model.device)[-wanted * repeats :]
            logits = model(**call, logits_to_keep=kept).logits[0]
        self.logits = logits[: len(logits) // repeats]

    def _write(self, number: int, scale: float, hidden: Tensor) -> Tensor:
        if number not in self.fired:
            return hidden
        self.fired[number] += 1
        write, at = self._rows.writes[number], {row: n for n, row in enumerate(self.path)}
        kept = [index for index, row in enumerate(write.rows) if row in at]
        places = torch.tensor([at[write.rows[index]] for index in kept], device=hidden.device)
        old, values = hidden[:, places], self._values[number][kept]
        if write.values is None:
            return hidden.index_copy(1, places, old)
        change = (
            old.float().norm(dim=-1, keepdim=True) * values if write.relative else values / scale
        )
        change = change.to(hidden.dtype)
        return hidden.index_copy(
            1, places, change.expand_as(old) if write.replaces else old + change
        )

    def _capture(self, site: Site, scale: float, hidden: Tensor) -> Tensor:
        self.captured[site] = (hidden[0].detach() * scale).float().cpu().numpy()
        return hidden


def paths_of(rows: Rows) -> list[list[int]]:
    """From the first row to each leaf."""
    if rows.parents is None:
        return [list(range(len(rows.ids)))]
    paths: list[list[int]] = []
    for row, parent in enumerate(rows.parents):
        paths.append([row] if parent < 0 else [*paths[parent], row])
    inner = set(rows.parents)
    return [path for row, path in enumerate(paths) if row not in inner]


def _values_of(write: Write, model: PreTrainedModel, differentiable: bool) -> Tensor:
    shape = len(write.rows), model.config.get_text_config(decoder=True).hidden_size
    values = np.broadcast_to(np.float32(0) if write.values is None else write.values, shape)
    return torch.tensor(
        values, dtype=torch.float32, device=model.device, requires_grad=differentiable
    )


def _pull_back(asked: Gradient) -> list[Floats]:
    logits, values = asked.result.saved
    given = torch.tensor(asked.of_logits, dtype=logits.dtype, device=logits.device)
    found = torch.autograd.grad(logits, values, given, retain_graph=True, materialize_grads=True)
    return [each.cpu().numpy() for each in found]


@contextmanager
def _on_threads(count: int) -> Iterator[None]:
    own = torch.get_num_threads()
    try:
        if count != own:
            torch.set_num_threads(count)
        yield
    finally:
        if count != own:
            torch.set_num_threads(own)
