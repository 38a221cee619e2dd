"""The offset study: whether a prefix's mean offset makes the model compute, or only pushes it."""

from collections.abc import Generator, Sequence
from itertools import combinations
from math import comb
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from replaycert.certs.cell import Cell
from replaycert.certs.protocol import Precision
from replaycert.certs.study import StudyVerdict
from replaycert.protocols.lifecycle.steps import Ask, Procedure, StepPlan, StudyState, TableAsk
from replaycert.protocols.methods.attribution import (
    Controls,
    Depth,
    Rule,
    Updates,
    downstream,
    groups,
    named,
    weigh,
    without,
)
from replaycert.verify.study_kind import spell
from replaycert.wire.v1 import Count, Label

CONDITIONS = "bare", "steered", "natural", "direct", "output_bias"
EXHAUSTIVE_SETS = 300
ROUNDING = {"fp32": (1e-2, 1e-4), "bf16": (4.0, 0.1)}
"""The most that rounding can explain of `Account`'s two errors."""
REASONS = {
    "no_effect": "the offset gains too little over the bare prompt",
    "rejected": "the gain needs no new computation downstream",
    "narrowed": "downstream computation is needed, but no control prefix tests the content",
    "supported": "downstream computation and the prefix's content are both needed",
    "prediction": "the sealed prediction missed",
}


class Offsets(TableAsk, frozen=True):
    """The norm of each prefix's offset, and last that of the position shift's."""

    count: int

    @property
    def shape(self) -> tuple[int, int]:
        return 1, self.count


class Compare(TableAsk, frozen=True):
    """The answer's lead over the vocabulary: a row for each offset, a column for each condition."""

    case: int
    offsets: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.offsets, len(CONDITIONS)


class Scatter(TableAsk, frozen=True):
    """The lead under each random direction."""

    case: int
    controls: int

    @property
    def shape(self) -> tuple[int, int]:
        return 1, self.controls


class Account(TableAsk, frozen=True):
    """How far freezing everything is from the direct path, and the residual from its parts' sum."""

    case: int

    @property
    def shape(self) -> tuple[int, int]:
        return 1, 2


