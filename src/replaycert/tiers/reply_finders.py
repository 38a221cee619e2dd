"""The three tiers under a rule. Each step has its own writes, and moves by its own length."""

import numpy as np

from replaycert.abi.action import Array
from replaycert.engine.probe import Probe, Reading, Search
from replaycert.tiers.steps import Aim

OVERSHOOT = 0.3
MOMENTUM = 0.5
PATIENCE = 16
"""Updates that the first tier spends on one step, and a later tier on no progress."""
PROGRESS = 0.05
EAGERNESS = 1.3
"""Each update that a step resists makes its next this much longer than the slope asks."""
LAP = 48
FIRST_STRIDE, LAST_STRIDE = 1.5, 0.3
"""In lengths of one step's largest writes."""
HELPERS = 2
"""Later tiers also write to so many steps before one that misses."""


def step_by_step(probe: Probe, budget: int) -> Search:
    """Decode, and solve only the steps that would break the rule."""
    aim, action, velocity = Aim(probe), np.zeros(probe.shape), np.zeros(probe.shape)
    tries = np.zeros(len(action))
    for update in range(budget + 1):
        reading: Reading = yield probe.read(action)
        shortfalls = aim.shortfalls(reading)
        action = action.copy()
        for stale in (action, velocity, tries):  # they were for a reply that went another way
            stale[len(shortfalls) :] = 0
        if shortfalls.max() <= 0:
            yield probe.propose(action)
            aim.missed()
            continue  # the next reading is more careful
        if update == budget or not np.isfinite(shortfalls).all() or tries.max() >= PATIENCE:
            break
        [missed] = np.nonzero(shortfalls > 0)
        gradient = yield probe.gradient(shortfalls > 0, since=int(missed[0]))
        velocity[missed] = MOMENTUM * velocity[missed] + _units(gradient[missed])
        needed = (shortfalls[missed] + OVERSHOOT) / _norms(gradient[missed]).flatten()
        lengths = np.minimum(needed * EAGERNESS ** tries[missed], FIRST_STRIDE * _reach(probe))
        action[missed] += lengths[:, None, None] * _units(velocity[missed])
        action = probe.project(action)
        tries[missed] += 1
    yield probe.propose(action)  # so that an abstention can say where it stopped


def together(probe: Probe, budget: int) -> Search:
    """Solve all the steps that miss at once, with the help of those just before them."""
    return _lap(probe, min(budget, LAP), from_random=False)


def together_from_random(probe: Probe, budget: int) -> Search:
    """The same, but a step's first writes are random, so that it takes another way."""
    return _lap(probe, min(budget, 2 * LAP), from_random=True)


def _lap(probe: Probe, updates: int, from_random: bool) -> Search:
    aim, action, velocity = Aim(probe), np.zeros(probe.shape), np.zeros(probe.shape)
    strides = _reach(probe) * np.geomspace(FIRST_STRIDE, LAST_STRIDE, updates + 1)
    last_gain = 0
    for update, stride in enumerate(strides):
        shortfalls = aim.shortfalls((yield probe.read(action, whole=True)))
        action = action.copy()
        action[len(shortfalls) :] = 0
        if shortfalls.max() < aim.best_gap - PROGRESS:
            last_gain = update
        aim.note(action, shortfalls)
        while shortfalls.max() <= 0:
            yield probe.propose(action)
            aim.missed()
            shortfalls = shortfalls + Aim.FURTHER
        if update in (updates, last_gain + PATIENCE) or not np.isfinite(shortfalls).all():
            break
        [missed] = np.nonzero(shortfalls > 0)
        moving = np.unique((missed[:, None] - np.arange(HELPERS + 1)).clip(min=0))
        gradient = yield probe.gradient(shortfalls.clip(0, 1), since=int(moving[0]))
        velocity[moving] = MOMENTUM * velocity[moving] + _units(gradient[moving])
        # A helper or a near miss moves less, so that it does not undo a step that holds.
        share = np.where(shortfalls[moving] > 0, (shortfalls[moving] / 2).clip(0.2, 1), 0.25)
        action = action.copy()
        if from_random:
            fresh = missed[~action[missed].any(axis=(1, 2))]
            action[fresh] = _reach(probe) * _units(probe.rng.standard_normal(action[fresh].shape))
        action[moving] += (stride * share)[:, None, None] * _units(velocity[moving])
        action = probe.project(action)
    yield probe.propose(aim.best if aim.has_untried_best else action)


def _reach(probe: Probe) -> float:
    """The norm of one step's largest writes."""
    return float(probe.limits.write * np.sqrt(probe.shape[1]))


def _norms(steps: Array) -> Array:
    norms: Array = np.sqrt(np.square(steps).sum(axis=(1, 2), keepdims=True)).clip(min=1e-30)
    return norms


def _units(steps: Array) -> Array:
    return steps / _norms(steps)
