"""Long strides with momentum, for targets that lie beyond the slope that starts at zero.

Careful steps settle in a narrow valley there. Steps longer than the largest action leave it, and
land where the model is far more sensitive.
"""

import numpy as np

from replaycert.abi.action import Array
from replaycert.engine.probe import Probe, Search
from replaycert.tiers.steps import Aim, emphasis, reach, unit

FIRST_STRIDE, LAST_STRIDE = 2.0, 0.35
"""In lengths of the largest action."""
MOMENTUM = 0.55
LAP = 96
HOPELESS = 10.0
"""A lap whose best action is still this many nats short ends the search."""


def stride(probe: Probe, budget: int) -> Search:
    return _laps(probe, budget, np.zeros(probe.shape))


def random_stride(probe: Probe, budget: int) -> Search:
    """The same from a random action, so that it does not repeat a tier that began at zero."""
    return _laps(probe, budget, probe.project(probe.rng.standard_normal(probe.shape)))


def _laps(probe: Probe, budget: int, action: Array) -> Search:
    aim, velocity, lap = Aim(probe), np.zeros(probe.shape), min(LAP, budget)
    strides = reach(probe) * np.geomspace(FIRST_STRIDE, LAST_STRIDE, lap)
    for update in range(budget + 1):
        reading = yield probe.read(action)
        shortfalls = aim.shortfalls(reading)
        aim.note(action, shortfalls)
        if update == budget or not np.isfinite(shortfalls).all():
            break
        if aim.is_out_of_reach(reading, update):
            break
        if shortfalls.max() <= 0:
            yield probe.propose(action)
            aim.missed()
        elif (update + 1) % lap == 0 and aim.best_gap > HOPELESS:
            break
        velocity = MOMENTUM * velocity + unit((yield probe.gradient(emphasis(shortfalls))))
        action = probe.project(action + strides[update % lap] * unit(velocity))
    if aim.has_untried_best:
        yield probe.propose(aim.best)
