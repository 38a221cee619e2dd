"""Answers to probe queries. Many runs' rows go through the model in one pass, side by side."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from replaycert.abi.action import Array
from replaycert.certs.protocol import Precision
from replaycert.engine.forward import forward
from replaycert.engine.passes import Branching, Midway, Site, Write
from replaycert.engine.past import AnyPast, joined
from replaycert.engine.probe import FRAME_SIZE, Frame, Query, Reading
from replaycert.engine.state import LISTS_KEPT
from replaycert.engine.tree import Placed, side_by_side
from replaycert.errors import BadInput
from replaycert.tiers.objective import Objective
from replaycert.tiers.probe_models import ProbeModels

Answer = Reading | Frame | Array


def answer(probe_models: ProbeModels, asked: Sequence[tuple[Objective, Query]]) -> list[Answer]:
    """One answer to each query. No objective may be asked twice."""
    groups: defaultdict[object, list[int]] = defaultdict(list)
    answers: dict[int, Answer] = {}
    for index, (objective, query) in enumerate(asked):
        groups[query.call, query.precision, _pass_key(objective, query)].append(index)
    with torch.enable_grad():
        for indices in groups.values():
            objectives, queries = zip(*(asked[index] for index in indices), strict=True)
            arguments, precision = [query.argument for query in queries], queries[0].precision
            found: Sequence[Answer]
            match queries[0].call:
                case "read":
                    found = _read(probe_models, objectives, arguments, precision)
                case "gradient":
                    found = _gradients(objectives, arguments, precision)
                case "frame":
                    found = [_frame(probe_models, objectives[0], arguments[0], precision)]
            answers.update(zip(indices, found, strict=True))
    return [answers[index] for index in range(len(asked))]


def _pass_key(objective: Objective, query: Query) -> object:
    """Equal for queries that one pass can answer."""
    if query.call == "gradient":
        graph = objective.graphs.get(query.precision)
        if graph is None or query.argument.shape[-1] != len(graph.slacks):
            raise BadInput(
                f"a gradient needs a reading in {query.precision}, and a weight for each slack"
            )
        return id(graph.actions)
    # A NaN passes through a mask, so an action that could give one keeps to itself.
    is_tame = query.call == "read" and np.abs(query.argument).max() <= 1
    shares = is_tame and objective.state.pair.anatomy.scoring == "trees"
    return objective.state.abi if shares else id(objective)


def _read(
    probe_models: ProbeModels,
    objectives: Sequence[Objective],
    values: Sequence[Array],
    precision: Precision,
) -> list[Reading]:
    layers, pair = objectives[0].state.abi.layers, objectives[0].state.pair
    for objective in objectives:
        objective.graphs.pop(precision, None)
    sizes = [len(objective.tree.ids) for objective in objectives]
    ids = [[token for objective in objectives for token in objective.tree.ids]]
    past, branching = _shared_layout(objectives, precision)
    actions = torch.tensor(
        np.stack(values), dtype=torch.float32, device=pair.device
    ).requires_grad_()
    known = [objective.below[precision] for objective in objectives]
    below = [each for each in known if each is not None]
    midway = Midway(layers[0], torch.cat(below)[None]) if len(below) == len(known) else None
    result = forward(
        probe_models[precision],
        ids,
        past=past,
        branching=branching,
        writes=_writes(objectives, actions),
        captures=[Site(layers[0] - 1, "output")]
        if layers[0] and midway is None and pair.anatomy.skips_blocks
        else [],
        midway=midway,
    )
    for hidden in result.captured.values():
        for objective, part in zip(objectives, hidden[0].split(sizes), strict=True):
            objective.below[precision] = part
    parts = zip(objectives, result.logits.squeeze(0).split(sizes), strict=True)
    return [g.read(logits, precision, actions, place) for place, (g, logits) in enumerate(parts)]


def _shared_layout(
    objectives: Sequence[Objective], precision: Precision
) -> tuple[AnyPast, Branching]:
    """Each state's snapshot once, and then each tree, seeing only itself and its own snapshot."""
    seen = {objective.state: len(objective.state.prompt_ids) - 1 for objective in objectives}
    pasts = [state.snapshots[precision] for state, count in seen.items() if count]
    owners = torch.tensor(
        [index for index, count in enumerate(seen.values()) for _ in range(count)]
    )
    place = {state: index for index, state in enumerate(seen)}
    trees = [
        Placed(each.tree.depths, each.tree.sees, seen[each.state], owners == place[each.state])
        for each in objectives
    ]
    return joined(pasts), side_by_side(torch.cat([torch.arange(n) for n in seen.values()]), trees)


def _writes(objectives: Sequence[Objective], actions: Tensor) -> list[Write]:
    """One write for each port, which gives every row its own run's value for its own phase."""
    starts = accumulate((len(objective.tree.ids) for objective in objectives), initial=0)
    written = [
        (start + row, place, phase)
        for place, (objective, start) in enumerate(zip(objectives, starts, strict=False))
        for phase in range(objective.state.abi.phases)
        for row in objective.tree.rows_at(phase)
    ]
    rows, places, phases = map(list, zip(*written, strict=True))
    ports = zip(objectives[0].state.abi.layers, actions[places, phases].unbind(1), strict=True)
    return [Write(Site(layer), rows, values) for layer, values in ports]


def _gradients(
    objectives: Sequence[Objective], weights: Sequence[Array], precision: Precision
) -> list[Array]:
    graphs = [objective.graphs[precision] for objective in objectives]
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


def _frame(
    probe_models: ProbeModels, objective: Objective, zero: Array, precision: Precision
) -> Frame:
    [reading] = _read(probe_models, [objective], [zero], precision)
    graph, rivals = objective.graphs[precision], len(objective.utility.shape.rivals)
    basis = hadamard_basis(rivals + 1)
    key = precision, objective.subject.candidate_ids
    if key not in objective.frames:
        if len(objective.frames) == LISTS_KEPT:
            del objective.frames[next(iter(objective.frames))]
        pulled = [_pull_back([graph.scores], graph.actions, [row])[0] for row in basis]
        objective.frames[key] = np.reshape(pulled, (len(basis), *zero.shape))
    # The narrowest `emits` steps join the frame with their own gradients.
    steps = 2 * rivals + np.argsort(reading.slacks[2 * rivals :])[:FRAME_SIZE]
    picks = (steps[:, None] == np.arange(len(reading.slacks))).astype(np.float64)
    list_mixing = np.zeros((len(reading.slacks), len(basis)))
    contrasts = (
        basis.T[objective.subject.cell.target_index] - basis.T[objective.utility.shape.rivals]
    )
    list_mixing[: 2 * rivals] = np.tile(contrasts, (2, 1))
    directions = objective.frames[key], *_gradients([objective], [picks], precision)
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
