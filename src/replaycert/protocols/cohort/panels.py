"""The figures of the paper's panels."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any

import numpy as np

from replaycert.abi.action import Action
from replaycert.certs.gates import HARD_GATES, TARGET_GATES, in_order
from replaycert.certs.json_values import to_json_values
from replaycert.certs.utility import Utility
from replaycert.protocols.cohort.adjudication import witness_of
from replaycert.protocols.cohort.plan import CohortPlan
from replaycert.protocols.cohort.run_facts import Runs
from replaycert.protocols.methods.statistics import median
from replaycert.wire.encoding import Record

WINDOWS = 1, 2, 4, 8, 64

ReadAction = Callable[[bytes], Action]


class Spread(Record, frozen=True):
    min: float | None
    median: float | None
    max: float | None


class Covered(Record, frozen=True):
    certified: int
    of: int


class CostRatio(Record, frozen=True):
    window: int
    """How many Utilities share one frame."""
    median: float

    @property
    def label(self) -> str:
        return f"m={self.window}"


class PanelFigures(Record, frozen=True):
    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = to_json_values(self)
        return document


class Restarts(PanelFigures, frozen=True):
    runs: int
    certified: int
    pairs: int
    """Of witnesses for the same cell."""
    distinct_pairs: int
    relative_distance: Spread
    cosine: Spread


class Transfer(PanelFigures, frozen=True):
    native: Covered
    transferred: Covered
    surviving: dict[str, int]
    """How many transferred actions pass each gate."""
    matrix: list[list[int]]
    """Witnesses, by the prompt where they were found and the prompt where they were replayed."""


class Rediscovery(PanelFigures, frozen=True):
    reference: Covered
    replayed: Covered
    times_rediscovered: dict[str, int]


class Proposals(PanelFigures, frozen=True):
    proposals: int
    admitted: int
    first_failed_gate: dict[str, int]


class Cascade(PanelFigures, frozen=True):
    reference: int
    """Cells that are known to be realisable, because some arm certified them."""
    coverage: dict[str, int]
    """By arm."""
    cost_against: dict[str, list[CostRatio]]
    """The cascade's cost over that of each other arm."""

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = {"coverage": {"reference": self.reference} | self.coverage}
        for arm, ratios in self.cost_against.items():
            key = "cost_against_" + arm.replace("-", "_")
            document[key] = {ratio.label: ratio.median for ratio in ratios}
        return document


def panel_figures(plan: CohortPlan, runs: Runs, read_action: ReadAction) -> PanelFigures | None:
    """For a panel whose evidence is whole."""
    match plan.panel:
        case None:
            return None
        case "restarts":
            return _restarts(plan, runs, read_action)
        case "transfer":
            return _transfer(plan, runs)
        case "rediscovery":
            return _rediscovery(plan, runs)
        case "proposals":
            return _proposals(runs)
        case "cascade":
            return _cascade(plan, runs)


def _restarts(plan: CohortPlan, runs: Runs, read_action: ReadAction) -> Restarts:
    distances, cosines = [], []
    for cell in range(plan.cells):
        names = [witness_of(runs, item) for item in range(cell, plan.items, plan.cells)]
        witnesses = [read_action(name).values.astype(np.float64) for name in names if name]
        for a, b in combinations(witnesses, 2):
            sizes = np.linalg.norm(a), np.linalg.norm(b)
            distances.append(float(np.linalg.norm(a - b) / np.mean(sizes)))
            cosines.append(float(np.vdot(a, b) / np.prod(sizes)))
    return Restarts(
        runs=plan.items,
        certified=len([run for run in runs.values() if run.witness]),
        pairs=len(distances),
        distinct_pairs=len([distance for distance in distances if distance > 0]),
        relative_distance=_spread(distances),
        cosine=_spread(cosines),
    )


def _transfer(plan: CohortPlan, runs: Runs) -> Transfer:
    width = plan.utilities or 1
    prompts = plan.cells // width
    matrix = np.zeros((prompts, prompts), dtype=int)
    for item, run in runs.items():
        source = plan.source(item)
        if source is not None and run.witness:
            found_at, replayed_at = source // width, item % plan.cells // width
            matrix[found_at, replayed_at] += 1
    # The first arm searches, and the second replays each witness where it was found.
    moved_items = range(2 * plan.cells, plan.items)
    moved = [runs[item] for item in moved_items if item in runs]
    shipped = HARD_GATES + Utility.kind_of(plan.judged_under).gates
    gates = in_order([*shipped, *(gate for run in moved for gate in run.missed)])
    native = int(matrix.trace())
    return Transfer(
        native=Covered(native, of=plan.cells),
        transferred=Covered(int(matrix.sum()) - native, of=len(moved_items)),
        surviving={gate: len([run for run in moved if gate not in run.missed]) for gate in gates},
        matrix=matrix.tolist(),
    )


def _rediscovery(plan: CohortPlan, runs: Runs) -> Rediscovery:
    reference = _covered(plan, runs, 0)
    replayed = _covered(plan, runs, 1)
    repeats = [_covered(plan, runs, arm) for arm in range(2, len(plan.arms))]
    times = Counter(len([repeat for repeat in repeats if cell in repeat]) for cell in replayed)
    return Rediscovery(
        reference=Covered(len(reference), of=plan.cells),
        replayed=Covered(len(replayed), of=len(reference)),
        times_rediscovered={str(count): times[count] for count in range(len(repeats) + 1)},
    )


def _proposals(runs: Runs) -> Proposals:
    failed = Counter(gate for run in runs.values() for gate in run.proposals)
    gates = in_order([*TARGET_GATES, *filter(None, failed)])
    return Proposals(
        proposals=failed.total(),
        admitted=failed[None],
        first_failed_gate={gate: failed[gate] for gate in gates},
    )


def _cascade(plan: CohortPlan, runs: Runs) -> Cascade:
    realisable: set[int] = set()
    coverage, cost_against = {}, {}
    # A window longer than a prompt's row would count its cells twice.
    windows = sorted({min(size, plan.utilities or 1) for size in WINDOWS})
    for index, arm in enumerate(plan.arms):
        covered = _covered(plan, runs, index)
        realisable |= covered
        coverage[arm.name] = len(covered)
        if index > 0:
            cost_against[arm.name] = [_cost_ratio(plan, runs, index, size) for size in windows]
    return Cascade(len(realisable), coverage, cost_against)


def _cost_ratio(plan: CohortPlan, runs: Runs, arm: int, window: int) -> CostRatio:
    cascade = _window_costs(plan, runs, 0, window)
    other = _window_costs(plan, runs, arm, window)
    ratios = [ours / theirs for ours, theirs in zip(cascade, other, strict=True)]
    return CostRatio(window, median(ratios) or 0.0)


def _window_costs(plan: CohortPlan, runs: Runs, arm: int, size: int) -> Iterator[int]:
    """The cost of each `size` Utilities in a row of one prompt, going round, and of one frame."""
    width = plan.utilities or 1
    for first in plan.items_of(arm)[::width]:
        for start in range(width):
            window = [runs[first + (start + step) % width] for step in range(size)]
            yield sum(run.passes for run in window) + max(run.shared_passes for run in window)


def _covered(plan: CohortPlan, runs: Runs, arm: int) -> set[int]:
    """The cells that have a witness in this arm."""
    return {cell for cell, item in enumerate(plan.items_of(arm)) if witness_of(runs, item)}


def _spread(values: list[float]) -> Spread:
    return Spread(min(values, default=None), median(values), max(values, default=None))
