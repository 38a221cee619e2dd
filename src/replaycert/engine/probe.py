"""The probe: all that a finder knows of a run.

A finder is a generator. It yields what the probe's methods return, and is sent the answer. The
probe holds no text, ids, cache or model, and the executor records every request before it is met.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from replaycert.abi.abi import Abi
from replaycert.abi.action import Action, Array
from replaycert.abi.projection import project, project_steps
from replaycert.certs.protocol import PRECISIONS, Precision
from replaycert.certs.terms import Terms
from replaycert.errors import BadInput

MAX_GRADIENTS = 16
FRAME_SIZE = 8


class Reading(NamedTuple):
    scores: Array
    """[candidates]. Under a rule there are none."""
    slacks: Array
    """How far each condition of the behaviour gates is past its threshold. Negative is a miss.

    Under a rule there is one for each step read, and then minus infinity if the reply cannot end.
    """
    gates: tuple[str, ...]
    """The gate that each slack belongs to. A user's own conditions come last, restated in nats."""


class Frame(NamedTuple):
    """A linear model around zero: slacks change by about `mixing @ (directions · action)`."""

    reading: Reading
    directions: Array  # [k, phase, port, hidden]
    mixing: Array  # [slacks, k]


@dataclass(frozen=True)
class Query:
    tier: int
    call: Literal["read", "gradient", "frame"]
    precision: Precision
    argument: Array
    whole: bool = False
    since: int = 0

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise BadInput(f"a precision is 'fp32' or 'bf16', not {self.precision!r}")

    if not TYPE_CHECKING:  # which would then allow any attribute

        def __getattr__(self, name: str) -> Any:
            raise AttributeError(
                f"a request to the probe has no {name!r}. To get its answer, yield it, "
                "as in `reading = yield probe.read(action)`"
            )

    @property
    def rows(self) -> int:
        return len(np.atleast_2d(self.argument)) if self.call == "gradient" else 1


@dataclass(frozen=True)
class Proposal:
    tier: int
    action: Action


Search = Generator[Query | Proposal, Any, None]


class Room(NamedTuple):
    """What is left to a finder under a rule."""

    steps: int
    energy: float


class Probe:
    def __init__(self, terms: Terms, tier: int, room: Room | None = None) -> None:
        self._tier = tier
        self._serving = terms.protocol.serving
        self._most_energy = room.energy if room else None
        self.is_for_rule = room is not None
        self.shape = terms.abi.shape
        """Under a rule it is [steps, port, hidden], and a step with no writes holds zeros.

        A user's finder has all `max_tokens` steps. Ours have those around one that missed, and in
        the first tier only the late ports.
        """
        self._abi = terms.abi
        if room:
            is_late = tier == 1 and not terms.protocol.tiers[0].is_custom
            ports = self._abi.late.ports if is_late else self._abi.ports
            self.shape = room.steps, ports, self._abi.hidden
        self.layers = self._abi.layers[-self.shape[1] :]
        self.positions = self._abi.positions
        """A target's phases: one for `subject`, one for `last`, and two for `answer`."""
        self.written_steps = room.steps if room else self._abi.written_steps
        self.limits = terms.protocol.limits
        self.precisions = terms.protocol.visible(tier)
        self.target = terms.shape.target if terms.shape else 0
        self.rng = np.random.default_rng([terms.protocol.seed, tier])
        """The finder's own generator. Drawing from a global one fails the run audit."""

    def read(
        self, action: ArrayLike, precision: Precision | None = None, *, whole: bool = False
    ) -> Query:
        """Ask for the `Reading` of an action. A tier may ask budget + 1 times a precision.

        Under a rule it follows the best allowed token at each step. Unless `whole`, it stops after
        the first miss and any text that is settled beyond it.
        """
        return Query(self._tier, "read", precision or self._serving, self._checked(action), whole)

    def gradient(
        self, weights: ArrayLike, precision: Precision | None = None, *, since: int = 0
    ) -> Query:
        """Ask for the gradient of `weights @ slacks` at the action that was read last.

        Weights of [slacks] give [phase, port, hidden], and up to 16 rows of them give one each.
        Under a rule, `since` leaves out the steps before it, which is quicker.
        """
        if not 0 <= since < self.shape[0] or (since and not self.is_for_rule):
            raise BadInput("`since` is a step of a rule's reply")
        rows = np.array(weights, dtype=np.float64)
        if rows.ndim not in (1, 2) or len(np.atleast_2d(rows)) > MAX_GRADIENTS:
            raise BadInput(f"weights are [slacks], or up to {MAX_GRADIENTS} rows of them")
        return Query(self._tier, "gradient", precision or self._serving, rows, since=since)

    def frame(self) -> Query:
        """Ask for the K=8 `Frame`. A tier may ask once."""
        if self.is_for_rule:
            raise BadInput("a rule has no list of candidates, and so no frame")
        return Query(self._tier, "frame", self._serving, np.zeros(self.shape))

    def propose(self, action: ArrayLike) -> Proposal:
        """Send an action to replay. The finder resumes only if it missed and may try again."""
        values = self._checked(action)
        proposed = reply_action(values, self._abi) if self.is_for_rule else Action(values)
        return Proposal(self._tier, proposed)

    def project(self, action: ArrayLike) -> Array:
        """The nearest action just inside the limits. This is arithmetic, and is not yielded."""
        if self._most_energy is not None:
            return project_steps(action, self.limits.write, self._most_energy)
        return project(action, self.limits, self.positions)

    def _checked(self, action: ArrayLike) -> Array:
        values = np.array(action, dtype=np.float64)
        if values.shape != self.shape:
            raise BadInput(f"a finder's action has the shape {values.shape}, not {self.shape}")
        return values


def reply_action(values: Array, abi: Abi) -> Action:
    """From a finder's [steps, the last ports, hidden]."""
    own = Action.of_steps(values)
    steered = np.zeros((len(own.values), *abi.shape[1:]), np.float32)
    steered[:, -values.shape[1] :] = own.values
    return Action(steered, abi.layers, own.steps)


Finder = Callable[[Probe, int], Search]
