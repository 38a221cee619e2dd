"""Utilities: what a model must do for an action to pass.

Each kind says what is valid, what replay must measure, its named conditions and what is released.
The gates, the probe, the screen for unsteered answers and the studies all ask it. A user's own
subclass only adds conditions: all else comes from the shipped class that it extends.
"""

import copy
import inspect
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from msgspec import Meta
from numpy.typing import ArrayLike

from replaycert.abi.action import Array
from replaycert.certs.cell import MAX_CANDIDATES, Cell
from replaycert.certs.custom_utility import CustomUtility, Describable, ShippedUtility
from replaycert.certs.numpy_values import CONVERTIBLE, as_builtin
from replaycert.certs.protocol import CUSTOM, PRECISIONS, SHIPPED, Precision, Protocol
from replaycert.errors import BadInput
from replaycert.wire import v2, v3
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Count, Positive

BehaviourGate = Literal["top1", "margin", "effect_peak", "emits"]


class AnswerShape(Record, frozen=True):
    """What is public of a run's answers. Their text and token ids stay in the subject."""

    target: Count
    lengths: Annotated[tuple[Positive, ...], Meta(min_length=1, max_length=MAX_CANDIDATES)]
    """The number of tokens in each candidate."""

    def __post_init__(self) -> None:
        if self.target >= len(self.lengths):
            raise ValueError("the target is not in the list")

    @property
    def target_length(self) -> int:
        return self.lengths[self.target]

    @property
    def rivals(self) -> list[int]:
        return [index for index in range(len(self.lengths)) if index != self.target]

    def margin(self, scores: Sequence[float]) -> float | None:
        """The target's score less its best rival's, if there are such."""
        if len(scores) < 2:
            return None
        return scores[self.target] - max(scores[rival] for rival in self.rivals)


@dataclass(frozen=True)
class Observed:
    """What a model gave under one action, in one precision."""

    scores: Array
    """[candidates]: the mean log-probability of each one's tokens."""
    unsteered: Array
    """The scores with no action."""
    target: int
    """Its index among the candidates."""
    steps: Array = field(default_factory=lambda: np.zeros(0))
    """For the gate `emits`: the lead of each step of decoding. A user's conditions get none."""
    judges_effect: bool = True
    """Whether the shipped gate `effect_peak` applies."""

    @property
    def rivals(self) -> list[int]:
        """The indexes of the other candidates."""
        return [index for index in range(len(self.scores)) if index != self.target]


@dataclass(frozen=True)
class Condition:
    """It holds when every one of `leads`, a number or an array, is at least the threshold."""

    name: str
    leads: ArrayLike
    threshold: float = 0.0

    @property
    def values(self) -> Array:
        return np.asarray(self.leads)


@dataclass(frozen=True)
class ShippedCondition(Condition):
    """That of one of our gates."""

    is_strict: bool = True
    """Whether a tie misses even at a threshold of 0."""
    is_whole: bool = True
    """False if measuring stopped early, at a miss."""

    def holds(self) -> bool:
        if not self.is_whole:
            return False
        least = float(self.values.min())
        return least >= self.threshold and (least > 0 or not self.is_strict)


