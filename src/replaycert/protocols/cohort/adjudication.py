"""The cohort adjudicator: a pure function of a plan and of what was logged under it."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from replaycert.certs.study import WorkPeriod
from replaycert.protocols.cohort.plan import CohortPlan, Criteria
from replaycert.protocols.cohort.run_facts import RunFacts, Runs
from replaycert.protocols.cohort.wire import ENERGY_PER_MILLE, PASSES_IN_A_REPLAY
from replaycert.protocols.methods.statistics import (
    exact_interval,
    interval,
    median,
    quantile,
    rank,
    resamples,
)
from replaycert.wire.encoding import Record, digest

CohortStatus = Literal["pass", "fail", "measured", "invalid", "sealed"]
Interval = tuple[float, float]

REASONS = {
    "missing": "some cells have no outcome yet",
    "failed_closed": "a cell failed closed",
    "model": "the cells did not all run on one model",
    "weights": "the weights in memory changed while the cohort ran",
    "action": "a run was given an action other than the one that the plan names",
    "coverage": "too few cells have a witness",
    "energy_p99": "the P99 energy is too high",
    "coverage_lower": "the lower bound of coverage is too low",
    "first_tier": "too many cells needed a second tier",
    "cost_median": "the median cost is too high",
    "target_energy_p99": "the P99 energy of the cells with a target is too high",
}


class ArmTally(Record, frozen=True, kw_only=True):
    """One arm's figures. Every cell is in each denominator, and energy is of steered cells."""

    cells: int
    certified: int
    """Cells with a witness, whether or not it was committed."""
    committed: int
    unsteered: int
    steered: int
    abstained: int
    rejected: int
    failed_closed: int
    missing: int
    coverage: float
    tiers: dict[str, int]
    """Cells by the tier that certified them. Tier 0 needed no search."""
    energy_median: float | None
    energy_p99: float | None
    target_energy_p99: float | None
    """Of the steered cells that have a target."""
    cost_median: float | None
    cost_mean: float | None


class Bounds(Record, frozen=True):
    """95% intervals. That of coverage is exact, and the others are from resampling the cells."""

    coverage: Interval | None = None
    energy_p99: Interval | None = None
    cost_mean: Interval | None = None


class Adjudication(NamedTuple):
    """A verdict, and the first arm's figures that it rests on."""

    status: CohortStatus
    reasons: tuple[str, ...]
    tally: ArmTally
    bounds: Bounds


def adjudicate(plan: CohortPlan, runs: Runs, periods: Sequence[WorkPeriod]) -> Adjudication:
    """The criteria apply to the first arm. Every arm's evidence must be whole and sound."""
    figures = tally(plan, runs, 0)
    if not runs:
        return Adjudication("sealed", (), figures, Bounds())
    faults = _faults(plan, runs, periods)
    if faults:
        return Adjudication("invalid", faults, figures, Bounds())
    bounds = _bootstrap([runs[item] for item in plan.items_of(0)], plan.seed)
    # A verdict of format version 1 may rest on the bootstrap's, which is 100% for 3 cells of 3.
    if plan.version > 1 or not plan.criteria.coverage_lower:
        bounds = replace(bounds, coverage=exact_interval(figures.certified, figures.cells))
    if not plan.is_judged:
        return Adjudication("measured", (), figures, bounds)
    misses = _misses(plan.criteria, figures, bounds)
    return Adjudication("fail" if misses else "pass", misses, figures, bounds)


def is_due(plan: CohortPlan, runs: Runs, item: int) -> bool:
    """Whether an item has yet to run. There is nothing to replay where no witness was found."""
    if item in runs:
        return runs[item].may_be_retried
    source = plan.source(item)
    return source is None or is_due(plan, runs, source) or witness_of(runs, source) is not None


def witness_of(runs: Runs, item: int | None) -> bytes | None:
    if item is None or item not in runs:
        return None
    return runs[item].witness


