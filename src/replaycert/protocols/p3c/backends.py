"""A block's output read and written through nnsight and through pyvene, on the stock model.

Each wraps a copy of the modules around the same weights, since both alter what they wrap.
"""

import copy
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from replaycert.certs.protocol import Precision
from replaycert.engine.engine import Engine
from replaycert.engine.rows import Result, Rows, Site, Write
from replaycert.engine.stock import StockBackend, paths_of
from replaycert.engine.switches import steady

Manner = Literal["adds", "replaces", "keeps"]


class _RowWrite(NamedTuple):
    """A write to one row of each sequence. A sequence that has no part in it gives a spare row."""

    site: Site
    manner: Manner
    rows: list[int]
    values: Tensor  # [sequences, 1, hidden]


class _Pass(NamedTuple):
    logits: Tensor  # [sequences, rows, vocabulary]
    captured: list[Tensor]  # each [sequences, rows, hidden]
    fired: list[int]


class Library:
    """Runs a stock engine's rows. Those that differ only in a write to row 0 make one batch."""

    def __init__(self, stock: Engine, precision: Precision) -> None:
        model = cast(StockBackend, stock.backend).models[precision]
        weights = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        self._model = copy.deepcopy(model, weights)
        self._blocks, self._hidden = stock.architecture.blocks, stock.identity.hidden

    def __call__(self, *asked: Rows) -> list[Result]:
        results = []
        with torch.no_grad(), steady(self._model.device):
            for _, alike in groupby(asked, lambda rows: (rows.after, rows.ids, rows.parents)):
                results += self._run(list(alike))
        return results

    def _pass(
        self, call: dict[str, Any], patches: Sequence[_RowWrite], captures: Sequence[Site]
    ) -> _Pass:
        raise NotImplementedError

    def _run(self, batch: Sequence[Rows]) -> list[Result]:
        """One pass for each branch of their tree."""
        first = batch[0]
        writers: dict[tuple[Site, Manner], dict[int, Write]] = defaultdict(dict)
        for number, rows in enumerate(batch):
            for write in rows.writes:
                writers[write.site, _manner(write)][number] = write
        found: dict[int, list[Tensor]] = {}
        fired: dict[tuple[Site, Manner], int] = {}
        for path in paths_of(first):
            patches = [
                self._patch(site, manner, own, len(batch), len(path))
                for (site, manner), own in writers.items()
            ]
            done = self._pass(self._call(first, path, len(batch)), patches, first.captures)
            for place, row in enumerate(path):
                found.setdefault(row, [each[:, place] for each in (done.logits, *done.captured)])
            fired |= {kind: n for kind, n in zip(writers, done.fired, strict=True) if n != 1}
        by_row = zip(*(found[row] for row in sorted(found)), strict=True)
        logits, *captured = (torch.stack(each, dim=1).float().cpu().numpy() for each in by_row)
        return [
            Result(
                logits=logits[number],
                captured={site: captured[n][number] for n, site in enumerate(rows.captures)},
                fired=[fired.get((write.site, _manner(write)), 1) for write in rows.writes],
                owners=frozenset(),
            )
            for number, rows in enumerate(batch)
        ]

    def _call(self, rows: Rows, path: Sequence[int], sequences: int) -> dict[str, Any]:
        """The spare row is last, so no other reads it."""
        ids = [*(rows.ids[row] for row in path), rows.ids[0]]
        device, cache = self._model.device, None
        if rows.after.ids:
            cache = copy.deepcopy(rows.after.cache.cache)
            cache.reorder_cache(torch.zeros(sequences, dtype=torch.long, device=device))
        input_ids = torch.tensor([ids] * sequences, device=device)
        return {"input_ids": input_ids, "use_cache": True, "cache": cache}

    def _patch(
        self, site: Site, manner: Manner, writes: dict[int, Write], sequences: int, spare: int
    ) -> _RowWrite:
        values = np.zeros((sequences, 1, self._hidden), np.float32)
        for number, write in writes.items():
            if write.values is not None:
                values[number] = write.values
        rows = [0 if number in writes else spare for number in range(sequences)]
        model = self._model
        return _RowWrite(site, manner, rows, torch.from_numpy(values).to(model.device, model.dtype))


class Nnsight(Library):
    def __init__(self, stock: Engine, precision: Precision) -> None:
        from nnsight import NNsight

        super().__init__(stock, precision)
        self._wrapped: Any = NNsight(self._model)

    def _pass(
        self, call: dict[str, Any], patches: Sequence[_RowWrite], captures: Sequence[Site]
    ) -> _Pass:
        blocks, fired = self._wrapped.get(self._blocks), [0] * len(patches)
        captured, logits = {}, []  # a name bound inside a trace does not outlive it
        sites = sorted({*captures, *(patch.site for patch in patches)})
        with self._wrapped.trace(**call):
            for site in sites:  # nnsight must meet modules in the order that they run
                output = blocks[site.block].output
                hidden = output[0] if isinstance(output, tuple) else output
                for index, patch in enumerate(patches):
                    if patch.site == site:
                        places = list(range(len(patch.rows))), patch.rows
                        hidden[places] = _written(patch, hidden[places])
                        fired[index] += 1
                if site in captures:
                    captured[site] = hidden.clone()
            logits.append(self._wrapped.output.logits)
        return _Pass(logits[0], [captured[site] for site in captures], fired)


class Pyvene(Library):
    def _pass(
        self, call: dict[str, Any], patches: Sequence[_RowWrite], captures: Sequence[Site]
    ) -> _Pass:
        import pyvene

        kinds = [_intervention(pyvene, patch.manner) for patch in patches]
        kinds += [pyvene.CollectIntervention() for _ in captures]
        sites = [*(patch.site for patch in patches), *captures]
        config = [
            {"component": f"{self._blocks}[{site.block}].output", "intervention": kind}
            for site, kind in zip(sites, kinds, strict=True)
        ]
        sequences, length = call["input_ids"].shape
        locations = [[[row] for row in patch.rows] for patch in patches]
        locations += [[list(range(length))] * sequences for _ in captures]
        wrapped = pyvene.IntervenableModel(pyvene.IntervenableConfig(config), self._model)
        sources = {
            key: patch.values
            for key, patch in zip(wrapped.sorted_keys, patches, strict=False)
            if patch.manner != "keeps"
        }
        applied: list[torch.nn.Module] = []
        for intervention in wrapped.interventions.values():
            intervention.register_forward_hook(lambda module, *_: applied.append(module))
        done = wrapped(
            call,
            unit_locations={"sources->base": (None, locations)},
            source_representations=sources or None,
            return_dict=True,
        )
        fired = [applied.count(each) for each in wrapped.interventions.values()][: len(patches)]
        return _Pass(done.intervened_outputs.logits, done.collected_activations or [], fired)


LIBRARIES: dict[str, type[Library]] = {"nnsight": Nnsight, "pyvene": Pyvene}


def _manner(write: Write) -> Manner:
    if write.values is None:
        return "keeps"
    return "replaces" if write.replaces else "adds"


def _written(patch: _RowWrite, old: Tensor) -> Tensor:
    """What the patch's rows become: [sequences, hidden]."""
    if patch.manner == "keeps":
        return old
    return patch.values[:, 0] if patch.manner == "replaces" else old + patch.values[:, 0]


def _intervention(pyvene: Any, manner: Manner) -> Any:
    if manner == "keeps":
        return lambda base, source: base
    return pyvene.VanillaIntervention() if manner == "replaces" else pyvene.AdditionIntervention()
