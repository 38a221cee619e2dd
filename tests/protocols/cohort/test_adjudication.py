import numpy as np
import pytest
from blake3 import blake3
from msgspec.structs import replace
from scipy.stats import binomtest

from replaycert.certs.entries import INTERRUPTED, Verdict
from replaycert.certs.protocol import DEFAULT, PAPER
from replaycert.certs.study import WorkPeriod
from replaycert.protocols.cohort.adjudication import adjudicate
from replaycert.protocols.cohort.arms import arms_of
from replaycert.protocols.cohort.panels import panel_figures
from replaycert.protocols.cohort.plan import Arm, CohortPlan, Criteria
from replaycert.protocols.cohort.run_facts import RunFacts
from replaycert.protocols.methods.statistics import quantile

ABSTAINED = RunFacts("r", Verdict("abstained", "exhausted", 3), passes=100)
FAILED = RunFacts("r", Verdict("failed_closed", "hooks", 1))
UNSTEERED = RunFacts("r", Verdict("committed", "unsteered", 0, b"z"), passes=4, energy=0.0)


def steered(energy=0.01, tier=1, **more):
    return RunFacts(
        "r", Verdict("committed", None, tier, b"a"), **{"passes": 10, "energy": energy} | more
    )


def adjudicated(runs, cells=None, periods=(), seed=0, version=2, **criteria):
    arms = (Arm("cohort", DEFAULT),)
    plan = CohortPlan(
        model="m", cells=cells or len(runs), arms=arms, criteria=Criteria(**criteria), seed=seed
    )
    return adjudicate(replace(plan, version=version), dict(enumerate(runs)), periods)


@pytest.mark.parametrize(
    ("runs", "settings", "status", "reasons"),
    [
        ([], {"cells": 3}, "sealed", ()),
        ([steered(0.018)] * 19 + [ABSTAINED], {}, "pass", ()),
        ([steered()] * 18 + [ABSTAINED], {}, "fail", ("coverage",)),
        ([steered()] * 99 + [steered(0.02)], {}, "pass", ()),
        ([steered()] * 98 + [steered(0.02)], {}, "fail", ("energy_p99",)),
        ([UNSTEERED] * 200 + [steered(0.02)], {}, "fail", ("energy_p99",)),
        ([steered()] * 19 + [ABSTAINED], {"coverage_lower": 0.9}, "fail", ("coverage_lower",)),
        ([steered(), steered(tier=2)], {"first_tier": 0.6}, "fail", ("first_tier",)),
        ([steered()], {"cost_median": 4.5}, "fail", ("cost_median",)),
        (
            [steered(0.3, has_rule=True), steered(0.01)],
            {"energy_p99": 0.5, "target_energy_p99": 0.018},
            "pass",
            (),
        ),
        (
            [steered(0.3, has_rule=True), steered(0.02)],
            {"energy_p99": 0.5, "target_energy_p99": 0.018},
            "fail",
            ("target_energy_p99",),
        ),
        ([steered()] * 99 + [FAILED], {}, "invalid", ("failed_closed",)),
        ([steered()] * 99, {"cells": 100}, "invalid", ("missing",)),
        ([steered(), RunFacts("r", INTERRUPTED)], {}, "invalid", ("missing",)),
        ([steered(), steered(model=b"other")], {}, "invalid", ("model",)),
        ([steered(supplied=b"a")], {}, "invalid", ("action",)),
        ([steered()], {"periods": [WorkPeriod(1, 1.0, ((b"a", b"b"),))]}, "invalid", ("weights",)),
    ],
)
def test_the_verdict(runs, settings, status, reasons):
    found = adjudicated(runs, **settings)
    assert (found.status, found.reasons) == (status, reasons)


def test_every_cell_stays_in_the_denominator_and_unsteered_ones_stand_apart():
    tally = adjudicated([steered(0.002), steered(0.004, tier=2), UNSTEERED, ABSTAINED]).tally
    assert (tally.committed, tally.unsteered, tally.abstained, tally.coverage) == (3, 1, 1, 0.75)
    assert (tally.energy_median, tally.energy_p99) == (0.003, 0.004)
    assert (tally.tiers, tally.cost_mean) == ({"0": 1, "1": 1, "2": 1, "3": 0}, 15.5)


@pytest.mark.slow
def test_the_bootstrap_is_the_documented_one():
    cells = [steered(n / 10_000, passes=n) for n in range(130, 0, -1)] + [ABSTAINED] * 9
    stream = blake3((7).to_bytes(8, "little"), derive_key_context="replaycert v1 bootstrap")
    words = np.frombuffer(stream.digest(4 * 139 * 10_000), "<u4").reshape(10_000, 139).tolist()
    samples = [[cells[word * 139 >> 32] for word in row] for row in words]

    def central(statistic):
        ordered = sorted(map(statistic, samples))
        return ordered[249], ordered[9749]

    bounds = adjudicated(cells, seed=7).bounds
    assert bounds.coverage == pytest.approx(tuple(binomtest(130, 139).proportion_ci()))
    first_version = adjudicated(cells, seed=7, version=1, coverage_lower=0.5)
    assert first_version.bounds.coverage == central(lambda s: sum(bool(c.energy) for c in s) / 139)
    assert bounds.cost_mean == central(lambda s: sum(c.cost for c in s) / 139)
    assert bounds.energy_p99 == central(lambda s: quantile([c.energy for c in s if c.energy], 990))
    assert adjudicated(cells, seed=8).bounds != bounds


def test_a_cost_window_pays_for_its_frame_once():
    plan = CohortPlan(
        panel="cascade", model="m", cells=2, utilities=2, arms=arms_of("cascade", PAPER, 1)
    )
    cascade = [steered(passes=4, shared_passes=8), ABSTAINED._replace(passes=8, shared_passes=8)]
    runs = dict(enumerate(cascade + [steered(passes=100)] * 6))
    figures = panel_figures(plan, runs, None).to_dict()
    assert figures["coverage"] == {
        "reference": 2,
        "cascade": 1,
        "full": 2,
        "short": 2,
        "early-stop": 2,
    }
    ratios = figures["cost_against_full"]
    assert ratios == pytest.approx({"m=1": 0.14, "m=2": 0.1})  # a longer one would repeat cells
