"""Finding one intervention for many cells. A mistake here can only cause a miss."""

from collections.abc import Sequence
from itertools import count, islice

import numpy as np
import scipy.special
import torch

from replaycert.abi.action import PHASES, PORTS, Action, Array
from replaycert.abi.projection import project
from replaycert.abi.vector import Vector
from replaycert.certs.context import Subject
from replaycert.certs.protocol import Protocol
from replaycert.engine.forward import Site
from replaycert.engine.probe import Query, Reading
from replaycert.protocols.bench import Bench
from replaycert.protocols.lab import Lab
from replaycert.tiers.calculator import answer
from replaycert.tiers.gauge import Gauge
from replaycert.tiers.steps import unit

CELLS_TOGETHER = 6
FIRST_STEP, LAST_STEP = 0.5, 0.1
"""In lengths of the largest action."""
MOMENTUM = 0.7
SOFTNESS = 0.25


def fit_action(
    lab: Lab,
    subjects: Sequence[Subject],
    protocol: Protocol,
    start: Array | None,
    updates: int,
    seed: int,
) -> Action:
    """Raise every cell's worst slack as far as the limits allow, a few cells at a time.

    It does not stop at the first pass, because the slack to spare is what carries to new prompts.
    """
    limits, shape = protocol.limits, (PHASES, PORTS, lab.pair.identity.hidden)
    gauges = [Gauge(lab.state(each, protocol), each, protocol, {}) for each in subjects]
    action, velocity = np.zeros(shape) if start is None else start, np.zeros(shape)
    reach, rng = np.linalg.norm(project(np.ones(shape), limits)), np.random.default_rng(seed)
    order = (
        gauges[n] for _ in range(updates * CELLS_TOGETHER) for n in rng.permutation(len(gauges))
    )
    for step in np.linspace(FIRST_STEP if start is None else 2 * LAST_STEP, LAST_STEP, updates):
        some = list(dict.fromkeys(islice(order, CELLS_TOGETHER)))
        with lab.isolated(some[0].state):
            gradient = _gradient(lab, some, action, protocol)
        velocity = MOMENTUM * velocity + unit(gradient)
        action = project(action + step * reach * unit(velocity), limits)
    return Action(action)


def _gradient(lab: Lab, gauges: Sequence[Gauge], action: Array, protocol: Protocol) -> Array:
    shadows, serving = lab.host.shadows, protocol.serving
    readings = answer(shadows, [(gauge, Query(1, "read", serving, action)) for gauge in gauges])
    weights = [_emphasis(each.slacks) for each in readings if isinstance(each, Reading)]
    asked = [(g, Query(1, "gradient", serving, w)) for g, w in zip(gauges, weights, strict=True)]
    total: Array = np.nan_to_num(np.array(answer(shadows, asked)).sum(axis=0))
    for gauge in gauges:
        gauge.graphs.clear()
    return total


def _emphasis(slacks: Array) -> Array:
    """On a cell's worst slacks, and less on a cell the more it has to spare."""
    worst = -SOFTNESS * scipy.special.logsumexp(-slacks / SOFTNESS)
    weights: Array = scipy.special.softmax(-slacks / SOFTNESS) * scipy.special.expit(-worst / 0.5)
    return weights


def fit_vector(lab: Lab, subjects: Sequence[Subject], layers: Sequence[int]) -> Vector:
    """The mean difference between target and rivals, at the first token where they part."""
    sites = [Site(layer, "output") for layer in layers]
    differences = []
    for subject in subjects:
        target, bench = subject.target_ids, Bench(lab, "fp32", [subject.prompt_ids])
        rivals = [ids for ids in subject.candidate_ids if ids != target]
        lane = bench.lane(0, [(*ids, 0) for ids in subject.candidate_ids])
        [trace] = bench.run([lane], sites)
        hidden, row = torch.stack([trace.captured[site] for site in sites], dim=1), lane.tree.row_of
        ends = [next(n for n in count(1) if target[:n] != rival[:n]) for rival in rivals]
        pairs = zip(rivals, ends, strict=True)
        each = [hidden[row[target[:end]]] - hidden[row[rival[:end]]] for rival, end in pairs]
        differences.append(torch.stack(each).mean(dim=0))
    means = torch.stack(differences).mean(dim=0).cpu().numpy()
    return Vector(dict(zip(layers, means, strict=True)))