class Hold(TableAsk, frozen=True):
    """The steered lead with each set of updates frozen."""

    case: int
    frozen: tuple[Updates, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return 1, len(self.frozen)


class Predict(Ask, frozen=True):
    live: Updates
    rate: float
    tolerance: float


class OffsetPlan(StepPlan, frozen=True, kw_only=True, tag="offset"):
    """Its cells are the fitting, testing and fresh inputs: bare, and then after each prefix."""

    layer: Count
    depth: Depth
    bos: bool
    precision: Precision
    prefixes: Annotated[tuple[Label, ...], Meta(min_length=1, max_length=64)]
    fit: Annotated[int, Meta(ge=1)]
    cases: Annotated[int, Meta(ge=1)]
    fresh: Count
    controls: Controls
    freeze: Annotated[dict[Label, Updates], Meta(max_length=64)]
    rule: Rule
    seed: Count

    def __post_init__(self) -> None:
        if self.layer >= self.depth:
            raise ValueError(f"`layer` must be below the model's {self.depth} blocks")
        if unknown := {u for group in self.freeze.values() for u in group} - set(self.updates):
            raise ValueError(f"{min(unknown)!r} is not one of {', '.join(self.updates)}")
        if self.cells != self.inputs * (1 + len(self.prefixes)):
            raise ValueError("the cells do not fill the plan")

    @property
    def inputs(self) -> int:
        return self.fit + self.cases + self.fresh

    @property
    def updates(self) -> Updates:
        return downstream(self.layer, self.depth)

    @property
    def needs(self) -> str:
        return f"a gain that needs downstream computation; {spell(self.rule)}"

    def fits(self, cells: Sequence[Cell]) -> bool:
        return len({cell.prompt for cell in cells[: self.inputs]}) == self.inputs

    def procedure(self, state: StudyState) -> Procedure:
        figures, cases, count = state.figures, range(self.cases), len(self.prefixes) + 1
        [[norms]] = yield from state.gather("Fitting", [Offsets(count)])
        leads = yield from state.gather("Comparing", [Compare(c, count) for c in cases])
        randoms = yield from state.gather("Controls", [Scatter(c, self.controls) for c in cases])
        errors = yield from state.gather("Accounting", [Account(case) for case in cases])
        errors = np.max(errors, axis=(0, 1)).tolist()
        if np.greater(errors, ROUNDING[self.precision]).any():
            return StudyVerdict("invalid", ("accounting",))
        correct = (np.array(leads) > 0).sum(axis=0).tolist()
        *offsets, position = (
            {"norm": float(norm), "correct": named(CONDITIONS, row)}
            for norm, row in zip(norms, correct, strict=True)
        )
        bare, steered, *_, direct, bias = correct[0]
        random = (np.array(randoms) > 0).sum(axis=(0, 1))
        figures |= {
            "cases": self.cases,
            "offsets": dict(zip(self.prefixes, offsets, strict=True)),
            "position": position,
            "random": {"correct": random.tolist(), "mean": float(random.mean())},
            "accounting": named(("direct_path", "residual"), errors),
            "leads": [named(CONDITIONS, table[0].tolist()) for table in leads],
        }
        rivals = {"direct": direct, "output_bias": bias, "random": random.mean()}
        rivals["position"] = correct[-1][1]
        rivals |= {
            f"prefix {n}": row[1] for n, row in zip(self.prefixes[1:], correct[1:], strict=False)
        }
        figures |= weigh(bare, steered, rivals, self.rule, self.rule.gain * self.cases)
        if figures["verdict"] == "supported" and len(self.prefixes) == 1:
            figures["verdict"] = "narrowed"
        passes = figures["verdict"] in ("supported", "narrowed")
        holds = not passes or (yield from self._predict(state, np.array(leads)[:, 0, :2] > 0))
        # Only now, so that nothing is frozen on a held-out case before the prediction is logged.
        sets = groups(self.updates) | self.freeze
        frozen, _ = yield from _correct(state, cases, list(sets.values()))
        figures["frozen"] = named(sets, frozen)
        reasons = figures["verdict"], *(() if holds else ("prediction",))
        return StudyVerdict("pass" if passes else "fail", reasons)

    def _predict(self, state: StudyState, correct: Any) -> Generator[Ask, Any, bool]:
        """With no fresh cases in the plan, every second case is kept from the choice of updates."""
        choosing, fresh = range(self.cases), range(self.cases, self.cases + self.fresh)
        if not fresh:
            choosing, fresh = choosing[::2], choosing[1::2]
        bare, steered = correct[choosing].sum(axis=0)
        if not fresh or steered <= bare:
            return True
        needed = bare + self.rule.keeps * (steered - bare)
        live, kept, is_smallest = yield from _smallest(state, choosing, self.updates, needed)
        rate = kept / len(choosing)
        yield Predict(live, rate, self.rule.tolerance)
        [got], _ = yield from _correct(state, fresh, [without(self.updates, live)])
        holds = abs(got / len(fresh) - rate) <= self.rule.tolerance + 1e-9
        state.figures["prediction"] = {
            "live": list(live),
            "is_smallest": is_smallest,
            "predicted": rate * len(fresh),
            "correct": got,
            "fresh": len(fresh),
            "holds": holds,
        }
        return holds


def _correct(
    state: StudyState, cases: range, frozen: list[Updates]
) -> Generator[Ask, Any, tuple[list[int], list[float]]]:
    """For each set that is frozen, how many cases are right, and their mean lead."""
    sets = tuple(frozen)
    leads = yield from state.gather("Freezing", [Hold(case, sets) for case in cases])
    return (np.array(leads) > 0).sum(axis=(0, 1)).tolist(), np.mean(leads, axis=(0, 1)).tolist()


def _smallest(
    state: StudyState, cases: range, updates: Updates, needed: float
) -> Generator[Ask, Any, tuple[Updates, int, bool]]:
    """Try every set of each size while they are few. After that, add to the best one so far."""
    best, kept, is_exhaustive = Updates(), 0, True
    for size in range(1, len(updates) + 1):
        is_exhaustive &= comb(len(updates), size) <= EXHAUSTIVE_SETS
        grown = [(*best, update) for update in without(updates, best)]
        sets = list(combinations(updates, size)) if is_exhaustive else grown
        counts, leads = yield from _correct(state, cases, [without(updates, s) for s in sets])
        kept, _, best = max(zip(counts, leads, sets, strict=True))
        if kept >= needed:
            break
    return best, kept, is_exhaustive