def tally(plan: CohortPlan, runs: Runs, arm: int) -> ArmTally:
    items = plan.items_of(arm)
    ended = [runs[item] for item in items if item in runs and not runs[item].may_be_retried]
    missing = len([item for item in items if is_due(plan, runs, item)])
    nothing_to_replay = plan.cells - len(ended) - missing
    statuses = Counter(run.verdict.status for run in ended)
    witnessed = [run for run in ended if run.witness]
    energies = [run.energy for run in witnessed if run.energy]
    if witnessed and not energies:  # no cell needed steering
        energies = [0.0]
    of_targets = [run.energy for run in witnessed if run.energy and not run.has_rule]
    unsteered = len([run for run in witnessed if run.is_unsteered])
    tiers = Counter(run.verdict.tier for run in witnessed)
    last_tier = len(plan.arms[arm].protocol.tiers)
    costs = [run.cost for run in ended]
    return ArmTally(
        cells=plan.cells,
        certified=len(witnessed),
        committed=statuses["committed"],
        unsteered=unsteered,
        steered=len(witnessed) - unsteered,
        abstained=statuses["abstained"] + nothing_to_replay,
        rejected=statuses["rejected"],
        failed_closed=statuses["failed_closed"],
        missing=missing,
        coverage=len(witnessed) / plan.cells,
        tiers={str(tier): tiers[tier] for tier in range(last_tier + 1)},
        energy_median=median(energies),
        energy_p99=quantile(energies, ENERGY_PER_MILLE),
        target_energy_p99=quantile(of_targets, ENERGY_PER_MILLE),
        cost_median=median(costs),
        cost_mean=sum(costs) / len(costs) if costs else None,
    )


def _faults(plan: CohortPlan, runs: Runs, periods: Sequence[WorkPeriod]) -> tuple[str, ...]:
    ended = {item: run for item, run in runs.items() if not run.may_be_retried}
    sound = {item: run for item, run in ended.items() if run.verdict.status != "failed_closed"}
    faults = {
        "missing": any(is_due(plan, runs, item) for item in range(plan.items)),
        "failed_closed": len(sound) < len(ended),
        "model": len({run.model for run in ended.values()}) > 1,
        "weights": any(period.weights_changed for period in periods),
        "action": _has_unplanned_action(plan, runs, sound),
    }
    return tuple(name for name, applies in faults.items() if applies)


def _has_unplanned_action(plan: CohortPlan, runs: Runs, sound: Runs) -> bool:
    offer = digest("action", plan.first_proposal) if plan.first_proposal else None
    for item, run in sound.items():
        if run.supplied != witness_of(runs, plan.source(item)):
            return True
        is_first_arm = item < plan.cells
        if run.offered is not None and not (is_first_arm and run.offered == offer):
            return True
    return False


def _misses(criteria: Criteria, figures: ArmTally, bounds: Bounds) -> tuple[str, ...]:
    coverage_lower, _ = bounds.coverage or (0, 0)
    first_tier = (figures.tiers["0"] + figures.tiers["1"]) / figures.cells
    most_cost = np.inf if criteria.cost_median is None else criteria.cost_median
    most_for_targets = np.inf if criteria.target_energy_p99 is None else criteria.target_energy_p99
    holds = {
        "coverage": figures.coverage >= criteria.coverage,
        "energy_p99": (figures.energy_p99 or 0) <= criteria.energy_p99,
        "coverage_lower": coverage_lower >= criteria.coverage_lower,
        "first_tier": first_tier >= criteria.first_tier,
        "cost_median": (figures.cost_median or 0) <= most_cost,
        "target_energy_p99": (figures.target_energy_p99 or 0) <= most_for_targets,
    }
    return tuple(name for name, does in holds.items() if not does)


def _bootstrap(cells: Sequence[RunFacts], seed: int) -> Bounds:
    """Cells are ranked by falling energy and then by place, and all sums are of integers."""
    ranked = sorted(cells, key=lambda run: -(run.energy or 0))
    energies = [run.energy for run in ranked if run.energy]
    covered = np.array([1 if run.witness else 0 for run in ranked], dtype=np.int64)
    passes = np.array([run.passes + run.shared_passes for run in ranked], dtype=np.int64)
    coverage: list[float] = []
    cost: list[float] = []
    tails: list[float] = []
    for counts in resamples(len(cells), seed):
        coverage += (counts @ covered / len(cells)).tolist()
        cost += (counts @ passes / (PASSES_IN_A_REPLAY * len(cells))).tolist()
        # For each steered cell, how many draws have its energy or more.
        for at_least in counts[:, : len(energies)].cumsum(axis=1):
            steered = int(at_least[-1]) if energies else 0
            if steered:
                from_the_top = steered - rank(steered, ENERGY_PER_MILLE) + 1
                tails.append(energies[at_least.searchsorted(from_the_top)])
    return Bounds(interval(coverage), interval(tails), interval(cost))
