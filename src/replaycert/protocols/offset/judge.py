"""The offset study's steps, and the verdict that follows from them."""

from collections.abc import Sequence
from functools import partial
from itertools import combinations
from math import comb
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from replaycert.certs.study import StudyVerdict
from replaycert.protocols.frame.steps import (
    Procedure,
    StepJudge,
    StudySteps,
)
from replaycert.protocols.methods.attribution import Weighing, weigh
from replaycert.protocols.methods.attribution_wire import (
    SLACK,
    Updates,
    groups,
)
from replaycert.protocols.offset import wire
from replaycert.protocols.offset.figures import (
    OffsetComparison,
    OffsetFigures,
    OffsetResult,
    Prediction,
    RandomResult,
)
from replaycert.protocols.offset.plan import OffsetPlan
from replaycert.protocols.offset.wire import AccountingErrors, ByCondition
from replaycert.verify.study_kind import StudyKind
from replaycert.wire import v2


class _FrozenResult(NamedTuple):
    correct: int
    mean_lead: float


class _LiveSet(NamedTuple):
    updates: Updates
    correct: int
    is_smallest: bool


class OffsetProcedure(Procedure):
    def __init__(self, plan: OffsetPlan) -> None:
        self.figures: OffsetFigures | None = None
        """Set by the last step."""
        self._plan = plan
        self._thresholds = plan.rule

    def run(self) -> StudySteps[StudyVerdict]:
        plan = self._plan
        comparison, tested = yield from self._compare()
        errors, rounding = comparison.accounting, wire.ROUNDING[plan.precision]
        if errors.direct_path > rounding.direct_path or errors.residual > rounding.residual:
            return StudyVerdict("invalid", ("accounting",))

        weighing = self._weigh(comparison, tested)
        passes = weighing.mechanism in ("supported", "narrowed")
        prediction = None
        if passes:
            prediction = yield from self._predict(comparison.leads)

        # Only now, so that nothing is frozen on a held-out case before the prediction is logged.
        sets = groups(plan.updates) | plan.freeze
        results = yield from self._freeze(range(plan.cases), list(sets.values()))
        frozen = {name: result.correct for name, result in zip(sets, results, strict=True)}
        self.figures = OffsetFigures(
            comparison=comparison, weighing=weighing, prediction=prediction, frozen=frozen
        )
        reasons: list[str] = [weighing.mechanism]
        if prediction is not None and not prediction.holds:
            reasons.append("prediction")
        return StudyVerdict("pass" if passes else "fail", tuple(reasons))

    def _compare(self) -> StudySteps[tuple[OffsetComparison, OffsetResult]]:
        """Also gives the result of the offset that is being tested."""
        plan, cases = self._plan, range(self._plan.cases)
        count = len(plan.prefixes) + 1  # the position shift has an offset too
        [norms] = yield from self.gather("Fitting", [wire.Offsets(count)])
        leads = yield from self.gather("Comparing", [wire.Compare(c, count) for c in cases])
        randoms = yield from self.gather(
            "Controls", [wire.Scatter(c, plan.controls) for c in cases]
        )
        errors = yield from self.gather("Accounting", [wire.Account(c) for c in cases])

        results = [
            OffsetResult(norm, count_correct([by_offset[number] for by_offset in leads]))
            for number, norm in enumerate(norms)
        ]
        position = results.pop()
        random_correct = np.count_nonzero(np.array(randoms) > 0, axis=0)
        comparison = OffsetComparison(
            cases=plan.cases,
            offsets=dict(zip(plan.prefixes, results, strict=True)),
            position=position,
            random=RandomResult(random_correct.tolist(), float(random_correct.mean())),
            accounting=AccountingErrors(
                direct_path=max(each.direct_path for each in errors),
                residual=max(each.residual for each in errors),
            ),
            leads=[by_offset[0] for by_offset in leads],
        )
        return comparison, results[0]

    def _weigh(self, comparison: OffsetComparison, tested: OffsetResult) -> Weighing:
        correct, control_prefixes = tested.correct, self._plan.prefixes[1:]
        rivals = {
            "direct": correct.direct,
            "output_bias": correct.output_bias,
            "random": comparison.random.mean,
            "position": comparison.position.correct.steered,
        }
        for name in control_prefixes:
            rivals[prefix_rival(name)] = comparison.offsets[name].correct.steered
        weighing = weigh(
            correct.bare,
            correct.steered,
            rivals,
            self._thresholds,
            without_computation=wire.WITHOUT_COMPUTATION,
            least_gain=self._thresholds.gain * comparison.cases,
        )
        if weighing.mechanism == "supported" and not control_prefixes:
            return replace(weighing, mechanism="narrowed")
        return weighing

    def _predict(self, leads: Sequence[ByCondition[float]]) -> StudySteps[Prediction | None]:
        """With no fresh cases in the plan, every second case is kept from the choice of updates."""
        plan, tolerance = self._plan, self._thresholds.tolerance
        choosing = range(plan.cases)
        held_out = range(plan.cases, plan.cases + plan.fresh)
        if not held_out:
            choosing, held_out = choosing[::2], choosing[1::2]
        correct = count_correct([leads[case] for case in choosing])
        gain = correct.steered - correct.bare
        if not held_out or gain <= 0:
            return None

        live = yield from self._smallest(choosing, correct.bare + self._thresholds.keeps * gain)
        rate = live.correct / len(choosing)
        yield wire.Predict(live.updates, rate, tolerance)
        [result] = yield from self._freeze(held_out, [self._all_but(live.updates)])
        return Prediction(
            live=list(live.updates),
            is_smallest=live.is_smallest,
            predicted=rate * len(held_out),
            correct=result.correct,
            fresh=len(held_out),
            holds=abs(result.correct / len(held_out) - rate) <= tolerance + SLACK,
        )

    def _smallest(self, cases: range, needed: float) -> StudySteps[_LiveSet]:
        """Try every set of each size while they are few. After that, add to the best one so far."""
        updates = self._plan.updates
        best = _LiveSet(updates=(), correct=0, is_smallest=True)
        for size in range(1, len(updates) + 1):
            is_exhaustive = best.is_smallest and comb(len(updates), size) <= wire.EXHAUSTIVE_SETS
            if is_exhaustive:
                sets = list(combinations(updates, size))
            else:
                sets = [(*best.updates, update) for update in self._all_but(best.updates)]
            results = yield from self._freeze(cases, [self._all_but(live) for live in sets])
            # Ties in the count go to the mean lead, and then to the names.
            result, live = max(zip(results, sets, strict=True))
            best = _LiveSet(live, result.correct, is_exhaustive)
            if best.correct >= needed:
                break
        return best

    def _freeze(self, cases: range, sets: Sequence[Updates]) -> StudySteps[list[_FrozenResult]]:
        frozen = tuple(sets)
        found = yield from self.gather("Freezing", [wire.Hold(case, frozen) for case in cases])
        leads = np.array(found)  # [case, set]
        counts = np.count_nonzero(leads > 0, axis=0).tolist()
        means = leads.mean(axis=0).tolist()
        return [_FrozenResult(count, mean) for count, mean in zip(counts, means, strict=True)]

    def _all_but(self, live: Updates) -> Updates:
        return tuple(update for update in self._plan.updates if update not in live)


def count_correct(leads: Sequence[ByCondition[float]]) -> ByCondition[int]:
    """A case is right if its answer leads the whole vocabulary."""
    counts = {
        condition: len([case for case in leads if getattr(case, condition) > 0])
        for condition in wire.CONDITIONS
    }
    return ByCondition(**counts)


def prefix_rival(prefix: str) -> str:
    """The name of the explanation that a control prefix stands for."""
    return f"prefix {prefix}"


KIND = StudyKind(
    OffsetPlan,
    {1: wire.OffsetPlanV1, 2: v2.plan(wire.OffsetPlanV1)},
    partial(StepJudge, OffsetProcedure),
)
