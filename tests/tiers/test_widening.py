"""Which searches pass the cohort's energy, on a slack that is linear in the action."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from replaycert.abi.abi import Abi
from replaycert.certs.protocol import PAPER, Tier
from replaycert.engine.probe import Frame, Probe, Proposal, Reading
from replaycert.tiers.registry import FINDERS
from replaycert.tiers.widening import widening
from replaycert.wire.v1 import probe_allowance

BUDGET = 96
ABI = Abi.of(None, 8, 4)
SLOPE = np.ones(ABI.shape) * 100 / 6


def first_proposal(finder, needed):
    """Its energy and its slack, where no action of less than the `needed` energy passes."""
    protocol = PAPER.extend(tiers=[Tier(finder, BUDGET)])
    terms = SimpleNamespace(protocol=protocol, abi=ABI, obey=None, rule=None, shape=None)

    def reading(action):
        slack = np.vdot(SLOPE, action) - 100 * needed**0.5
        return Reading(np.zeros(2), np.array([slack]), ("margin",))

    search, calls = widening(FINDERS[finder])(Probe(terms, 1), BUDGET), Counter()
    request = next(search)
    while not isinstance(request, Proposal):
        calls[request.call] += 1
        assert calls[request.call] <= probe_allowance(request.call, BUDGET, 0)
        answers = {
            "read": reading(np.resize(request.argument, ABI.shape)),
            "gradient": np.multiply.outer(request.argument.sum(axis=-1), SLOPE),
            "frame": Frame(reading(np.zeros(ABI.shape)), SLOPE[None], np.ones((1, 1))),
        }
        request = search.send(answers[request.call])
    assert not protocol.limits.exceeded_by(request.action)
    return request.action.energy, reading(request.action.values).slacks[0]


@pytest.mark.parametrize("finder", FINDERS)
def test_a_search_that_needs_it_goes_past_the_cohorts_energy(finder):
    energy, slack = first_proposal(finder, needed=0.019)
    assert (0.019 < energy <= 0.021, slack > 0) == (True, True)


@pytest.mark.parametrize("finder", FINDERS)
def test_a_search_that_does_not_need_it_stays_under(finder):
    energy, slack = first_proposal(finder, needed=0.016)
    assert (energy < 0.018, slack > 0) == (True, True)
