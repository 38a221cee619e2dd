"""Making a passing action smaller, whichever finder found it."""

from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any

import numpy as np

from replaycert.abi.action import Array
from replaycert.engine.probe import Finder, Probe, Proposal, Query, Search
from replaycert.tiers.steps import Aim, emphasis

MOST_PROPOSED = 3
OVERSHOOT = 0.03
SOFTNESS = 0.1
LAP = 14
"""Updates in which the pull towards a shorter action falls to nothing, before it begins again."""


def shrinking(finder: Finder, updates: int) -> Finder:
    """Before a finder's first proposal, propose smaller actions, the smallest first."""

    def search(probe: Probe, budget: int) -> Search:
        answer, left = None, updates
        with closing(finder(probe, budget)) as inner, suppress(StopIteration):
            while True:
                request = inner.send(answer)
                if isinstance(request, Proposal) and left > 1:
                    found = request.action.spread(probe.shape[0])[:, -probe.shape[1] :]
                    for action in _to_propose((yield from _smaller(probe, found, left - 2))):
                        yield probe.propose(action)
                    yield probe.read(found)  # the finder's next gradient is taken where it left off
                    left = 0
                answer = yield request

    return search


def _to_propose(passing: dict[int, Array]) -> list[Array]:
    """The smallest, and should replay refuse those, what one lap alone would have proposed."""
    updates = sorted(passing, reverse=True)
    first_lap = [update for update in updates if update <= LAP]
    chosen = dict.fromkeys(updates[:MOST_PROPOSED] + first_lap[:MOST_PROPOSED])
    return [passing[update] for update in chosen]


def _smaller(probe: Probe, action: Array, updates: int) -> Generator[Query, Any, dict[int, Array]]:
    """Approach the shortest action that meets the linearised gates.

    Returns each that passed and was the smallest so far, by its update. No step depends on
    `updates`, so a larger budget sees every action that a smaller one does.
    """
    aim, largest = Aim(probe), np.vdot(action, action)
    passing: dict[int, Array] = {}
    for update in range(updates + 1):
        shortfalls = aim.shortfalls((yield probe.read(action)))
        if shortfalls.max() <= 0 and np.vdot(action, action) < largest:
            passing[update] = action
            largest = np.vdot(action, action)
        if (
            update == updates
            or not np.isfinite(shortfalls).all()
            or (update == 0 and shortfalls.max() > 0)
        ):
            break
        gradient = yield probe.gradient(emphasis(shortfalls, SOFTNESS))
        unit = gradient / max(np.vdot(gradient, gradient), 1e-30)  # a step that gains one
        # The last updates of a lap only restore the gates.
        pull = 0.4 * max(0.0, 1 - 1.25 * (update % LAP) / LAP)
        useless = action - np.vdot(gradient, action) * unit
        action = probe.project(action - pull * useless + (shortfalls.max() + OVERSHOOT) * unit)
    return passing
