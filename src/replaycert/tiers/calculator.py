"""Answers to probe queries. Many runs' rows go through the model in one pass, side by side."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from replaycert.abi.action import PHASES, Array
from replaycert.certs.protocol import FRAME_SIZE, Precision
from replaycert.engine.forward import Branching, Past, Site, Write, forward
from replaycert.engine.probe import Frame, Query, Reading
from replaycert.engine.state import LISTS_KEPT
from replaycert.errors import BadInput
from replaycert.tiers.gauge import Gauge
from replaycert.tiers.shadow import Shadows

Answer = Reading | Frame | Array


def answer(shadows: Shadows, asked: Sequence[tuple[Gauge, Query]]) -> list[Answer]:
    """One answer to each query. No gauge may be asked twice."""
    groups: defaultdict[object, list[int]] = defaultdict(list)
    for index, (gauge, query) in enumerate(asked):
        groups[query.call, query.precision, _company(gauge, query)].append(index)
    answers: dict[int, Answer] = {}
    with torch.enable_grad():
        for indices in groups.values():
            gauges, queries = zip(*(asked[index] for index in indices), strict=True)
            arguments, precision = [query.argument for query in queries], queries[0].precision
            found: Sequence[Answer]
            match queries[0].call:
                case "read":
                    found = _read(shadows, gauges, arguments, precision)
                case "gradient":
                    found = _gradients(gauges, arguments, precision)
                case "frame":
                    found = [_frame(shadows, gauges[0], arguments[0], precision)]
            answers.update(zip(indices, found, strict=True))
    return [answers[index] for index in range(len(asked))]


def _company(gauge: Gauge, query: Query) -> object:
    """Equal for queries that one pass can answer."""
    if query.call == "gradient":
        graph = gauge.graphs.get(query.precision)
        if graph is None or query.argument.shape[-1] != len(graph.slacks):
            raise BadInput(
                f"a gradient needs a reading in {query.precision}, and a weight for each slack"
            )
        return id(graph.actions)
    # A NaN passes through a mask, so an action that could give one keeps to itself.
    is_tame = query.call == "read" and np.abs(query.argument).max() <= 1
    return gauge.state.layers if is_tame else id(gauge)


def _read(
    shadows: Shadows, gauges: Sequence[Gauge], values: Sequence[Array], precision: Precision
) -> list[Reading]:
    layers, device = gauges[0].state.layers, gauges[0].state.pair.device
    for gauge in gauges:
        gauge.graphs.pop(precision, None)
    sizes = [len(gauge.ids) for gauge in gauges]
    ids = [[token for gauge in gauges for token in gauge.ids]]
    past, branching = _side_by_side(gauges, precision)
    actions = torch.tensor(np.stack(values), dtype=torch.float32, device=device).requires_grad_()
    writes = _writes(gauges, actions)
    skips = all(precision in gauge.below for gauge in gauges)
    if skips:
        below = torch.cat([gauge.below[precision] for gauge in gauges])
        writes.insert(0, Write(Site(layers[0]), range(sum(sizes)), below, False, replaces=True))
    captures = [Site(layers[0] - 1, "output")] if layers[0] and not skips else []
    network = shadows.from_layer(precision, layers[0] if skips else 0)
    result = forward(network, ids, past=past, branching=branching, writes=writes, captures=captures)
    for hidden in result.captured.values():
        for gauge, part in zip(gauges, hidden[0].split(sizes), strict=True):
            gauge.below[precision] = part
    parts = zip(gauges, result.logits.squeeze(0).split(sizes), strict=True)
    return [g.read(logits, precision, actions, place) for place, (g, logits) in enumerate(parts)]


def _side_by_side(gauges: Sequence[Gauge], precision: Precision) -> tuple[Past, Branching]:
    """Each state's snapshot once, and then each tree, seeing only itself and its own snapshot."""
    seen = {gauge.state: len(gauge.state.prompt_ids) - 1 for gauge in gauges}
    pasts = [state.snapshots[precision] for state, count in seen.items() if count]
    past = tuple(
        (torch.cat([keys for keys, _ in layer], 2), torch.cat([values for _, values in layer], 2))
        for layer in zip(*pasts, strict=True)
    )
    place = {state: index for index, state in enumerate(seen)}
    column_states = torch.tensor([place[state] for state in seen for _ in range(seen[state])])
    row_states = torch.tensor([place[gauge.state] for gauge in gauges for _ in gauge.ids])
    sees = row_states[:, None] == column_states, torch.block_diag(*(g.sees for g in gauges))
    positions = [*map(torch.arange, seen.values()), *(seen[g.state] + g.depths for g in gauges)]
    return past, Branching(torch.cat(positions), torch.cat(sees, dim=1))


