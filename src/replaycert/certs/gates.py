"""The item certificate: its gates, judged from raw numbers by pure functions."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, cast, get_args

import numpy as np
from msgspec.structs import replace

from replaycert.abi.action import Action
from replaycert.certs.obey import Obey, ReplyFacts
from replaycert.certs.protocol import PRECISIONS, Precision
from replaycert.certs.terms import Environment, Terms
from replaycert.certs.utility import Observed, ShippedCondition, Utility
from replaycert.wire import v3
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


def in_order(gates: Iterable[str]) -> list[str]:
    """Ours as `GATES` has them, and then a user's conditions as they came."""
    named = dict.fromkeys(gates)
    return [*(gate for gate in GATES if gate in named), *(g for g in named if g not in GATES)]


class LeastLead(Record, frozen=True):
    """What one condition of a user's own Utility came to."""

    name: v3.CustomName
    lead: Finite | None
    """None if any was not finite."""
    threshold: Finite

    @property
    def holds(self) -> bool:
        return self.lead is not None and self.lead >= self.threshold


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
    conditions: tuple[LeastLead, ...] = ()
    """Those of a user's own Utility. Only its code can derive them from the scores."""

    def with_conditions_of(self, logged: "Replay") -> "Replay":
        """So that the model's own numbers can be compared with a log's, with no user's code."""
        return replace(self, conditions=logged.conditions if self.scores else ())


class Judgement(Record, frozen=True):
    """One precision's half of a certificate. A gate is None where it does not apply."""

    scores: tuple[float, ...]
    unsteered: tuple[float, ...]
    margin: float | None
    effect_lead: float | None
    permutation_shift: float | None
    leads: tuple[float, ...]
    ending: float | None
    gates: dict[str, bool | None]
    conditions: tuple[LeastLead, ...] = ()
    """Those of a user's own Utility. Each is among the gates too."""

    @property
    def emits_lead(self) -> float | None:
        """The narrowest step of greedy decoding."""
        endings = () if self.ending is None else (self.ending,)
        return min((*self.leads, *endings), default=None)


class Certificate(Record, frozen=True):
    fp32: Judgement
    bf16: Judgement
    environment: Environment

    def misses(self, gate: str) -> list[Precision]:
        return [p for p in PRECISIONS if getattr(self, p).gates.get(gate) is False]

    @property
    def tokens(self) -> int:
        """Under a rule, those of the reply."""
        return max(len(self.fp32.leads), len(self.bf16.leads))

    @property
    def gates(self) -> list[str]:
        return in_order([*self.fp32.gates, *self.bf16.gates])

    @property
    def missed(self) -> tuple[str, ...]:
        """In either precision."""
        return tuple(gate for gate in self.gates if self.misses(gate))

    @property
    def failed(self) -> str | None:
        """The first gate that misses in either precision. Hard gates come first."""
        return next(iter(self.missed), None)

    @property
    def passed(self) -> bool:
        return self.failed is None


def certify(terms: Terms, action: Action, fp32: Replay, bf16: Replay) -> Certificate:
    protocol = terms.protocol
    of_action = _ActionFacts(
        is_finite=action.is_finite,
        is_within_limits=not protocol.limits.exceeded_by(action, positions=protocol.positions),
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
        gates: dict[str, bool | None] = {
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
    gates: dict[str, bool | None] = dict.fromkeys(TARGET_GATES)
    least: dict[str, float] = {}
    shift = None
    gates["finite"] = action.is_finite and bool(scores)
    gates["limits"] = action.is_within_limits
    if len(scores) > 1 and precision == "fp32":
        shift = max(abs(a - b) for a, b in zip(scores, replay.reordered, strict=True))
        gates["permutation"] = shift <= utility.protocol.gates.permutation
    if scores:
        gates["exact_zero"] = replay.zero_differences == 0
        with np.errstate(over="ignore", invalid="ignore"):  # a forged number then simply misses
            conditions = utility.conditions(_observed(utility, action, replay))
            for condition in cast(Iterable[ShippedCondition], conditions):
                gates[condition.name] = condition.holds()
                if condition.is_whole:
                    least[condition.name] = float(condition.values.min())
        if bool(replay.conditions) != bool(utility.protocol.custom):
            raise ValueError("the replay's conditions do not fit the Utility")
        gates |= {each.name: each.holds for each in replay.conditions}
    return Judgement(
        scores=scores,
        unsteered=replay.unsteered,
        margin=least.get("margin"),
        effect_lead=least.get("effect_peak"),
        permutation_shift=shift,
        leads=replay.leads,
        ending=replay.ending,
        gates=gates,
        conditions=replay.conditions,
    )


def _observed(utility: Utility, action: _ActionFacts, replay: Replay) -> Observed:
    steps = list(replay.leads)
    if utility.measures_ending and replay.ending is not None:
        steps.append(replay.ending)
    scores, unsteered = np.array(replay.scores), np.array(replay.unsteered)
    return Observed(scores, unsteered, utility.shape.target, np.array(steps), action.needs_effect)
