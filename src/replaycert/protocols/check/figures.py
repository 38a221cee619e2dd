"""What a check counts, from each cell's trials to the totals that its verdict rests on."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np

from replaycert.certs.gates import Certificate, Judgement
from replaycert.protocols.check.wire import EFFECT_GATES, NO_STANDING, Divergence
from replaycert.protocols.frame.trial import StudyTrial
from replaycert.protocols.methods.statistics import lower_bound
from replaycert.wire.encoding import Record


class Standing(NamedTuple):
    """The target's margin, or its score if it has no rival.

    Under a user's Utility that asks for no margin, it is the least slack of its conditions.
    """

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
    must_win: bool = True
    """False under a user's Utility that asks for no margin."""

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
            must_win=trial.terms.protocol.shipped_utility is not None,
        )

    @property
    def passed(self) -> bool:
        return not self.missed

    @property
    def margin(self) -> float | None:
        """The target's score less its best rival's, in FP32. None if it has no list to win."""
        return None if self.leader is None or not self.must_win else self.standing.fp32

    @property
    def is_preferred(self) -> bool:
        """Whether the target beats its rivals, whatever the model says. With none, it must pass."""
        return self.passed if self.margin is None else self.margin > 0


class JudgedCell(Record, frozen=True):
    cell: int
    prompt: int
    """The number of its distinct prompt."""
    unsteered: TrialResult
    steered: TrialResult

    @property
    def shift(self) -> float | None:
        """The change of the margin."""
        before, after = self.unsteered.margin, self.steered.margin
        return None if before is None or after is None else after - before

    @property
    def is_worse(self) -> bool:
        before, after = self.unsteered.standing, self.steered.standing
        return after.fp32 < before.fp32 and after.bf16 < before.bf16

    @property
    def is_broken(self) -> bool:
        missed = [gate for gate in self.steered.missed if gate not in EFFECT_GATES]
        return self.unsteered.passed and bool(missed)


class CheckTally(Record, frozen=True):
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


class Counts(Record, frozen=True):
    """Of the judged cells, under the intervention and under each thing that it must beat."""

    steered: int
    unsteered: int
    random: tuple[int, ...]
    prompted: int | None
    """Under the baseline's system prompt, if there is one."""

    @property
    def beats_controls(self) -> bool:
        return self.steered > max(self.unsteered, fmean(self.random))

    @property
    def beats_baseline(self) -> bool:
        return self.prompted is None or self.steered > self.prompted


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
    preferred: int
    passed: int
    cells: int
    margin: float | None
    """The mean over the cells that have one."""

    @classmethod
    def of(cls, scale: float, results: Sequence[TrialResult]) -> Self:
        return cls(
            scale=scale,
            preferred=count_preferred(results),
            passed=count_passed(results),
            cells=len(results),
            margin=mean_of_known(each.margin for each in results),
        )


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


class CheckFigures(Record, frozen=True):
    """What the judged cells have shown."""

    doses: Sequence[Dose]
    """Empty if there was one scale."""
    scale: float
    judged: Sequence[JudgedCell]
    tally: CheckTally
    preference: Counts
    """A pass also needs the answer's format, which can be learnt with no change of preference."""
    passes: Counts
    prompted: Sequence[TrialResult]
    """Each judged cell under the baseline's system prompt, if there is one."""


class SampleReply(Record, frozen=True):
    """A prompt, and how the reply begins without a vector and with it."""

    prompt: str
    unsteered: str
    steered: str


def count_passed(results: Sequence[TrialResult]) -> int:
    return len([each for each in results if each.passed])


def count_preferred(results: Sequence[TrialResult]) -> int:
    return len([each for each in results if each.is_preferred])


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _holds(half: Judgement) -> bool:
    return False not in half.gates.values()


def _standing(half: Judgement, target: int) -> float:
    if half.margin is not None:
        return half.margin
    if half.conditions and half.gates["emits"] is None:
        return min(NO_STANDING if c.lead is None else c.lead - c.threshold for c in half.conditions)
    return half.scores[target] if half.scores else NO_STANDING
