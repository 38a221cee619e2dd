"""The steps of `check` and `fit`, and the verdict that follows from them."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from replaycert.abi.action import Action
from replaycert.abi.vector import Vector
from replaycert.certs.study import StudyVerdict
from replaycert.protocols.check import wire, wire_v2, wire_v3
from replaycert.protocols.check.figures import (
    BenignKL,
    CheckFigures,
    CheckTally,
    Counts,
    Dose,
    Fitting,
    JudgedCell,
    Rung,
    TrialResult,
    count_passed,
    count_preferred,
)
from replaycert.protocols.check.plan import CheckPlan, allowance
from replaycert.protocols.check.wire import Choose, Diverge, Fit, Steering, Try
from replaycert.protocols.check.wire_v2 import NORMS, ChooseNorms, FitFold
from replaycert.protocols.frame.steps import Procedure, StepJudge, StudySteps, require_sound_scorer
from replaycert.protocols.frame.trial import StudyTrial, require_fit
from replaycert.protocols.methods.norms import with_norms
from replaycert.verify.study_kind import StudyKind

UNSTEERED = Steering(scale=0.0, control=0)
AS_FITTED = Steering(scale=1.0, control=0)


def scaled(action: Action, scale: float) -> Action:
    return Action(action.values * np.float32(scale))


class CheckProcedure(Procedure):
    blob: bytes
    """The intervention as the log has it, once it is given or fitted."""
    intervention: Action | Vector

    def __init__(self, plan: CheckPlan) -> None:
        self.protocol = plan.protocol
        """The one that the next step is under."""
        self.fitting: Fitting | None = None
        self.rungs: list[Rung] = []
        self.figures: CheckFigures | None = None
        """Set when it ends in Pass or Fail, if any cell was judged."""
        self.kl: BenignKL | None = None
        self._plan = plan

    def run(self) -> StudySteps[StudyVerdict]:
        plan = self._plan
        reasons = yield from self._obtain()
        if plan.judged_cells:
            self.figures = yield from self._judge()
        scale = self.figures.scale if self.figures else plan.scales[0]
        requests = [Diverge(cell, scale) for cell in plan.benign_cells]
        divergences = yield from self.gather("Benign prompts", requests)
        self.kl = BenignKL.of(divergences) if divergences else None
        if self.figures:
            reasons += _reasons_to_fail(plan, self.figures, self.kl)
        if reasons:
            return StudyVerdict("fail", reasons)
        return StudyVerdict("pass" if self.figures else "fitted")

    def _obtain(self) -> StudySteps[tuple[str, ...]]:
        """Take the intervention that is given, or fit one. Returns any reasons to fail."""
        plan = self._plan
        if plan.intervention is not None:
            self._adopt(plan.intervention)
            return ()
        reasons = []
        if plan.wanted_rate is not None:
            is_reached = yield from self._find_limits(plan.wanted_rate)
            if not is_reached:
                reasons.append("limits")
        self.fitting = yield from self._fit()
        if len(self.fitting.missed) > plan.misses_allowed:
            reasons.append("fit")
        return tuple(reasons)

    def _find_limits(self, rate: float) -> StudySteps[bool]:
        """Fit on one fold and try the other, both ways, within ever larger limits."""
        plan = self._plan
        allowed = allowance(1 - rate, plan.parts.fitting)
        for norms in NORMS:
            self.protocol = with_norms(plan.protocol, norms)
            results: list[TrialResult] = []
            for fold, cells in enumerate(plan.folds):
                label = f"Norms {norms:g} times as large, fold {fold + 1}"
                [blob] = yield from self.gather(label, [FitFold(norms, fold)])
                self._adopt(blob)
                results += (yield from self._try(label, cells, [AS_FITTED]))[0]
                is_reached = len(results) - count_passed(results) <= allowed
                if not is_reached:
                    break
            self.rungs.append(Rung(norms, count_passed(results), len(results)))
            if is_reached:
                break
        self.chosen_protocol = self.protocol
        yield ChooseNorms(norms)
        return is_reached

    def _judge(self) -> StudySteps[CheckFigures]:
        plan = self._plan
        doses: list[Dose] = []
        scale = plan.scales[0]
        if plan.choosing_cells:
            doses = yield from self._dose_curve()
            scale = _best_scale(plan, doses)
            yield Choose(scale)

        controls = [Steering(scale, control) for control in range(1, plan.controls + 1)]
        steerings = [UNSTEERED, Steering(scale, control=0), *controls]
        unsteered, steered, *random = yield from self._try("Checking", plan.judged_cells, steerings)
        pairs = zip(plan.judged_cells, unsteered, steered, strict=True)
        judged = [JudgedCell(cell, plan.prompts[cell], old, new) for cell, old, new in pairs]

        [prompted] = yield from self._try("The baseline", plan.baseline_cells, [UNSTEERED])

        def counts(count: Callable[[Sequence[TrialResult]], int]) -> Counts:
            return Counts(
                steered=count(steered),
                unsteered=count(unsteered),
                random=tuple(map(count, random)),
                prompted=count(prompted) if prompted else None,
            )

        return CheckFigures(
            doses=doses,
            scale=scale,
            judged=judged,
            tally=CheckTally.of(judged),
            preference=counts(count_preferred),
            passes=counts(count_passed),
            prompted=prompted,
        )

    def _adopt(self, blob: bytes) -> None:
        self.blob = blob
        if self._plan.form == "vector":
            self.intervention = Vector.from_blob(blob)
        else:
            self.intervention = Action.from_blob(blob)
            require_fit(self.intervention.is_finite)

    def _fit(self) -> StudySteps[Fitting]:
        cells = self._plan.fitting_cells
        missed: list[int] = []
        for number in range(wire.FITTING_ROUNDS):
            [blob] = yield from self.gather("Fitting", [Fit(number)])
            self._adopt(blob)
            if self._plan.form == "vector":  # it need not hold on the cells that it came from
                break
            [results] = yield from self._try("Certifying the fitting cells", cells, [AS_FITTED])
            pairs = zip(cells, results, strict=True)
            missed = [cell for cell, result in pairs if not result.passed]
            if len(missed) <= self._plan.misses_allowed:
                break
        return Fitting(cells=len(cells), missed=tuple(missed))

    def _dose_curve(self) -> StudySteps[list[Dose]]:
        scales = sorted({0.0, *self._plan.scales})
        steerings = [Steering(scale, control=0) for scale in scales]
        by_scale = yield from self._try("Dose curve", self._plan.choosing_cells, steerings)
        return [Dose.of(scale, results) for scale, results in zip(scales, by_scale, strict=True)]

    def _try(
        self, label: str, cells: range, steerings: Sequence[Steering]
    ) -> StudySteps[list[list[TrialResult]]]:
        """[steering, cell]"""
        found = yield from self.gather(label, [Try(cell, tuple(steerings)) for cell in cells])
        results = []
        for place, steering in enumerate(steerings):
            results.append([self._result(trials[place], steering) for trials in found])
        return results

    def _result(self, trial: StudyTrial, steering: Steering) -> TrialResult:
        # A control has the same norms as the action, so the same limits hold or miss for both.
        action = None
        if isinstance(self.intervention, Action) and steering.scale != 0:
            action = scaled(self.intervention, steering.scale)
        certificate = trial.certificate(self.protocol, action)
        result = TrialResult.of(trial, certificate, self._plan.standard.size)
        require_sound_scorer(result.missed, wire.SCORER_GATES)
        return result


def _best_scale(plan: CheckPlan, doses: Sequence[Dose]) -> float:
    """The one that passes most, of those that raise the preference if any does.

    Among equals, the smallest.
    """
    at = {dose.scale: dose for dose in doses}
    scales: Sequence[float] = plan.scales
    if plan.judges_preference:
        scales = [scale for scale in scales if at[scale].preferred > at[0].preferred] or scales
    return max(scales, key=lambda scale: (at[scale].passed, -abs(scale)))


def _reasons_to_fail(
    plan: CheckPlan, figures: CheckFigures, kl: BenignKL | None
) -> tuple[str, ...]:
    standard, tally = plan.standard, figures.tally
    compared = figures.preference if plan.judges_preference else figures.passes
    holds = {
        "rate": tally.rate >= standard.rate,
        "lower_bound": tally.lower_bound >= standard.lower_bound,
        "controls": compared.beats_controls,
        "baseline": compared.beats_baseline,
        "broken": tally.broken / tally.cells <= standard.broken,
        "kl": kl is None or kl.mean <= standard.kl,
    }
    return tuple(name for name, does_hold in holds.items() if not does_hold)


KIND = StudyKind(
    CheckPlan,
    {1: wire.CheckPlanV1, 2: wire_v2.CheckPlanV2, 3: wire_v3.CheckPlanV3},
    partial(StepJudge, CheckProcedure),
)
