import numpy as np
import pytest
import scipy.stats

from replaycert.protocols.methods.statistics import holm, lower_bound, sign_flip
from replaycert.protocols.p3c.effects import Margins, adjudicate, components, effect_of
from replaycert.protocols.p3c.layers import Curves, localise
from replaycert.protocols.p3c.wire import ALPHA, BUCKET, FAMILY, NO_OPS, REAL, SHUFFLED


def margins(symbols=16, real=1.0, shuffled=0.3, seed=0):
    """Clean margins of -2 and 2, and each record's recovery with a little noise."""
    recovery = np.random.default_rng(seed).normal(0, 0.02, (symbols, 2, 2, len(BUCKET)))
    recovery[..., REAL] += real
    recovery[..., SHUFFLED] += shuffled
    recovery[..., NO_OPS] = 0
    return Margins(-2 + 4 * recovery, np.full_like(recovery, -2), np.full_like(recovery, 2))


def test_the_papers_p_values_give_its_holm_column():
    measured = np.array([13, 192, 32, 704, 12, 4444]) / 65536
    assert measured == pytest.approx([198e-6, 0.00293, 488e-6, 0.010742, 183e-6, 0.06781], abs=5e-7)
    adjusted = holm([*measured, *[1] * 30])
    column = [0.006943, 0.09668, 0.016602, 0.34375, 0.006592, *[1] * 31]
    assert adjusted == pytest.approx(column, abs=5e-7)
    assert adjusted[0] == 35 * 13 / 65536
    assert holm([13 / 65536, *[1] * 35])[0] == 36 * 13 / 65536


@pytest.mark.parametrize("size", [2, 5, 12, 13, 16])
@pytest.mark.parametrize("decimals", [0, 1, 9], ids=["many ties", "some ties", "no ties"])
def test_the_sign_flip_test_is_scipys_exact_one(size, decimals):
    values = np.random.default_rng(size).normal(0.4, 1, size).round(decimals)
    exact = scipy.stats.permutation_test(
        (values,), np.sum, permutation_type="samples", alternative="greater", n_resamples=np.inf
    )
    assert sign_flip(values) == exact.pvalue


@pytest.mark.slow
def test_holm_holds_the_family_wise_error_and_is_needed_to():
    rng, studies = np.random.default_rng(619), 1000
    columns = rng.normal(10, 1, (16, 12)).T
    by_symbol = {("scope", str(number)): column for number, column in enumerate(columns)}
    strong = max(each.p for each in components(by_symbol))
    with_holm = without = 0
    for _ in range(studies):
        p_iut = [max(strong, sign_flip(null)) for null in rng.normal(size=(len(FAMILY), 16))]
        with_holm += min(holm(p_iut)) <= ALPHA
        without += min(p_iut) <= ALPHA
    assert 0 < with_holm / studies <= ALPHA + 2 * (ALPHA * (1 - ALPHA) / studies) ** 0.5
    assert without / studies > 0.7


def test_a_clear_effect_passes_and_the_unmeasured_do_not():
    judged = adjudicate({FAMILY[3]: margins()})
    assert [name for name in FAMILY if judged[name].passed] == [FAMILY[3]]
    assert (judged[FAMILY[3]].p_holm, judged[FAMILY[0]].p_holm) == (36 / 65536, 1)
    estimates = [each.estimate for each in judged[FAMILY[3]].effect.components]
    assert estimates == pytest.approx([4, 1, 1, 0.7] * 3, abs=0.03)


def test_one_null_component_sinks_a_hypothesis():
    one_way = margins()
    one_way.patched[:, 1, :, SHUFFLED] = one_way.patched[::-1, 1, :, REAL]
    judged = effect_of(one_way)
    assert [each.p > ALPHA for each in judged.components] == [n == 7 for n in range(12)]
    assert judged.p_iut > ALPHA


def test_too_few_symbols_give_p_1():
    assert effect_of(margins(12)).p_iut == 2**-12
    no_span = margins(12)
    no_span.clean_b[0, 1] = -2
    assert effect_of(no_span).p_iut == effect_of(margins(11)).p_iut == 1


def test_a_no_op_that_moves_by_one_bit_sinks_a_hypothesis():
    moved = margins()
    moved.patched[4, 0, 1, -1] = np.nextafter(-2, 0)
    assert not adjudicate({FAMILY[0]: moved})[FAMILY[0]].passed


@pytest.mark.parametrize(
    ("recovery", "transfer", "layers"),
    [
        ([0, 0.8, 0.9, 1, 1, 1], [0, 0, 0, 0, 1, 1], [2, 3]),
        ([1, 1, 1, 0, 0, 0], [0, 0, 0, 0, 1, 1], [0, 1]),
        ([0, 0, 1, 1, 0, 0], [0, 0, 1, 0, 0, 1], [2, 3]),
        ([0, 0.6, 0.6, 1, 1, 1], [0, 0, 0, 0, 1, 1], []),
        ([-1, -1, -1, -1, -1, -1], [0] * 6, []),
    ],
    ids=["best before onset", "earliest of equals", "no onset", "too narrow", "no recovery"],
)
def test_the_layer_rule(recovery, transfer, layers):
    sweep = Curves(np.array(recovery), np.array(transfer))
    assert localise([[sweep]] * 16).layers == layers


@pytest.mark.parametrize("successes", [0, 1, 17, 24])
def test_the_lower_bound_is_scipys_exact_one(successes):
    exact = scipy.stats.binomtest(successes, 24, alternative="greater").proportion_ci(0.95)
    assert lower_bound(successes, 24) == pytest.approx(exact.low, abs=1e-9)
