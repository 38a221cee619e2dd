"""The short solve over the whole action: from zero, from the K=8 frame, or from a random start."""

import numpy as np

from replaycert.abi.action import Array
from replaycert.engine.probe import Frame, Probe, Search
from replaycert.tiers.steps import Aim, advance, emphasis, gap, least_change, reach

CONDITIONS = 32
OVERSHOOT = 0.1


def pullback(probe: Probe, budget: int) -> Search:
    aim = Aim(probe)
    frame: Frame = yield probe.frame()
    start = _least_energy_mix(frame, aim.shortfalls(frame.reading))
    yield from short_solve(probe, budget, probe.project(start))


def random_start(probe: Probe, budget: int) -> Search:
    """The short solve from a random action a quarter as long as the largest, drawn by the seed."""
    start = probe.rng.standard_normal(probe.shape)
    yield from short_solve(
        probe, budget, probe.project(start * reach(probe) / 4 / np.linalg.norm(start))
    )


def short_solve(probe: Probe, budget: int, start: Array | None = None) -> Search:
    """Projected gradient steps, each as long as the worst slacks need. It never steps back."""
    aim = Aim(probe)
    action = np.zeros(probe.shape) if start is None else start
    radius, last_gap = reach(probe) / 2, np.inf
    for update in range(budget + 1):
        reading = yield probe.read(action)
        shortfalls = aim.shortfalls(reading)
        aim.note(action, shortfalls)
        while shortfalls.max() <= 0:
            yield probe.propose(action)
            aim.missed()
            shortfalls = aim.shortfalls(reading)
        if update == budget or not np.isfinite(shortfalls).all():
            break
        if aim.is_out_of_reach(reading, update):
            break
        if gap(shortfalls) > last_gap:
            radius *= 0.6
        last_gap = gap(shortfalls)
        gradient = yield probe.gradient(emphasis(shortfalls))
        action = advance(probe, action, gradient, shortfalls.max() + OVERSHOOT, radius)
    if aim.has_untried_best:
        yield probe.propose(aim.best)


def _least_energy_mix(frame: Frame, shortfalls: Array) -> Array:
    """The shortest action in the frame that meets the worst of the linearised gates."""
    # The frame cannot tell some candidates apart, and has nothing to say about those.
    [movable] = np.nonzero(np.abs(frame.mixing).sum(axis=1) > 1e-9)
    worst = movable[np.argsort(-shortfalls[movable])[:CONDITIONS]]
    if len(worst) == 0:
        return np.zeros(frame.directions.shape[1:])
    gradients = np.tensordot(frame.mixing[worst], frame.directions, axes=1)
    return np.tensordot(least_change(gradients, shortfalls[worst]), gradients, axes=1)
