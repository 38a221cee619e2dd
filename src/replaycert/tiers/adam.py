"""The paper's tier 3: projected Adam from zero, on every precision that the tier may see."""

import numpy as np

from replaycert.engine.probe import Probe, Search
from replaycert.tiers.steps import Aim, emphasis

RATE = 0.004
DECAYS = 0.9, 0.999
STAGE = 97
PATIENCE = 24


def adam(probe: Probe, budget: int) -> Search:
    """The paper's solver: it cannot stop before update 97, and continues while it misses."""
    return _solve(probe, budget, stops_early=False)


def adam_early_stop(probe: Probe, budget: int) -> Search:
    """Stops at the first pass, or once its pace could not close the gap within the budget."""
    return _solve(probe, budget, stops_early=True)


def _solve(probe: Probe, budget: int, stops_early: bool) -> Search:
    aim = Aim(probe)
    action, mean, square = np.zeros((3, *probe.shape))
    gaps: list[float] = []
    for update in range(budget + 1):
        readings = []
        for precision in probe.precisions:
            readings.append((yield probe.read(action, precision)))
        shortfalls = np.stack([aim.shortfalls(reading) for reading in readings])
        aim.note(action, shortfalls)
        gaps.append(shortfalls.max())
        if min(gaps) <= 0 and (stops_early or update >= STAGE):
            yield probe.propose(aim.best)
            aim.missed()
            gaps.clear()
        hopeless = stops_early and _is_hopeless(gaps, budget - update)
        if update == budget or hopeless or not np.isfinite(shortfalls).all():
            break
        gradient = np.zeros(probe.shape)
        for precision, weights in zip(probe.precisions, emphasis(shortfalls), strict=True):
            gradient += yield probe.gradient(weights, precision)
        mean = DECAYS[0] * mean + (1 - DECAYS[0]) * gradient
        square = DECAYS[1] * square + (1 - DECAYS[1]) * gradient**2
        first, second = (1 - decay ** (update + 1) for decay in DECAYS)
        action = probe.project(action + RATE * (mean / first) / (np.sqrt(square / second) + 1e-8))
    if aim.has_untried_best:
        yield probe.propose(aim.best)


def _is_hopeless(gaps: list[float], updates_left: int) -> bool:
    if len(gaps) <= PATIENCE:
        return False
    pace = (min(gaps[:-PATIENCE]) - min(gaps)) / PATIENCE
    return pace * updates_left < min(gaps)
