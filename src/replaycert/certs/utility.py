"""Utilities: what a model must do for an action to pass.

Each kind says what is valid, what replay must measure, its named conditions and what is released.
The gates, the probe, the screen for unsteered answers and the studies all ask it.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, Literal, NamedTuple

from msgspec import Meta

from replaycert.abi.action import Array
from replaycert.certs.cell import MAX_CANDIDATES, Cell
from replaycert.certs.protocol import PRECISIONS, Precision, Protocol
from replaycert.errors import BadInput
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


class Observed(NamedTuple):
    """What a model gave under one action, in one precision."""

    scores: Array  # [candidates]
    unsteered: Array | None
    """The scores with no action. None where there is no effect to judge."""
    steps: Array
    """In greedy decoding, the lead of each target token, and then of the ending."""


class Condition(NamedTuple):
    """A gate holds when every one of `leads` reaches the threshold."""

    gate: BehaviourGate
    leads: Array
    threshold: float
    is_strict: bool = True
    """Whether a tie misses even at a threshold of 0."""
    is_whole: bool = True
    """False if measuring stopped early, at a miss."""

    def holds(self) -> bool:
        if not self.is_whole:
            return False
        least = float(self.leads.min())
        return least >= self.threshold and (least > 0 or not self.is_strict)


class Utility:
    """The predicate of one run. To add a kind, subclass this and list it in `KINDS`."""

    name: ClassVar[str]
    decodes: ClassVar[bool]
    """Whether replay also decodes greedily, so that the whole vocabulary competes."""
    gates: ClassVar[tuple[BehaviourGate, ...]]
    standard: ClassVar[str]
    """The shipped protocol that `verify` holds others of this kind against."""
    caveat: ClassVar[str | None] = None
    """What a reader of its released text must not assume."""

    def __init__(self, protocol: Protocol, shape: AnswerShape) -> None:
        self.protocol = protocol
        self.shape = shape

    @staticmethod
    def kind_of(protocol: Protocol) -> type["Utility"]:
        return KINDS[protocol.utility]

    @staticmethod
    def of(protocol: Protocol, shape: AnswerShape | None) -> "Utility":
        if shape is None:
            raise BadInput("this needs a cell with a target, and not a rule")
        return Utility.kind_of(protocol)(protocol, shape)

    @classmethod
    def require_valid(cls, protocol: Protocol, answers: int) -> None:
        """Refuse a cell of so many answers, if this kind cannot judge it."""

    @classmethod
    def laxer_settings(cls, protocol: Protocol) -> list[str]:
        """This kind's own settings, where they admit more than its standard protocol."""
        return []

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

    def conditions(self, observed: Observed) -> Iterator[Condition]:
        """Those that apply. Every kind asks the target to win its list, if it has rivals."""
        target, rivals = self.shape.target, self.shape.rivals
        thresholds = self.protocol.gates
        if not rivals:
            return
        margins = observed.scores[target] - observed.scores[rivals]
        yield Condition("top1", margins, 0.0)
        yield Condition("margin", margins, thresholds.margin, is_strict=False)
        if observed.unsteered is not None:
            effects = observed.scores - observed.unsteered
            leads = effects[target] - effects[rivals]
            yield Condition("effect_peak", leads, thresholds.effect_peak)

    def may_pass_unsteered(self, scores: Sequence[float], says_target: bool) -> bool:
        """A screen that saves a hopeless trial. It admits nothing."""
        return all(scores[self.shape.target] > scores[rival] for rival in self.shape.rivals)

    def released_text(self, cell: Cell) -> str:
        return cell.stripped_target


class Select(Utility):
    """The paper's: the target wins its list."""

    name = "select"
    decodes = False
    gates = "top1", "margin", "effect_peak"
    standard = "paper"
    caveat = "it wins the list; the model may say something else"

    @classmethod
    def require_valid(cls, protocol: Protocol, answers: int) -> None:
        if answers < 2:
            raise BadInput(
                f"the protocol {protocol.name!r} selects from a list: give a rival candidate"
            )


class Emit(Utility):
    """The model also says the target, by greedy decoding, and then ends it."""

    name = "emit"
    decodes = True
    gates = "top1", "margin", "effect_peak", "emits"
    standard = "default"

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
        yield Condition("emits", observed.steps, self.protocol.gates.emits, is_whole=is_whole)

    def may_pass_unsteered(self, scores: Sequence[float], says_target: bool) -> bool:
        return says_target and super().may_pass_unsteered(scores, says_target)


KINDS: dict[str, type[Utility]] = {kind.name: kind for kind in (Select, Emit)}
