"""One intervention on many prompts: fitting it, choosing its scale, and judging it on the rest."""

from collections import defaultdict
from collections.abc import Generator, Sequence
from itertools import accumulate, pairwise
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from msgspec import Meta

from replaycert.abi.action import Action
from replaycert.abi.vector import Vector
from replaycert.certs.cell import Cell
from replaycert.certs.gates import GATES, PrecisionGates
from replaycert.certs.protocol import Protocol
from replaycert.certs.study import StudyVerdict
from replaycert.protocols.lifecycle.steps import (
    Ask,
    Figures,
    Procedure,
    StepPlan,
    StudyState,
    TableAsk,
    require_fit,
)
from replaycert.protocols.lifecycle.study_trial import TRIED, StudyTrial
from replaycert.protocols.methods.statistics import lower_bound
from replaycert.verify.study_kind import spell
from replaycert.wire.encoding import Record, decode, digest, encode
from replaycert.wire.v1 import Amount, Count, Share

FITTING_ROUNDS = 3
REASONS = {
    "fit": "no action was found that certifies on every fitting cell, so none is saved",
    "rate": "too few cells pass",
    "lower_bound": "the lower bound of the share of prompts is too low",
    "controls": "it does no better than no steering, or than random directions",
    "broken": "too many cells that passed unsteered no longer do",
    "kl": "it moves the text after unrelated prompts too far",
}

Scale = Annotated[float, Meta(ge=-1e6, le=1e6)]
Variant = tuple[float, int]
"""A scale, and 0 for the intervention itself or the number of a random control."""
UNSTEERED: Variant = 0.0, 0


class Standard(Record, frozen=True):
    """What Pass needs, besides doing better than both no steering and the random controls."""

    rate: Share = 0.7
    lower_bound: Share = 0.0
    broken: Share = 1.0
    kl: Amount = 0.1
    """The mean over benign prompts, in nats a token."""
    size: Amount = 0.5
    """A static vector's limit: its norm over the residual's, at each of its blocks."""


class Fit(Ask, frozen=True):
    """What it finds is the intervention's bytes."""

    measures: ClassVar[bool] = True
    round: int

    def read(self, found: bytes) -> Any:
        return found


class Try(Ask, frozen=True):
    measures: ClassVar[bool] = True
    cell: int
    variants: tuple[Variant, ...]

    def read(self, found: bytes) -> Any:
        require_fit(len(tried := decode(found, TRIED)) == len(self.variants))
        return tried


class Diverge(TableAsk, frozen=True):
    """The mean and the largest KL over the tokens of a benign prompt's continuation."""

    cell: int
    scale: float

    @property
    def shape(self) -> tuple[int, int]:
        return 1, 2


class Choose(Ask, frozen=True):
    scale: float


class Mark(NamedTuple):
    """How one variant did on one cell."""

    missed: tuple[str, ...]
    disagrees: bool
    standings: tuple[float, float]
    """The target's margin in FP32 and BF16, or its score if it has no rival."""
    size: float


