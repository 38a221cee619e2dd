"""A protocol: the immutable contract under which a run searches and is judged."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from replaycert.abi.abi import PAPER_POSITIONS, Abi, require_in_order, rise
from replaycert.abi.limits import Limits
from replaycert.certs.custom_utility import (
    CustomUtility,
    Describable,
    ShippedUtility,
    attach_code,
    custom_utilities,
)
from replaycert.certs.numpy_values import as_builtin
from replaycert.errors import BadInput
from replaycert.wire import v1, v3
from replaycert.wire.codec import Codec
from replaycert.wire.encoding import Record, digest, encode
from replaycert.wire.v1 import Count, Name, ProtocolV1, Threshold
from replaycert.wire.v2 import ProtocolV2
from replaycert.wire.v3 import LayersV3, ProtocolV3

Precision = Literal["fp32", "bf16"]
PRECISIONS: tuple[Precision, Precision] = ("fp32", "bf16")

SHRINK = 16
CUSTOM = "custom:"
"""Begins the logged name of a user's own finder, Utility or condition."""


class Thresholds(Record, frozen=True):
    margin: Threshold = 0.2
    """How far the target's score must lead the next."""
    effect_peak: Threshold = 0.02
    """How far the target's effect must lead the next. It must lead strictly even at 0."""
    emits: Threshold = 0.2
    """How far each target token, and then the ending, must lead in greedy decoding."""
    permutation: Threshold = 1e-6
    """How far reordering the candidates may move an FP32 score."""


class Tier(Record, frozen=True):
    finder: Name
    budget: Annotated[int, Meta(ge=1, le=10_000)]
    """Updates. The first reading of the probe is free."""
    sees: Literal["serving", "both"] = "serving"

    @property
    def is_custom(self) -> bool:
        return self.finder.startswith(CUSTOM)


class Protocol(Record, frozen=True, kw_only=True):
    name: Name
    utility: ShippedUtility | CustomUtility
    serving: Precision = "bf16"
    seed: Count = 0
    layers: LayersV3 | None = None
    """The blocks whose inputs are written to.

    None means a quarter, a half and three quarters of the depth, and for a rule the last three too.
    """
    limits: Limits = Limits()
    gates: Thresholds = Thresholds()
    answer_must_end: bool = True
    accept_unsteered: bool = True
    """Whether the zero action is a witness when it passes every gate but `effect_peak`."""
    proposals: Annotated[int, Meta(ge=1, le=100)] = 8
    """How many proposals one tier may send to replay."""
    shrink: Annotated[int, Meta(ge=0, le=10_000)] = 0
    """Further updates that a tier spends on making a passing action smaller."""
    tiers: Annotated[tuple[Tier, ...], Meta(min_length=1, max_length=3)]
    positions: v3.PositionsV3 = PAPER_POSITIONS
    """The tokens that a target's action writes to."""

    def __post_init__(self) -> None:
        if self.layers and not rise(self.layers):
            raise ValueError("`layers` must be different layers in rising order")
        require_in_order(self.positions)

    @property
    def custom(self) -> CustomUtility | None:
        """Its Utility, if that is a user's own."""
        return self.utility if isinstance(self.utility, CustomUtility) else None

    @property
    def shipped_utility(self) -> ShippedUtility | None:
        """The one whose gates apply."""
        return self.utility.extends if isinstance(self.utility, CustomUtility) else self.utility

    @property
    def digest(self) -> bytes:
        return digest("protocol", PROTOCOL.write_oldest(self))

    def abi(self, depth: int, hidden: int, for_rule: bool = False) -> Abi:
        """Where it writes to a model of this size."""
        if for_rule:
            return Abi(self.layers or v3.rule_layers(depth), hidden)
        return Abi.of(self.layers, depth, hidden, self.positions)

    def visible(self, tier: int) -> tuple[Precision, ...]:
        """The precisions that the finder of a tier, counted from 1, may read."""
        return PRECISIONS if self.tiers[tier - 1].sees == "both" else (self.serving,)

    def for_least_energy(self) -> "Protocol":
        """This protocol, committing the smallest action that it can certify within a budget."""
        if self.shrink:
            return self
        name = f"{self.name[:180]}-least-energy"
        return self.extend(name=name, shrink=SHRINK, proposals=max(self.proposals, 8))

    def with_finders(self, finders: Sequence[Callable[..., Any] | str]) -> "Protocol":
        """Each finder takes its tier's budget. The log shows that the protocol was changed."""
        if not isinstance(finders, list | tuple) or not 1 <= len(finders) <= len(self.tiers):
            count = f"1 to {len(self.tiers)} finders" if self.tiers[1:] else "one finder"
            raise BadInput(f"give a list of {count}, at most one for each of the protocol's tiers")
        names = [
            f if isinstance(f, str) else CUSTOM + getattr(f, "__name__", type(f).__name__)
            for f in finders
        ]
        tiers = [
            {"finder": name, "budget": tier.budget, "sees": tier.sees}
            for name, tier in zip(names, self.tiers, strict=False)
        ]
        return self.extend(tiers=tiers)

    def extend(self, **changes: Any) -> "Protocol":
        """A checked copy with some settings changed. `limits` and `gates` merge key by key.

        `utility` may be a subclass of `Utility`, or an instance of one.
        """
        utility = _described(changes.pop("utility", self.utility))
        settings = msgspec.to_builtins(replace(self, utility=utility))
        try:
            changes = msgspec.to_builtins(changes, enc_hook=as_builtin)
        except TypeError as error:
            raise BadInput(f"not a protocol: {error}") from error
        for key, value in changes.items():
            merges = isinstance(value, dict) and isinstance(settings.get(key), dict)
            settings[key] = settings[key] | value if merges else value
        if "name" not in changes and self.name in SHIPPED:
            settings["name"] = f"{self.name}-modified"
        try:
            extended = msgspec.convert(settings, Protocol)
        except msgspec.ValidationError as error:
            raise BadInput(f"not a protocol: {error}") from error
        attach_code(extended, custom_utilities(utility))
        return extended


def _described(utility: Any) -> Any:
    if isinstance(utility, type) and issubclass(utility, Describable):
        try:
            utility = utility()
        except TypeError as error:
            raise BadInput(f"give an instance of {utility.__name__}: {error}") from error
    if isinstance(utility, Describable):
        return utility.describe()
    if not isinstance(utility, str | dict | CustomUtility):
        raise BadInput(f"`utility` is select, emit or a subclass of `Utility`, not {utility!r}")
    return utility


PAPER = Protocol(
    name="paper",
    utility="select",
    gates=Thresholds(effect_peak=0.0),
    accept_unsteered=False,
    proposals=1,
    tiers=(Tier("pullback", 32), Tier("trust-region", 48), Tier("adam", 388, "both")),
)
DEFAULT = Protocol(
    name="default",
    utility="emit",
    tiers=(Tier("short-solve", 32), Tier("stride", 96), Tier("random-stride", 384)),
)
SHIPPED = {protocol.name: protocol for protocol in (DEFAULT, PAPER)}

PROTOCOL = Codec[Protocol](Protocol, {1: ProtocolV1, 2: ProtocolV2, 3: ProtocolV3})
_RELEASED = [PROTOCOL.read(encode(stored), 1) for stored in v1.PROTOCOLS]


def editions(name: str) -> tuple[Protocol, ...]:
    """All that a shipped protocol's name has meant, today's first. Retuning one adds to these."""
    known = [*SHIPPED.values(), *_RELEASED]
    return tuple(dict.fromkeys(protocol for protocol in known if protocol.name == name))
