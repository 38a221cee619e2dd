"""The paper's tier 2: linearise the worst gates, and step only as far as that model holds."""

import numpy as np

from replaycert.engine.probe import Probe, Search
from replaycert.tiers.steps import Aim, advance, gap, least_change, reach

CONDITIONS = 3
OVERSHOOT = 0.1
SMALLEST_RADIUS = 0.02  # of the largest action; below it, rounding drowns what a step gains


def trust_region(probe: Probe, budget: int) -> Search:
    aim = Aim(probe)
    action = np.zeros(probe.shape)
    radius = reach(probe) / 2
    reading = yield probe.read(action)
    gradients = None
    for _ in range(budget):
        shortfalls = aim.shortfalls(reading)
        if radius < SMALLEST_RADIUS * reach(probe) or not np.isfinite(shortfalls).all():
            break
        if gradients is None:
            worst = np.argsort(-shortfalls)[:CONDITIONS]
            worst = worst[shortfalls[worst] > min(shortfalls.max(), 0) - 1]
            gradients = yield probe.gradient(worst[:, None] == np.arange(len(shortfalls)))
        # Bring the worst slacks level with each other first, since the radius may not reach zero.
        needs = shortfalls[worst] - max(shortfalls.max() - 1, 0) + OVERSHOOT
        weights = least_change(gradients, needs)
        direction = np.tensordot(weights / max(weights.sum(), 1e-30), gradients, axes=1)
        step = advance(probe, action, direction, max(shortfalls.max(), 0) + OVERSHOOT, radius)
        result = yield probe.read(step)
        reached = aim.shortfalls(result)
        aim.note(step, reached)
        gained = gap(shortfalls) - gap(reached)
        if gained > 0.5 * np.vdot(direction, step - action):
            radius = min(1.5 * radius, reach(probe))
        elif not gained > 0:
            radius *= 0.5
        if gained > 0 or reached.max() <= 0:
            action, reading, gradients = step, result, None
        if reached.max() <= 0:
            yield probe.propose(action)
            aim.missed()
    if aim.has_untried_best:
        yield probe.propose(aim.best)
