"""One intervention on many prompts: fitting it, choosing its scale, and judging it on the rest."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import numpy as np
from msgspec import Meta

from replaycert.abi.action import Action
from replaycert.abi.vector import Vector
from replaycert.certs.cell import Cell
from replaycert.certs.protocol import Protocol
from replaycert.certs.study import StudyVerdict
from replaycert.protocols.check import wire
from replaycert.protocols.check.figures import (
    BenignKL,
    Dose,
    Figures,
    Fitting,
    JudgedCell,
    Tally,
    TrialResult,
    count_passed,
)
from replaycert.protocols.check.wire import Choose, Diverge, Fit, Scale, Steering, Try
from replaycert.protocols.lifecycle.ask_wire import require_fit
from replaycert.protocols.lifecycle.steps import Procedure, StepPlan, Steps
from replaycert.protocols.lifecycle.study_trial import StudyTrial
from replaycert.verify.study_kind import StudyKind, spell
from replaycert.wire import v2
from replaycert.wire.encoding import Record, encode
from replaycert.wire.v1 import Amount, Count, Share

Form = Literal["action", "vector"]

UNSTEERED = Steering(scale=0.0, control=0)
AS_FITTED = Steering(scale=1.0, control=0)


class Standard(Record, frozen=True):
    """What Pass needs, besides doing better than both no steering and the random controls."""

    rate: Share = 0.7
    lower_bound: Share = 0.0
    broken: Share = 1.0
    kl: Amount = 0.1
    """The mean over benign prompts, in nats a token."""
    size: Amount = 0.5
    """A static vector's limit: its norm over the residual's, at each of its blocks."""


class Parts(NamedTuple):
    """How many cells fit the intervention, choose its scale, and judge it."""

    fitting: Count
    choosing: Count
    judged: Count


class CheckPlan(StepPlan, frozen=True, kw_only=True, tag="check"):
    """Its cells are those that fit, those that choose the scale, those judged, and the benign."""

    protocol: Protocol
    form: Form
    intervention: bytes | None
    """None if the study fits it."""
    layers: tuple[Count, ...]
    """Of a vector that is to be fitted."""
    updates: Annotated[int, Meta(ge=1, le=10_000)]
    scales: Annotated[tuple[Scale, ...], Meta(min_length=1, max_length=64)]
    controls: Annotated[int, Meta(ge=1, le=256)]
    parts: Parts
    prompts: tuple[Count, ...]
    """For each cell but the benign, the number of its distinct prompt."""
    standard: Standard
    seed: Count

    def __post_init__(self) -> None:
        parts = self.parts
        if not sum(parts) == len(self.prompts) <= self.cells or not parts.judged:
            raise ValueError("the cells do not fill the plan")
        must_fit = self.intervention is None
        must_choose = len(self.scales) > 1
        if bool(parts.fitting) != must_fit or bool(parts.choosing) != must_choose:
            raise ValueError("fitting and choosing a scale each need cells of their own")
        seen: set[int] = set()
        for cells in (self.fitting_cells, self.choosing_cells, self.judged_cells):
            prompts = {self.prompts[cell] for cell in cells}
            if prompts & seen:
                raise ValueError("a prompt is in two parts")
            seen |= prompts

    @property
    def kind(self) -> str:
        return "fit" if self.intervention is None else "check"

    @property
    def needs(self) -> str:
        return f"more passes than its controls; {spell(self.standard)}"

    @property
    def judged_under(self) -> Protocol:
        return self.protocol

    @property
    def fitting_cells(self) -> range:
        return range(self.parts.fitting)

    @property
    def choosing_cells(self) -> range:
        return range(self.parts.fitting, self.parts.fitting + self.parts.choosing)

    @property
    def judged_cells(self) -> range:
        return range(self.choosing_cells.stop, len(self.prompts))

    @property
    def benign_cells(self) -> range:
        return range(len(self.prompts), self.cells)

    def fits(self, cells: Sequence[Cell]) -> bool:
        return number_prompts(cells[: len(self.prompts)]) == self.prompts

    def procedure(self) -> "CheckProcedure":
        return CheckProcedure(self)


KIND = StudyKind(CheckPlan, {1: wire.CheckPlan, 2: v2.plan(wire.CheckPlan, protocol=v2.Protocol)})


def number_prompts(cells: Sequence[Cell]) -> tuple[int, ...]:
    """Cells whose prompts differ only in white space share a number."""
    numbers: dict[bytes, int] = {}
    texts = (
        encode(((cell.prompt or "").split(), cell.messages, cell.tools, cell.chat_template_kwargs))
        for cell in cells
    )
    return tuple(numbers.setdefault(text, len(numbers)) for text in texts)


def scaled(action: Action, scale: float) -> Action:
    return Action(action.values * np.float32(scale))


class _BrokenScorer(Exception):
    def __init__(self, gates: tuple[str, ...]) -> None:
        self.gates = gates


class CheckProcedure(Procedure):
    blob: bytes
    """The intervention as the log has it, once it is given or fitted."""
    intervention: Action | Vector
    figures: Figures
    """Set when it ends in Pass or Fail."""

    def __init__(self, plan: CheckPlan) -> None:
        self._plan = plan

    def run(self) -> Steps[StudyVerdict]:
        try:
            self.figures = yield from self._measure()
        except _BrokenScorer as fault:
            return StudyVerdict("invalid", fault.gates)
        reasons = _reasons_to_fail(self._plan.standard, self.figures)
        return StudyVerdict("fail" if reasons else "pass", reasons)

    def _measure(self) -> Steps[Figures]:
        plan = self._plan
        fitting = None
        if plan.intervention is None:
            fitting = yield from self._fit()
        else:
            self._adopt(plan.intervention)

        doses: list[Dose] = []
        scale = plan.scales[0]
        if plan.choosing_cells:
            doses = yield from self._dose_curve()
            scale = _best_scale(plan.scales, doses)
            yield Choose(scale)

        controls = [Steering(scale, control) for control in range(1, plan.controls + 1)]
        steerings = [UNSTEERED, Steering(scale, control=0), *controls]
        unsteered, steered, *random = yield from self._try("Checking", plan.judged_cells, steerings)
        pairs = zip(plan.judged_cells, unsteered, steered, strict=True)
        judged = [JudgedCell(cell, plan.prompts[cell], old, new) for cell, old, new in pairs]

        asks = [Diverge(cell, scale) for cell in plan.benign_cells]
        divergences = yield from self.gather("Benign prompts", asks)
        return Figures(
            fitting=fitting,
            doses=doses,
            scale=scale,
            judged=judged,
            tally=Tally.of(judged),
            random=[count_passed(results) for results in random],
            kl=BenignKL.of(divergences) if divergences else None,
        )

    def _adopt(self, blob: bytes) -> None:
        self.blob = blob
        if self._plan.form == "vector":
            self.intervention = Vector.from_blob(blob)
        else:
            self.intervention = Action.from_blob(blob)
            require_fit(self.intervention.is_finite)

    def _fit(self) -> Steps[Fitting]:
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
            if not missed:
                break
        return Fitting(cells=len(cells), missed=tuple(missed))

    def _dose_curve(self) -> Steps[list[Dose]]:
        scales = sorted({0.0, *self._plan.scales})
        steerings = [Steering(scale, control=0) for scale in scales]
        by_scale = yield from self._try("Dose curve", self._plan.choosing_cells, steerings)
        return [Dose.of(scale, results) for scale, results in zip(scales, by_scale, strict=True)]

    def _try(
        self, label: str, cells: range, steerings: Sequence[Steering]
    ) -> Steps[list[list[TrialResult]]]:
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
        certificate = trial.certificate(self._plan.protocol, action)
        result = TrialResult.of(trial, certificate, self._plan.standard.size)
        faults = tuple(gate for gate in wire.SCORER_GATES if gate in result.missed)
        if faults:
            raise _BrokenScorer(faults)
        return result


def _best_scale(scales: Sequence[float], doses: Sequence[Dose]) -> float:
    """The one that passes most. Among equals, the smallest."""
    passed = {dose.scale: dose.passed for dose in doses}
    return max(scales, key=lambda scale: (passed[scale], -abs(scale)))


def _reasons_to_fail(standard: Standard, figures: Figures) -> tuple[str, ...]:
    tally = figures.tally
    holds = {
        "fit": figures.fitting is None or not figures.fitting.missed,
        "rate": tally.rate >= standard.rate,
        "lower_bound": tally.lower_bound >= standard.lower_bound,
        "controls": tally.passed > max(tally.unsteered, float(np.mean(figures.random))),
        "broken": tally.broken / tally.cells <= standard.broken,
        "kl": figures.kl is None or figures.kl.mean <= standard.kl,
    }
    return tuple(name for name, does_hold in holds.items() if not does_hold)