def _writes(gauges: Sequence[Gauge], actions: Tensor) -> list[Write]:
    """One write for each port, which gives every row its own run's value for its own phase."""
    starts = accumulate((len(gauge.ids) for gauge in gauges), initial=0)
    written = [
        (start + row, place, phase)
        for place, (gauge, start) in enumerate(zip(gauges, starts, strict=False))
        for phase in range(PHASES)
        for row in gauge.tree.phase_rows[phase]
    ]
    rows, places, phases = map(list, zip(*written, strict=True))
    ports = zip(gauges[0].state.layers, actions[places, phases].unbind(1), strict=True)
    return [Write(Site(layer), rows, values) for layer, values in ports]


def _gradients(
    gauges: Sequence[Gauge], weights: Sequence[Array], precision: Precision
) -> list[Array]:
    graphs = [gauge.graphs[precision] for gauge in gauges]
    rows = [np.atleast_2d(each) for each in weights]
    found = [np.empty((len(each), *graphs[0].actions.shape[1:])) for each in rows]
    for row in range(max(map(len, rows))):
        wanting = [index for index, each in enumerate(rows) if row < len(each)]
        outputs, cotangents = [graphs[i].slacks for i in wanting], [rows[i][row] for i in wanting]
        pulled = _pull_back(outputs, graphs[0].actions, cotangents)
        for index in wanting:
            found[index][row] = pulled[graphs[index].place]
    return [
        each if asked.ndim == 2 else each[0] for each, asked in zip(found, weights, strict=True)
    ]


def _frame(shadows: Shadows, gauge: Gauge, zero: Array, precision: Precision) -> Frame:
    [reading] = _read(shadows, [gauge], [zero], precision)
    graph, rivals = gauge.graphs[precision], len(gauge.rivals)
    basis = hadamard_basis(rivals + 1)
    key = precision, gauge.subject.candidate_ids
    if key not in gauge.pullbacks:
        if len(gauge.pullbacks) == LISTS_KEPT:
            del gauge.pullbacks[next(iter(gauge.pullbacks))]
        pulled = [_pull_back([graph.scores], graph.actions, [row])[0] for row in basis]
        gauge.pullbacks[key] = np.reshape(pulled, (len(basis), *zero.shape))
    # The narrowest `emits` steps join the frame with their own gradients.
    steps = 2 * rivals + np.argsort(reading.slacks[2 * rivals :])[:FRAME_SIZE]
    picks = (steps[:, None] == np.arange(len(reading.slacks))).astype(np.float64)
    list_mixing = np.zeros((len(reading.slacks), len(basis)))
    contrasts = basis.T[gauge.subject.cell.target_index] - basis.T[gauge.rivals]
    list_mixing[: 2 * rivals] = np.tile(contrasts, (2, 1))
    directions = gauge.pullbacks[key], *_gradients([gauge], [picks], precision)
    return Frame(reading, np.concatenate(directions), np.hstack([list_mixing, picks.T]))


def hadamard_basis(size: int) -> Array:
    """min(8, size - 1) orthonormal zero-mean rows, from the first of a Hadamard matrix."""
    order = 1 << (size - 1).bit_length()
    columns = scipy.linalg.hadamard(order)[:size, : min(FRAME_SIZE + 1, size)]
    orthonormal, _ = np.linalg.qr(columns.astype(np.float64))
    return orthonormal.T[1:]  # the first is constant, so the rest sum to zero


def _pull_back(outputs: Sequence[Tensor], actions: Tensor, weights: Sequence[Array]) -> Array:
    cotangents = [torch.tensor(each) for each in weights]
    [gradient] = torch.autograd.grad(outputs, actions, cotangents, retain_graph=True)
    return gradient.cpu().double().numpy()