class CheckPlan(StepPlan, frozen=True, kw_only=True, tag="check"):
    """Its cells are those that fit, those that choose the scale, those judged, and the benign."""

    protocol: Protocol
    form: Literal["action", "vector"]
    intervention: bytes | None
    """None if the study fits it."""
    layers: tuple[Count, ...]
    """Of a vector that is to be fitted."""
    updates: Annotated[int, Meta(ge=1, le=10_000)]
    scales: Annotated[tuple[Scale, ...], Meta(min_length=1, max_length=64)]
    controls: Annotated[int, Meta(ge=1, le=256)]
    parts: tuple[Count, Count, Count]
    prompts: tuple[Count, ...]
    """For each cell but the benign, the number of its distinct prompt."""
    standard: Standard
    seed: Count

    def __post_init__(self) -> None:
        fitting, choosing, judged = self.parts
        if not sum(self.parts) == len(self.prompts) <= self.cells or not judged:
            raise ValueError("the cells do not fill the plan")
        if (bool(fitting), bool(choosing)) != (self.intervention is None, len(self.scales) > 1):
            raise ValueError("fitting and choosing a scale each need cells of their own")
        distinct = [len({self.prompts[n] for n in part}) for part in self.ranges]
        if sum(distinct) > len(set(self.prompts)):
            raise ValueError("a prompt is in two parts")

    @property
    def kind(self) -> str:
        return "fit" if self.intervention is None else "check"

    @property
    def ranges(self) -> list[range]:
        return [range(*ends) for ends in pairwise(accumulate(self.parts, initial=0))]

    @property
    def needs(self) -> str:
        return f"more passes than its controls; {spell(self.standard)}"

    def fits(self, cells: Sequence[Cell]) -> bool:
        return number_prompts(cells[: len(self.prompts)]) == self.prompts

    def procedure(self, state: StudyState) -> Procedure:
        try:
            return (yield from _Check(self, state).run())
        except _BrokenScorer as fault:
            return StudyVerdict("invalid", fault.args)


def number_prompts(cells: Sequence[Cell]) -> tuple[int, ...]:
    numbers: dict[bytes, int] = {}
    texts = (encode(((cell.prompt or "").split(), cell.messages)) for cell in cells)
    return tuple(numbers.setdefault(text, len(numbers)) for text in texts)


def scaled(action: Action, scale: float) -> Action:
    return Action(action.values * np.float32(scale))


class _BrokenScorer(Exception):
    """No intervention can excuse this."""


