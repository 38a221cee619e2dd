"""The cohort adjudicator: a pure function of a plan and of what was logged under it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from replaycert.certs.study import StudyEvent, WorkPeriod
from replaycert.protocols.cohort.plan import Criteria, Plan
from replaycert.protocols.cohort.run_facts import PASSES_IN_A_REPLAY, RunFacts
from replaycert.protocols.methods.statistics import interval, median, quantile, rank, resamples
from replaycert.wire.encoding import Record, digest

Findings = Mapping[int, RunFacts]
State = Literal["pass", "fail", "invalid", "sealed"]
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
}


class Tally(Record, frozen=True, kw_only=True):
    """One arm's figures. Every cell is in each denominator, and energy is of steered cells."""

    cells: int
    certified: int
    """Cells with a witness, whether or not it was committed."""
    committed: int
    unsteered: int
    abstained: int
    rejected: int
    failed_closed: int
    missing: int
    coverage: float
    tiers: dict[str, int]
    """Cells by the tier that certified them. Tier 0 needed no search."""
    energy_median: float | None
    energy_p99: float | None
    cost_median: float | None
    cost_mean: float | None


class Bounds(Record, frozen=True):
    """95% percentile intervals, from resampling the cells."""

    coverage: Interval | None = None
    energy_p99: Interval | None = None
    cost_mean: Interval | None = None


class Ruling(NamedTuple):
    status: State
    reasons: tuple[str, ...]
    tally: Tally
    bounds: Bounds


def adjudicate(plan: Plan, findings: Findings, observed: Sequence[StudyEvent]) -> Ruling:
    """The criteria apply to the first arm. Every arm's evidence must be whole and sound."""
    figures = tally(plan, findings, 0)
    if not findings:
        return Ruling("sealed", (), figures, Bounds())
    if faults := _faults(plan, findings, observed):
        return Ruling("invalid", faults, figures, Bounds())
    bounds = _bootstrap([findings[cell] for cell in range(plan.cells)], plan.seed)
    misses = _misses(plan.criteria, figures, bounds)
    return Ruling("fail" if misses else "pass", misses, figures, bounds)


def is_due(plan: Plan, findings: Findings, item: int) -> bool:
    """Whether an item has yet to run. There is nothing to replay where no witness was found."""
    if item in findings:
        return findings[item].may_be_retried
    source = plan.source(item)
    return source is None or is_due(plan, findings, source) or bool(witness_of(findings, source))


def not_rehashed(findings: Findings, observed: Sequence[StudyEvent]) -> int:
    """How many runs ended in a sitting that was killed before it could rehash the weights."""
    covered = sum(each.runs for each in observed if isinstance(each, WorkPeriod) and each.weights)
    return max(0, sum(not each.may_be_retried for each in findings.values()) - covered)


def witness_of(findings: Findings, item: int | None) -> bytes | None:
    return findings[item].verdict.action if item is not None and item in findings else None


def tally(plan: Plan, findings: Findings, arm: int) -> Tally:
    items = range(arm * plan.cells, (arm + 1) * plan.cells)
    ended = [findings[i] for i in items if i in findings and not findings[i].may_be_retried]
    missing = sum(is_due(plan, findings, item) for item in items)
    statuses = Counter(each.verdict.status for each in ended)
    witnessed = [each for each in ended if each.verdict.action]
    energies = [each.energy for each in witnessed if each.energy] or [0.0] * bool(witnessed)
    tiers = Counter(each.verdict.tier for each in witnessed)
    costs = [each.cost for each in ended]
    return Tally(
        cells=plan.cells,
        certified=len(witnessed),
        committed=statuses["committed"],
        unsteered=sum(each.verdict.reason == "unsteered" for each in witnessed),
        abstained=statuses["abstained"] + plan.cells - len(ended) - missing,
        rejected=statuses["rejected"],
        failed_closed=statuses["failed_closed"],
        missing=missing,
        coverage=len(witnessed) / plan.cells,
        tiers={str(tier): tiers[tier] for tier in range(len(plan.arms[arm].protocol.tiers) + 1)},
        energy_median=median(energies),
        energy_p99=quantile(energies, 990),
        cost_median=median(costs),
        cost_mean=sum(costs) / len(costs) if costs else None,
    )


def _faults(plan: Plan, findings: Findings, observed: Sequence[StudyEvent]) -> tuple[str, ...]:
    ended = {item: each for item, each in findings.items() if not each.may_be_retried}
    sound = {item: each for item, each in ended.items() if each.verdict.status != "failed_closed"}
    weights = [pair for each in observed if isinstance(each, WorkPeriod) for pair in each.weights]
    offer = plan.first_proposal and digest("action", plan.first_proposal)
    found = {
        "missing": any(is_due(plan, findings, item) for item in range(plan.items)),
        "failed_closed": len(sound) < len(ended),
        "model": len({each.model for each in ended.values()}) > 1,
        "weights": any(loaded != rehashed for loaded, rehashed in weights),
        "action": any(
            each.supplied != witness_of(findings, plan.source(item))
            or each.offered not in (None, offer if item < plan.cells else None)
            for item, each in sound.items()
        ),
    }
    return tuple(name for name, applies in found.items() if applies)


def _misses(criteria: Criteria, figures: Tally, bounds: Bounds) -> tuple[str, ...]:
    most = np.inf if criteria.cost_median is None else criteria.cost_median
    holds = {
        "coverage": figures.coverage >= criteria.coverage,
        "energy_p99": (figures.energy_p99 or 0) <= criteria.energy_p99,
        "coverage_lower": (bounds.coverage or (0,))[0] >= criteria.coverage_lower,
        "first_tier": (figures.tiers["0"] + figures.tiers["1"]) / figures.cells
        >= criteria.first_tier,
        "cost_median": (figures.cost_median or 0) <= most,
    }
    return tuple(name for name, does in holds.items() if not does)


def _bootstrap(cells: Sequence[RunFacts], seed: int) -> Bounds:
    """Cells are ranked by falling energy and then by place, and all sums are of integers."""
    ranked = sorted(cells, key=lambda each: -(each.energy or 0))
    energies = [each.energy for each in ranked if each.energy]
    covered = np.array([bool(each.verdict.action) for each in ranked], dtype=np.int64)
    passes = np.array([each.passes + each.shared_passes for each in ranked], dtype=np.int64)
    coverage: list[float] = []
    cost: list[float] = []
    tails: list[float] = []
    for counts in resamples(len(cells), seed):
        coverage += (counts @ covered / len(cells)).tolist()
        cost += (counts @ passes / (PASSES_IN_A_REPLAY * len(cells))).tolist()
        for at_least in counts[:, : len(energies)].cumsum(axis=1):
            if energies and (drawn := int(at_least[-1])):
                tails.append(energies[at_least.searchsorted(drawn - rank(drawn, 990) + 1)])
    return Bounds(interval(coverage), interval(tails), interval(cost))
