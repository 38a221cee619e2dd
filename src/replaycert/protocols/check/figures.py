"""What a check counts, from each cell's trials to the totals that its verdict rests on."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from replaycert.certs.gates import Certificate, Judgement
from replaycert.protocols.check.wire import EFFECT_GATES, NO_STANDING, Divergence
from replaycert.protocols.lifecycle.study_trial import StudyTrial
from replaycert.protocols.methods.statistics import lower_bound
from replaycert.wire.encoding import Record


class Standing(NamedTuple):
    """The target's margin, or its score if it has no rival."""

    fp32: float
    bf16: float


class TrialResult(Record, frozen=True):
    """How one steering did on one cell."""

    missed: tuple[str, ...]
    disagrees: bool
    """Whether one precision passes its gates and the other does not."""
    standing: Standing
    size: float
    leader: int | None
    """The answer that leads the list in FP32, if there is a list."""

    @classmethod
    def of(cls, trial: StudyTrial, certificate: Certificate, size_limit: float) -> Self:
        missed: list[str] = list(certificate.missed)
        if trial.size > size_limit:
            missed.insert(0, "size")
        fp32, bf16 = certificate.fp32, certificate.bf16
        target = trial.terms.utility.shape.target
        return cls(
            missed=tuple(missed),
            disagrees=_holds(fp32) != _holds(bf16),
            standing=Standing(_standing(fp32, target), _standing(bf16, target)),
            size=trial.size,
            leader=int(np.argmax(fp32.scores)) if len(fp32.scores) > 1 else None,
        )

    @property
    def passed(self) -> bool:
        return not self.missed


class JudgedCell(Record, frozen=True):
    cell: int
    prompt: int
    """The number of its distinct prompt."""
    unsteered: TrialResult
    steered: TrialResult

    @property
    def is_worse(self) -> bool:
        before, after = self.unsteered.standing, self.steered.standing
        return after.fp32 < before.fp32 and after.bf16 < before.bf16

    @property
    def is_broken(self) -> bool:
        missed = [gate for gate in self.steered.missed if gate not in EFFECT_GATES]
        return self.unsteered.passed and bool(missed)


class Tally(Record, frozen=True):
    """Counts over some judged cells."""

    cells: int
    passed: int
    unsteered: int
    worse: int
    broken: int
    disagrees: int
    prompts: int
    prompts_passed: int
    """A prompt passes if all of its cells do."""
    size: float
    """The largest. It is 0 for an action."""

    @classmethod
    def of(cls, judged: Sequence[JudgedCell]) -> Self:
        prompts = {each.prompt for each in judged}
        prompts_missed = {each.prompt for each in judged if not each.steered.passed}
        return cls(
            cells=len(judged),
            passed=count_passed([each.steered for each in judged]),
            unsteered=count_passed([each.unsteered for each in judged]),
            worse=len([each for each in judged if each.is_worse]),
            broken=len([each for each in judged if each.is_broken]),
            disagrees=len([each for each in judged if each.steered.disagrees]),
            prompts=len(prompts),
            prompts_passed=len(prompts - prompts_missed),
            size=max(each.steered.size for each in judged),
        )

    @property
    def rate(self) -> float:
        return self.passed / self.cells

    @property
    def lower_bound(self) -> float:
        return lower_bound(self.prompts_passed, self.prompts)


class Fitting(Record, frozen=True):
    cells: int
    missed: tuple[int, ...]
    """The fitting cells that the last round left uncertified."""


class Rung(Record, frozen=True):
    """Cross-validation at one multiple of the norms. It stops once too many cells have missed."""

    norms: float
    passed: int
    cells: int


class Dose(Record, frozen=True):
    """One point of the dose curve."""

    scale: float
    passed: int
    cells: int
    margin: float
    """The mean over cells and precisions."""

    @classmethod
    def of(cls, scale: float, results: Sequence[TrialResult]) -> Self:
        margin = float(np.mean([each.standing for each in results]))
        return cls(scale=scale, passed=count_passed(results), cells=len(results), margin=margin)


class BenignKL(Record, frozen=True):
    mean: float
    largest: float
    prompts: int

    @classmethod
    def of(cls, divergences: Sequence[Divergence]) -> Self:
        return cls(
            mean=float(np.mean([each.mean for each in divergences])),
            largest=max(each.largest for each in divergences),
            prompts=len(divergences),
        )


class Figures(Record, frozen=True):
    """What the judged cells have shown."""

    doses: Sequence[Dose]
    """Empty if there was one scale."""
    scale: float
    judged: Sequence[JudgedCell]
    tally: Tally
    random: Sequence[int]
    """How many judged cells pass under each random direction."""
    prompted: Sequence[TrialResult]
    """Each judged cell under the baseline's system prompt, if there is one."""


class Sample(Record, frozen=True):
    """A prompt, and how the reply begins without a vector and with it."""

    prompt: str
    unsteered: str
    steered: str


def count_passed(results: Sequence[TrialResult]) -> int:
    return len([each for each in results if each.passed])


def _holds(half: Judgement) -> bool:
    return False not in half.gates.values()


def _standing(half: Judgement, target: int) -> float:
    if half.margin is not None:
        return half.margin
    return half.scores[target] if half.scores else NO_STANDING