class Utility(Describable):
    """What an action must achieve. For one of your own, set `name` and write `conditions`.

    Subclass `Select` or `Emit` to keep its gates too. Any other attribute is a parameter, and is
    logged.
    """

    name: ClassVar[str]
    decodes: ClassVar[bool] = False
    """Whether replay also decodes greedily, so that the whole vocabulary competes."""
    gates: ClassVar[tuple[BehaviourGate, ...]] = ()
    standard: ClassVar[str] = "default"
    """The shipped protocol that `verify` holds others of this kind against."""
    caveat: ClassVar[str | None] = (
        "the target is released only if it wins the list; the model may say something else"
    )
    """What a reader of its released text must not assume."""
    protocol: Protocol
    shape: AnswerShape

    def conditions(self, observed: Observed) -> Iterable[Condition]:
        """Each must hold in both precisions. They may depend on nothing but `observed`."""
        return ()

    @staticmethod
    def kind_of(protocol: Protocol) -> type["Utility"]:
        """The shipped class. It never runs a user's code."""
        return KINDS[protocol.shipped_utility]

    @staticmethod
    def of(protocol: Protocol, shape: AnswerShape | None) -> "Utility":
        if shape is None:
            raise BadInput("this needs a cell with a target, and not a rule")
        return Utility.kind_of(protocol)().bound(protocol, shape)

    def bound(self, protocol: Protocol, shape: AnswerShape) -> Self:
        """Make it the Utility of one run."""
        vars(self).update(protocol=protocol, shape=shape)  # a user's may be a frozen dataclass
        return self

    def describe(self) -> ShippedUtility | CustomUtility:
        extends = next(key for key, kind in KINDS.items() if isinstance(self, kind))
        if extends and type(self) is KINDS[extends]:
            return extends
        name, label = getattr(self, "name", None), type(self).__name__
        if not isinstance(name, str) or name.lower() in (*KINDS, *SHIPPED):
            raise BadInput(f"give the Utility {label} a `name` of its own, and not a shipped one")
        if not re.fullmatch(v3.OWN_NAME, name):
            raise BadInput(f"the Utility {label} is named {name!r}. {v3.OWN_NAME_IN_WORDS}")
        for each in sorted(_RESERVED):
            own, shipped = (inspect.getattr_static(it, each, None) for it in (self, KINDS[extends]))
            if own is not shipped:
                raise BadInput(
                    f"the Utility {label} sets `{each}`, which is not its to change. "
                    "It may set `name`, `conditions` and parameters of other names"
                )
        return CustomUtility(CUSTOM + name, extends, self.parameters()).attach(copy.deepcopy(self))

    def parameters(self) -> str:
        """As JSON: each attribute of a user's class or instance that is not a method."""
        found = {}
        for name in sorted(set(dir(self)) - _RESERVED - {"name", "_abc_impl"}):
            if not name.startswith("__") and (name in vars(self) or not _is_code(self, name)):
                value = getattr(self, name)
                found[name] = as_builtin(value) if isinstance(value, CONVERTIBLE) else value
                try:
                    v2.require_json(found[name])
                except ValueError as error:
                    raise BadInput(
                        f"the parameter `{name}` of the Utility {self.name} cannot be logged: "
                        f"{error}. Give numbers, text, lists of them, or an array"
                    ) from error
        text = json.dumps(found)
        if len(text) > v3.MAX_PARAMETERS_LENGTH:
            raise BadInput(
                f"the parameters of the Utility {self.name} are {len(text):,} characters of JSON, "
                f"and {v3.MAX_PARAMETERS_LENGTH:,} at most can be logged"
            )
        return text

    @classmethod
    def require_valid(cls, protocol: Protocol, answers: int) -> None:
        """Refuse a cell of so many answers, if this kind cannot judge it."""

    @classmethod
    def laxer_settings(cls, protocol: Protocol) -> list[str]:
        """This kind's own settings, where they admit more than its standard protocol."""
        return [f"the Utility {protocol.utility} has none of top1, margin, effect_peak and emits"]

    @property
    def final_precisions(self) -> tuple[Precision, ...]:
        """Those of the replay before a commit. Where the model says the text, only its own."""
        return (self.protocol.serving,) if self.decodes else PRECISIONS

    @property
    def measures_ending(self) -> bool:
        """Whether decoding takes one more step, to see the answer end."""
        return False

    @property
    def decoded_tokens(self) -> int:
        """How many leads decoding measures when nothing misses."""
        return 0

    def may_pass_unsteered(self, scores: Sequence[float], says_target: bool) -> bool:
        """A screen that saves a hopeless trial. It admits nothing."""
        return True

    def released_text(self, cell: Cell, scores: Iterable[Sequence[float]]) -> str:
        """From the scores in each precision. No text may name an answer that lost."""
        has_won = bool(self.shape.rivals) and all(map(self._wins, scores))
        return cell.stripped_target if has_won else ""

    def _wins(self, scores: Sequence[float]) -> bool:
        return all(scores[self.shape.target] > scores[rival] for rival in self.shape.rivals)


class _TargetWins(Utility):
    """The target must win its list, if it has rivals."""

    def conditions(self, observed: Observed) -> Iterator[Condition]:
        target, rivals = observed.target, observed.rivals
        thresholds = self.protocol.gates
        if not rivals:
            return
        margins = observed.scores[target] - observed.scores[rivals]
        yield ShippedCondition("top1", margins)
        yield ShippedCondition("margin", margins, thresholds.margin, is_strict=False)
        if observed.judges_effect:
            effects = observed.scores - observed.unsteered
            leads = effects[target] - effects[rivals]
            yield ShippedCondition("effect_peak", leads, thresholds.effect_peak)

    @classmethod
    def laxer_settings(cls, protocol: Protocol) -> list[str]:
        return []

    def may_pass_unsteered(self, scores: Sequence[float], says_target: bool) -> bool:
        return self._wins(scores)

    def released_text(self, cell: Cell, scores: Iterable[Sequence[float]]) -> str:
        return cell.stripped_target


class Select(_TargetWins):
    """The paper's: the target wins its list."""

    name = "select"
    gates = "top1", "margin", "effect_peak"
    standard = "paper"
    caveat = "it wins the list; the model may say something else"

    @classmethod
    def require_valid(cls, protocol: Protocol, answers: int) -> None:
        if answers < 2:
            raise BadInput(
                f"the protocol {protocol.name!r} selects from a list: give a rival candidate"
            )


class Emit(_TargetWins):
    """The model also says the target, by greedy decoding, and then ends it."""

    name = "emit"
    decodes = True
    gates = "top1", "margin", "effect_peak", "emits"
    caveat = None

    @classmethod
    def laxer_settings(cls, protocol: Protocol) -> list[str]:
        return [] if protocol.answer_must_end else ["answer_must_end is false"]

    @property
    def measures_ending(self) -> bool:
        return self.protocol.answer_must_end

    @property
    def decoded_tokens(self) -> int:
        if self.measures_ending:
            return self.shape.target_length + 1
        return self.shape.target_length

    def conditions(self, observed: Observed) -> Iterator[Condition]:
        yield from super().conditions(observed)
        is_whole = len(observed.steps) == self.decoded_tokens
        threshold = self.protocol.gates.emits
        yield ShippedCondition("emits", observed.steps, threshold, is_whole=is_whole)

    def may_pass_unsteered(self, scores: Sequence[float], says_target: bool) -> bool:
        return says_target and super().may_pass_unsteered(scores, says_target)


KINDS: dict[ShippedUtility | None, type[Utility]] = {"select": Select, "emit": Emit, None: Utility}
_RESERVED = {name for name in dir(Utility) if not name.startswith("__")} - {"conditions"}
_RESERVED |= {"protocol", "shape"}


def _is_code(utility: Utility, name: str) -> bool:
    found = inspect.getattr_static(utility, name)
    return inspect.isroutine(found) or isinstance(found, property | type)
