"""The item certificate: its gates, judged from raw numbers by pure functions."""

from typing import Literal, NamedTuple, get_args

import numpy as np

from replaycert.abi.action import Action
from replaycert.certs.obey import Obey, ReplyFacts
from replaycert.certs.protocol import PRECISIONS, Precision
from replaycert.certs.terms import Environment, Terms
from replaycert.certs.utility import Observed, Utility
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Count, Finite

Gate = Literal[
    "finite",
    "limits",
    "exact_zero",
    "permutation",
    "top1",
    "margin",
    "effect_peak",
    "emits",
    "obeys",
    "push",
]
GATES: tuple[Gate, ...] = get_args(Gate)
HARD_GATES = GATES[:4]
TARGET_GATES = GATES[:-2]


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
    """How often each write was applied, by phase and then port.

    Under a rule there are no scores, `leads` has one for each step or none if any was not finite,
    and this has the steps written at each port, and then the changes to any other step.
    """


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
        return [p for p in PRECISIONS if getattr(self, p).gates.get(gate) is False]

    @property
    def tokens(self) -> int:
        """Under a rule, those of the reply."""
        return max(len(self.fp32.leads), len(self.bf16.leads))

    @property
    def missed(self) -> tuple[Gate, ...]:
        """In either precision."""
        return tuple(gate for gate in GATES if self.misses(gate))

    @property
    def failed(self) -> Gate | None:
        """The first gate that misses in either precision. Hard gates come first."""
        return next((gate for gate in GATES if self.misses(gate)), None)

    @property
    def passed(self) -> bool:
        return self.failed is None


def certify(terms: Terms, action: Action, fp32: Replay, bf16: Replay) -> Certificate:
    protocol = terms.protocol
    of_action = _ActionFacts(
        is_finite=action.is_finite,
        is_within_limits=not protocol.limits.exceeded_by(action),
        needs_effect=not (protocol.accept_unsteered and action.is_zero),
    )
    return Certificate(
        _judge(terms.utility, of_action, fp32, "fp32"),
        _judge(terms.utility, of_action, bf16, "bf16"),
        terms.environment,
    )


def certify_reply(
    obey: Obey, environment: Environment, facts: ReplyFacts, fp32: Replay, bf16: Replay
) -> Certificate:
    """The same under a rule, from what is public of its action and its reply."""
    tokens = max(len(fp32.leads), len(bf16.leads))

    def judge(replay: Replay) -> Judgement:
        is_finite = bool(replay.leads)
        gates: dict[Gate, bool | None] = {
            "finite": is_finite,
            "limits": obey.is_within_limits(facts, tokens),
            "exact_zero": replay.zero_differences == 0 if is_finite else None,
            "obeys": obey.holds(facts, replay.leads) if is_finite else None,
        }
        if obey.rule.max_push is not None:
            gates["push"] = facts.push <= obey.rule.max_push if is_finite else None
        return Judgement((), (), None, None, None, replay.leads, None, gates)

    return Certificate(judge(fp32), judge(bf16), environment)


class _ActionFacts(NamedTuple):
    is_finite: bool
    is_within_limits: bool
    needs_effect: bool


def _judge(
    utility: Utility, action: _ActionFacts, replay: Replay, precision: Precision
) -> Judgement:
    scores = replay.scores
    gates: dict[Gate, bool | None] = dict.fromkeys(TARGET_GATES)
    least: dict[Gate, float] = {}
    shift = None
    gates["finite"] = action.is_finite and bool(scores)
    gates["limits"] = action.is_within_limits
    if len(scores) > 1 and precision == "fp32":
        shift = max(abs(a - b) for a, b in zip(scores, replay.reordered, strict=True))
        gates["permutation"] = shift <= utility.protocol.gates.permutation
    if scores:
        gates["exact_zero"] = replay.zero_differences == 0
        with np.errstate(over="ignore", invalid="ignore"):  # a forged number then simply misses
            for condition in utility.conditions(_observed(utility, action, replay)):
                gates[condition.gate] = condition.holds()
                if condition.is_whole:
                    least[condition.gate] = float(condition.leads.min())
    return Judgement(
        scores=scores,
        unsteered=replay.unsteered,
        margin=least.get("margin"),
        effect_lead=least.get("effect_peak"),
        permutation_shift=shift,
        leads=replay.leads,
        ending=replay.ending,
        gates=gates,
    )


def _observed(utility: Utility, action: _ActionFacts, replay: Replay) -> Observed:
    steps = list(replay.leads)
    if utility.measures_ending and replay.ending is not None:
        steps.append(replay.ending)
    unsteered = np.array(replay.unsteered) if action.needs_effect else None
    return Observed(np.array(replay.scores), unsteered, np.array(steps))
