"""The figures of the paper's panels, as JSON values."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any

import numpy as np

from replaycert.abi.action import Action
from replaycert.certs.gates import GATES
from replaycert.protocols.cohort.adjudication import Findings, witness_of
from replaycert.protocols.cohort.plan import Plan
from replaycert.protocols.cohort.run_facts import RunFacts
from replaycert.protocols.methods.statistics import median

WINDOWS = 1, 2, 4, 8, 64

Figures = dict[str, Any]


def panel_figures(plan: Plan, findings: Findings, action: Callable[[bytes], Action]) -> Figures:
    """For a panel whose evidence is whole."""
    match plan.panel:
        case None:
            return {}
        case "restarts":
            return _restarts(plan, findings, action)
        case "transfer":
            return _transfer(plan, findings)
        case "rediscovery":
            return _rediscovery(plan, findings)
        case "proposals":
            return _proposals(findings)
        case "cascade":
            return _cascade(plan, findings)


def _restarts(plan: Plan, findings: Findings, action: Callable[[bytes], Action]) -> Figures:
    distances, cosines = [], []
    for cell in range(plan.cells):
        names = filter(None, (witness_of(findings, i) for i in range(cell, plan.items, plan.cells)))
        for a, b in combinations([action(name).values.astype(np.float64) for name in names], 2):
            sizes = np.linalg.norm(a), np.linalg.norm(b)
            distances.append(float(np.linalg.norm(a - b) / np.mean(sizes)))
            cosines.append(float(np.vdot(a, b) / np.prod(sizes)))
    return {
        "runs": plan.items,
        "certified": sum(bool(each.verdict.action) for each in findings.values()),
        "pairs": len(distances),
        "distinct_pairs": sum(distance > 0 for distance in distances),
        "relative_distance": _spread(distances),
        "cosine": _spread(cosines),
    }


def _transfer(plan: Plan, findings: Findings) -> Figures:
    width = plan.utilities or 1
    matrix = np.zeros((plan.cells // width,) * 2, dtype=int)
    for item in range(plan.cells, plan.items):
        matrix[(plan.source(item) or 0) // width, item % plan.cells // width] += bool(
            witness_of(findings, item)
        )
    moved = [findings[item] for item in range(2 * plan.cells, plan.items) if item in findings]
    gates = GATES if plan.arms[0].protocol.utility == "emit" else GATES[:-1]
    return {
        "native": {"certified": int(matrix.trace()), "of": plan.cells},
        "transferred": {
            "certified": int(matrix.sum() - matrix.trace()),
            "of": plan.items - 2 * plan.cells,
        },
        "surviving": {gate: sum(gate not in each.missed for each in moved) for gate in gates},
        "matrix": matrix.tolist(),
    }


def _rediscovery(plan: Plan, findings: Findings) -> Figures:
    reference, replayed, *repeats = _covered(plan, findings)
    times = Counter(sum(cell in repeat for repeat in repeats) for cell in replayed)
    return {
        "reference": {"certified": len(reference), "of": plan.cells},
        "replayed": {"certified": len(replayed), "of": len(reference)},
        "times_rediscovered": {str(count): times[count] for count in range(len(repeats) + 1)},
    }


def _proposals(findings: Findings) -> Figures:
    failed = Counter(gate for each in findings.values() for gate in each.proposals)
    return {
        "proposals": failed.total(),
        "admitted": failed[None],
        "first_failed_gate": {gate: failed[gate] for gate in GATES},
    }


def _cascade(plan: Plan, findings: Findings) -> Figures:
    covered = dict(zip((arm.name for arm in plan.arms), _covered(plan, findings), strict=True))
    known = set().union(*covered.values())  # a cell is known realisable if any arm certified it
    figures: Figures = {
        "coverage": {"reference": len(known)} | {n: len(c) for n, c in covered.items()}
    }
    for index, arm in enumerate(plan.arms[1:], start=1):
        figures[f"cost_against_{arm.name.replace('-', '_')}"] = {
            f"m={m}": median(
                [
                    a / b
                    for a, b in zip(
                        *(_windows(plan, findings, i, m) for i in (0, index)), strict=True
                    )
                ]
            )
            for m in WINDOWS
        }
    return figures


def _windows(plan: Plan, findings: Findings, arm: int, m: int) -> Iterator[int]:
    """The cost of each m Utilities in a row in one context, going round, and one frame."""
    width = plan.utilities or 1
    for first in range(arm * plan.cells, (arm + 1) * plan.cells, width):
        for start in range(width):
            window: list[RunFacts] = [findings[first + (start + i) % width] for i in range(m)]
            yield sum(each.passes for each in window) + max(each.shared_passes for each in window)


def _covered(plan: Plan, findings: Findings) -> list[set[int]]:
    return [
        {cell for cell in range(plan.cells) if witness_of(findings, first + cell)}
        for first in range(0, plan.items, plan.cells)
    ]


def _spread(values: list[float]) -> Figures:
    return {
        "min": min(values, default=None),
        "median": median(values),
        "max": max(values, default=None),
    }
