import math

import numpy as np
import pytest
from scipy import stats

from replaycert.protocols.flip.beside_gap import beside_gap
from replaycert.protocols.flip.comparison import Ratio
from replaycert.protocols.flip.judge import Flipped
from replaycert.protocols.flip.results import CellResult
from replaycert.protocols.methods.least_wire import Least
from tests.cells import EASY

RNG = np.random.default_rng(0)
GAPS, NOISE = RNG.uniform(0, 2, 200), RNG.normal(0, 0.3, 200)
IS_RIGHT = RNG.uniform(0, 2, 200) < GAPS


def result(energy, gap=1.0, is_right=True):
    return CellResult(EASY, Flipped(0, (gap, -gap), 1, Least(energy, energy, ())), is_right)


@pytest.mark.parametrize("extra", [0, 0.5])
def test_energy_adds_only_if_it_knows_what_the_gap_does_not(extra):
    energies = np.exp(GAPS + NOISE + extra * IS_RIGHT)
    found = beside_gap(list(map(result, energies, GAPS, IS_RIGHT)), seed=0)
    assert found.rightness.energy_adds == bool(extra)
    assert found.correlation == pytest.approx(stats.spearmanr(energies, GAPS).statistic)
    wins = stats.mannwhitneyu(energies[IS_RIGHT], energies[~IS_RIGHT]).statistic
    assert found.rightness.energy_auc == pytest.approx(wins / IS_RIGHT.sum() / (~IS_RIGHT).sum())


def test_an_energy_that_follows_the_gap_exactly_adds_nothing():
    found = beside_gap(list(map(result, GAPS**2, GAPS, IS_RIGHT)), seed=0)
    assert (found.rightness.partial, found.rightness.energy_adds) == (0, False)


def test_nothing_is_said_of_a_few_cells_or_of_cells_that_are_all_censored():
    assert beside_gap(list(map(result, GAPS[:5], GAPS)), seed=0) is None
    assert beside_gap([result(None, gap) for gap in GAPS], seed=0) is None


def test_a_ratio_is_a_paired_t_interval_of_the_cells_that_flipped_in_both():
    ours, theirs = np.exp(GAPS + NOISE), np.exp(GAPS)
    pairs = [*zip(map(result, ours), map(result, theirs), strict=True), (result(None), result(1.0))]
    found = Ratio.of(pairs)
    expected = stats.ttest_rel(np.log(ours), np.log(theirs)).confidence_interval()
    assert found.cells == 200
    assert found.interval == pytest.approx(tuple(map(math.exp, expected)))
    assert Ratio.of(pairs[-1:]) == Ratio(0, None, None)
