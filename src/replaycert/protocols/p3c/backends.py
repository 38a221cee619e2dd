"""The forward primitive again, through nnsight and through pyvene, for writes to blocks' outputs.

Each wraps a copy of the modules around the same weights, since both alter what they wrap.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from replaycert.engine.forward import forward, keywords
from replaycert.engine.passes import Branching, Network, Pass, Site, Write
from replaycert.engine.past import AnyPast
from replaycert.protocols.methods.prompt_batch import Forward
from replaycert.protocols.p3c.wire import Backend
from replaycert.tiers.probe_models import copy_of


def through(backend: Backend, network: Network) -> Forward:
    if backend == "hooks":
        return forward
    copy = copy_of(network, {})
    return _Nnsight(copy) if backend == "nnsight" else _Pyvene(copy)


class _Nnsight:
    def __init__(self, network: Network) -> None:
        from nnsight import NNsight

        self._model: Any = NNsight(network.model)
        self._blocks = self._model.get(network.anatomy.blocks)

    def __call__(
        self,
        network: Network,
        ids: Sequence[Sequence[int]],
        past: AnyPast,
        branching: Branching,
        writes: Sequence[Write],
        captures: Sequence[Site],
    ) -> Pass:
        captured: dict[Site, Tensor] = {}
        fired = [0] * len(writes)
        logits = []  # a name bound inside a trace does not outlive it
        sites = sorted({*captures, *(write.site for write in writes)})
        with self._model.trace(**keywords(network, ids, past, branching)):
            for site in sites:  # nnsight must meet modules in the order that they run
                output = self._blocks[site.layer].output
                hidden = output[0] if isinstance(output, tuple) else output
                for index, write in enumerate(writes):
                    if write.site == site:
                        rows = list(write.rows)
                        hidden[:, rows] = _written(write, hidden[:, rows])
                        fired[index] += 1
                if site in captures:
                    captured[site] = hidden.clone()
            logits.append(self._model.output.logits)
        return Pass(logits[0], (), captured, fired)


class _Pyvene:
    def __init__(self, network: Network) -> None:
        self._network = network

    def __call__(
        self,
        network: Network,
        ids: Sequence[Sequence[int]],
        past: AnyPast,
        branching: Branching,
        writes: Sequence[Write],
        captures: Sequence[Site],
    ) -> Pass:
        import pyvene

        model, blocks = self._network.model, network.anatomy.blocks
        kinds = [_intervention(pyvene, write) for write in writes]
        kinds += [pyvene.CollectIntervention() for _ in captures]
        sites = [*(write.site for write in writes), *captures]
        config = [
            {"component": f"{blocks}[{site.layer}].output", "intervention": kind}
            for site, kind in zip(sites, kinds, strict=True)
        ]
        every_row = list(range(len(ids[0])))
        rows = [list(write.rows) for write in writes] + [every_row for _ in captures]
        wrapped = pyvene.IntervenableModel(pyvene.IntervenableConfig(config), model)
        sources = {
            key: write.values.to(model.dtype)[None]
            for key, write in zip(wrapped.sorted_keys, writes, strict=False)
            if write.values is not None
        }
        applied: list[torch.nn.Module] = []
        for intervention in wrapped.interventions.values():
            intervention.register_forward_hook(lambda module, *_: applied.append(module))
        done = wrapped(
            keywords(network, ids, past, branching),
            unit_locations={"sources->base": (None, [[each] for each in rows])},
            source_representations=sources,
            return_dict=True,
        )
        captured = dict(zip(captures, done.collected_activations or (), strict=True))
        fired = [applied.count(each) for each in wrapped.interventions.values()][: len(writes)]
        return Pass(done.intervened_outputs.logits, (), captured, fired)


def _written(write: Write, old: Tensor) -> Tensor:
    """What the write's rows become: [batch, rows, hidden]."""
    if write.values is None:
        return old
    values = write.values.to(old.dtype)
    return values if write.replaces else old + values


def _intervention(pyvene: Any, write: Write) -> Any:
    if write.values is None:
        return lambda base, source: base
    return pyvene.VanillaIntervention() if write.replaces else pyvene.AdditionIntervention()
