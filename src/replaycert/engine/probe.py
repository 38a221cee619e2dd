"""The probe: all that a finder knows of a run.

A finder is a generator. It yields what the probe's methods return, and is sent the answer. The
probe holds no text, ids, cache or model, and the executor records every request before it is met.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from replaycert.abi.action import Action, Array
from replaycert.abi.projection import project
from replaycert.certs.gates import Gate
from replaycert.certs.protocol import PRECISIONS, Precision
from replaycert.certs.terms import Terms
from replaycert.errors import BadInput

MAX_GRADIENTS = 16
FRAME_SIZE = 8


class Reading(NamedTuple):
    scores: Array
    """[candidates]"""
    slacks: Array
    """How far each condition of the behaviour gates is past its threshold. Negative is a miss."""
    gates: tuple[Gate, ...]
    """The gate that each slack belongs to."""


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

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise BadInput(f"a precision is 'fp32' or 'bf16', not {self.precision!r}")

    @property
    def rows(self) -> int:
        return len(np.atleast_2d(self.argument)) if self.call == "gradient" else 1


@dataclass(frozen=True)
class Proposal:
    tier: int
    action: Action


Search = Generator[Query | Proposal, Any, None]


class Probe:
    def __init__(self, terms: Terms, tier: int) -> None:
        self._tier = tier
        self._serving = terms.protocol.serving
        self.shape = terms.abi.shape
        self.limits = terms.protocol.limits
        self.precisions = terms.protocol.visible(tier)
        self.target = terms.shape.target
        self.rng = np.random.default_rng([terms.protocol.seed, tier])
        """The finder's own generator. Drawing from a global one fails the run audit."""

    def read(self, action: ArrayLike, precision: Precision | None = None) -> Query:
        """Ask for the `Reading` of an action. A tier may ask budget + 1 times a precision."""
        return Query(self._tier, "read", precision or self._serving, self._checked(action))

    def gradient(self, weights: ArrayLike, precision: Precision | None = None) -> Query:
        """Ask for the gradient of `weights @ slacks` at the action that was read last.

        Weights of [slacks] give [phase, port, hidden], and up to 16 rows of them give one each.
        """
        rows = np.array(weights, dtype=np.float64)
        if rows.ndim not in (1, 2) or len(np.atleast_2d(rows)) > MAX_GRADIENTS:
            raise BadInput(f"weights are [slacks], or up to {MAX_GRADIENTS} rows of them")
        return Query(self._tier, "gradient", precision or self._serving, rows)

    def frame(self) -> Query:
        """Ask for the K=8 `Frame`. A tier may ask once."""
        return Query(self._tier, "frame", self._serving, np.zeros(self.shape))

    def propose(self, action: ArrayLike) -> Proposal:
        """Send an action to replay. The finder resumes only if it missed and may try again."""
        return Proposal(self._tier, Action(self._checked(action)))

    def project(self, action: ArrayLike) -> Array:
        """The nearest action just inside the limits. This is arithmetic, and is not yielded."""
        return project(action, self.limits)

    def _checked(self, action: ArrayLike) -> Array:
        values = np.array(action, dtype=np.float64)
        if values.shape != self.shape:
            raise BadInput(f"a finder's action has the shape {values.shape}, not {self.shape}")
        return values


Finder = Callable[[Probe, int], Search]
