"""The item certificate: eight gates, judged from raw numbers by pure functions."""

from collections.abc import Sequence
from typing import Literal, get_args

from replaycert.abi.action import Action
from replaycert.certs.context import Environment, Terms
from replaycert.certs.encoding import Count, Finite, Record
from replaycert.certs.protocol import PRECISIONS, Precision

Gate = Literal[
    "finite", "limits", "exact_zero", "permutation", "top1", "margin", "effect_peak", "emits"
]
GATES: tuple[Gate, ...] = get_args(Gate)
HARD_GATES = GATES[:4]


class Replay(Record, frozen=True):
    """What one precision gave for one action. No verdict is stored, so none can be believed."""

    scores: tuple[Finite, ...] = ()
    """Each candidate's mean log-probability. Empty if any output was not finite."""
    unsteered: tuple[Finite, ...] = ()
    """The same without ports."""
    reordered: tuple[Finite, ...] = ()
    """The scores again from a reordered list, put back in order. FP32 only, and not at commit."""
    zero_differences: Count = 0
    """How many logits differ in any bit between the zero action and no ports."""
    leads: tuple[Finite, ...] = ()
    """Each target token's lead over the vocabulary, up to the first that greedy decoding missed."""
    ending: Finite | None = None
    """After the target, the lead of the best token that ends the answer over all that do not."""
    fired: tuple[Count, ...] = ()
    """How often each write was applied, by phase and then port."""


class Judgement(Record, frozen=True):
    """One precision's half of a certificate. A gate is None where it does not apply."""

    scores: tuple[float, ...]
    unsteered: tuple[float, ...]
    margin: float | None
    effect_lead: float | None
    permutation_shift: float | None
    leads: tuple[float, ...]
    ending: float | None
    gates: dict[Gate, bool | None]

    @property
    def emits_lead(self) -> float | None:
        """The narrowest step of greedy decoding."""
        endings = () if self.ending is None else (self.ending,)
        return min((*self.leads, *endings), default=None)


class Certificate(Record, frozen=True):
    fp32: Judgement
    bf16: Judgement
    environment: Environment

    def misses(self, gate: Gate) -> list[Precision]:
        return [p for p in PRECISIONS if getattr(self, p).gates[gate] is False]

    @property
    def failed(self) -> Gate | None:
        """The first gate that misses in either precision. Hard gates come first."""
        return next((gate for gate in GATES if self.misses(gate)), None)

    @property
    def passed(self) -> bool:
        return self.failed is None


def certify(terms: Terms, action: Action, fp32: Replay, bf16: Replay) -> Certificate:
    finite = action.is_finite
    within_limits = not terms.protocol.limits.exceeded_by(action)
    unsteered = terms.protocol.accept_unsteered and action.is_zero
    return Certificate(
        _judge(terms, fp32, "fp32", finite, within_limits, unsteered),
        _judge(terms, bf16, "bf16", finite, within_limits, unsteered),
        terms.environment,
    )


def lead(values: Sequence[float], target: int) -> float:
    return values[target] - max((*values[:target], *values[target + 1 :]))


def _judge(
    terms: Terms,
    replay: Replay,
    precision: Precision,
    finite: bool,
    within_limits: bool,
    unsteered: bool,
) -> Judgement:
    threshold, target, scores = terms.protocol.gates, terms.utility.target, replay.scores
    margin = effect_lead = shift = None
    gates: dict[Gate, bool | None] = dict.fromkeys(GATES)
    gates["finite"] = finite and bool(scores)
    gates["limits"] = within_limits
    if scores:
        gates["exact_zero"] = replay.zero_differences == 0
    if len(scores) > 1:
        if precision == "fp32":
            shift = max(abs(a - b) for a, b in zip(scores, replay.reordered, strict=True))
            gates["permutation"] = shift <= threshold.permutation
        margin = lead(scores, target)
        gates["top1"] = margin > 0
        gates["margin"] = margin >= threshold.margin
        if not unsteered:
            effects = [a - b for a, b in zip(scores, replay.unsteered, strict=True)]
            effect_lead = lead(effects, target)
            gates["effect_peak"] = effect_lead > 0 and effect_lead >= threshold.effect_peak
    if scores and terms.protocol.utility == "emit":
        gates["emits"] = _emits(terms, replay)
    return Judgement(
        scores, replay.unsteered, margin, effect_lead, shift, replay.leads, replay.ending, gates
    )


def _emits(terms: Terms, replay: Replay) -> bool:
    if len(replay.leads) != terms.utility.target_length:
        return False
    steps = (*replay.leads, replay.ending) if terms.protocol.answer_must_end else replay.leads
    return all(s is not None and s > 0 and s >= terms.protocol.gates.emits for s in steps)