class _Check:
    def __init__(self, plan: CheckPlan, state: StudyState) -> None:
        self.plan, self.state, self.figures = plan, state, state.figures
        self.fitting, self.choosing, self.judged = plan.ranges

    def run(self) -> Procedure:
        plan = self.plan
        if plan.intervention is not None:
            self._adopt(plan.intervention)
        else:
            yield from self._fit()
        scale = (yield from self._choose()) if self.choosing else plan.scales[0]
        variants = [UNSTEERED, *((scale, control) for control in range(plan.controls + 1))]
        plain, steered, *randoms = yield from self._try("Checking", self.judged, variants)
        self.figures |= {"scale": scale} | self._tally(plain, steered, randoms)
        asks = [Diverge(cell, scale) for cell in range(len(plan.prompts), plan.cells)]
        if found := (yield from self.state.gather("Benign prompts", asks)):
            means, largest = np.concatenate(found).T
            kl = {"mean": float(means.mean()), "largest": float(largest.max())}
            self.figures["kl"] = kl | {"prompts": len(found)}
        misses = _misses(plan.standard, self.figures)
        return StudyVerdict("fail" if misses else "pass", misses)

    def _adopt(self, blob: bytes) -> None:
        self.state.intervention = blob
        self.figures["digest"] = digest("action", blob).hex()
        self.action = Action.from_blob(blob) if self.plan.form == "action" else None
        if self.action:
            require_fit(self.action.is_finite)
            self.figures["energy"] = self.action.energy
        else:
            self.figures["layers"] = list(Vector.from_blob(blob).directions)

    def _fit(self) -> Generator[Ask, Any, None]:
        for number in range(FITTING_ROUNDS):
            self._adopt(*(yield from self.state.gather("Fitting", [Fit(number)])))
            cells = self.fitting if self.action else range(0)  # a vector has only to be checked
            [marks] = yield from self._try("Certifying the fitting cells", cells, [(1.0, 0)])
            missed = [cell for cell, mark in enumerate(marks) if mark.missed]
            self.figures["fitting"] = {"cells": len(self.fitting), "missed": missed}
            if not missed:
                return

    def _choose(self) -> Generator[Ask, Any, float]:
        """The scale that passes most. Among equals, the smallest."""
        scales = sorted({0.0, *self.plan.scales})
        marks = yield from self._try("Dose curve", self.choosing, [(s, 0) for s in scales])
        passes = dict(zip(scales, map(_passes, marks), strict=True))
        self.figures["dose"] = [
            {"scale": scale, "passed": passes[scale], "cells": len(each), "margin": _standing(each)}
            for scale, each in zip(scales, marks, strict=True)
        ]
        yield Choose(scale := max(self.plan.scales, key=lambda s: (passes[s], -abs(s))))
        return scale

    def _try(
        self, label: str, cells: range, variants: list[Variant]
    ) -> Generator[Ask, Any, list[list[Mark]]]:
        """[variant, cell]"""
        each = tuple(variants)
        found = yield from self.state.gather(label, [Try(cell, each) for cell in cells])
        return [
            [self._mark(row[n], scale) for row in found] for n, (scale, _) in enumerate(variants)
        ]

    def _mark(self, tried: StudyTrial, scale: float) -> Mark:
        # A control has the same norms as the action, so the same limits hold or miss for both.
        action = scaled(self.action, scale) if self.action and scale else None
        certificate = tried.certificate(self.plan.protocol, action)
        missed: list[str] = [gate for gate in GATES if certificate.misses(gate)]
        if broken := [gate for gate in missed if gate in ("exact_zero", "permutation")]:
            raise _BrokenScorer(*broken)
        if tried.size > self.plan.standard.size:
            missed.insert(0, "size")
        halves, target = (certificate.fp32, certificate.bf16), tried.terms.utility.target
        fp32, bf16 = (False not in half.gates.values() for half in halves)
        standings = _lead(halves[0], target), _lead(halves[1], target)
        return Mark(tuple(missed), fp32 != bf16, standings, tried.size)

    def _tally(self, plain: list[Mark], steered: list[Mark], randoms: list[list[Mark]]) -> Figures:
        rows = [
            {
                "cell": cell,
                "passed": not after.missed,
                "unsteered": not before.missed,
                "missed": list(after.missed),
                "worse": bool(np.less(after.standings, before.standings).all()),
                "broken": not before.missed and bool(set(after.missed) - {"effect_peak"}),
                "disagrees": after.disagrees,
                "before": before.standings,
                "after": after.standings,
            }
            for cell, before, after in zip(self.judged, plain, steered, strict=True)
        ]
        by_prompt: defaultdict[int, bool] = defaultdict(lambda: True)
        for cell, mark in zip(self.judged, steered, strict=True):
            by_prompt[self.plan.prompts[cell]] &= not mark.missed
        return {
            "cells": len(rows),
            "passed": _passes(steered),
            "rate": _passes(steered) / len(rows),
            "prompts": len(by_prompt),
            "lower_bound": lower_bound(sum(by_prompt.values()), len(by_prompt)),
            "unsteered": _passes(plain),
            "random": list(map(_passes, randoms)),
            **{
                key: sum(bool(row[key]) for row in rows) for key in ("worse", "broken", "disagrees")
            },
            "size": None if self.action else max(mark.size for mark in steered),
            "rows": rows,
        }


def _misses(standard: Standard, figures: Figures) -> tuple[str, ...]:
    holds = {
        "fit": not figures.get("fitting", {}).get("missed"),
        "rate": figures["rate"] >= standard.rate,
        "lower_bound": figures["lower_bound"] >= standard.lower_bound,
        "controls": figures["passed"] > max(figures["unsteered"], np.mean(figures["random"])),
        "broken": figures["broken"] / figures["cells"] <= standard.broken,
        "kl": "kl" not in figures or figures["kl"]["mean"] <= standard.kl,
    }
    return tuple(name for name, does in holds.items() if not does)


def _passes(marks: Sequence[Mark]) -> int:
    return sum(not mark.missed for mark in marks)


def _standing(marks: Sequence[Mark]) -> float:
    return float(np.mean([mark.standings for mark in marks]))


def _lead(judged: PrecisionGates, target: int) -> float:
    if judged.margin is not None:
        return judged.margin
    return judged.scores[target] if judged.scores else -1e3  # it was not finite
