"""An action: relative writes to the residual stream.

For a target it is float32 [phase, port, hidden], by default nine writes. Under a rule it is
[steered steps, port, hidden], and says which steps of the reply those are.
"""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike, NDArray
from safetensors import SafetensorError

from replaycert.abi.abi import (
    MAX_PHASES,
    PAPER_POSITIONS,
    Abi,
    Layers,
    Positions,
    phases_of,
    require_in_order,
    rise,
)
from replaycert.errors import BadInput, EvidenceError
from replaycert.wire.encoding import digest
from replaycert.wire.v1 import default_layers
from replaycert.wire.v3 import MAX_PORTS

Array = NDArray[np.float64]

STORED_TYPES = {("action", "F32"): "<f4", ("steps", "I64"): "<i8"}
MAX_RULE_ACTION_BYTES = 255 * 2**20
"""So that it fits in one blob of a log."""


class Action:
    """An immutable action. Its identity is its bytes, so nothing can change it once it is named.

    `layers` and `positions` say which blocks and tokens it was made for, where that is known. They
    are not part of the bytes.
    """

    blob: bytes
    values: NDArray[np.float32]
    layers: Layers | None
    positions: Positions | None
    steps: tuple[int, ...] | None
    """Under a rule, the step of the reply that each row of `values` is written to."""

    def __init__(
        self,
        values: ArrayLike,
        layers: Layers | None = None,
        steps: ArrayLike | None = None,
        positions: Positions | None = None,
    ) -> None:
        tensors = {"action": np.ascontiguousarray(values, dtype=np.float32)}
        if steps is not None:
            tensors["steps"] = _whole_numbers(steps)
        _check_shapes(tensors)
        self._adopt(safetensors.numpy.save(tensors), layers, positions)

    @classmethod
    def zero(cls, abi: Abi) -> Self:
        return cls(np.zeros(abi.shape), abi.layers, positions=abi.positions)

    @classmethod
    def of_steps(cls, values: ArrayLike, layers: Layers | None = None) -> Self:
        """A rule's action from [every step, port, hidden]. Only the steered steps are kept."""
        array = np.asarray(values, dtype=np.float32)
        [steps] = np.nonzero(array.any(axis=(1, 2)))
        return cls(array[steps], layers, steps)

    @classmethod
    def from_blob(
        cls, blob: bytes, layers: Layers | None = None, positions: Positions | None = None
    ) -> Self:
        """Read the stored form: safetensors that holds `action`, and for a rule, `steps`."""
        action = cls.__new__(cls)
        try:
            action._adopt(blob, layers, positions)
        except (SafetensorError, ValueError, BadInput) as error:
            raise EvidenceError("encoding", f"not an action: {error}") from error
        return action

    def _adopt(self, blob: bytes, layers: Layers | None, positions: Positions | None) -> None:
        tensors = {}
        for name, tensor in safetensors.deserialize(blob):
            if (name, tensor["dtype"]) not in STORED_TYPES:
                raise ValueError("it may hold only float32 `action` and int64 `steps`")
            # A view of bytes is read-only.
            numbers = np.frombuffer(bytes(tensor["data"]), STORED_TYPES[name, tensor["dtype"]])
            tensors[name] = numbers.reshape(tensor["shape"])
        _check_shapes(tensors)
        require_in_order(positions or ())
        steps = tuple(tensors["steps"].tolist()) if "steps" in tensors else None
        vars(self).update(blob=blob, values=tensors["action"], steps=steps)
        vars(self).update(layers=None if layers is None else tuple(map(int, layers)))
        vars(self).update(positions=tuple(positions) if positions and steps is None else None)

    def spread(self, rows: int) -> Array:
        """As a finder holds it: under a rule, with zeros at each step that is not steered."""
        values = np.zeros((rows, *self.values.shape[1:]))
        values[list(range(rows) if self.steps is None else self.steps)] = self.values
        return values

    def for_ports(self, abi: Abi, depth: int) -> "Action":
        """With zeros at the ports and phases that it was not made for.

        If it does not name its own, it is for all of them, or else for the paper's.
        """
        ports = self.values.shape[1]
        own = self.layers or (abi.layers if ports == abi.ports else default_layers(depth))
        if len(own) != ports:
            raise BadInput(f"the action has {ports} ports, and is for the layers {own}")
        if not (rise(own) and set(own) <= set(abi.layers)):
            raise BadInput(f"the action was made for the layers {own}, not {abi.layers}")
        rows, count = self._rows_among(abi.positions)
        if own == abi.layers and len(rows) == count:
            return self
        values = np.zeros((count, abi.ports, self.hidden), np.float32)
        values[np.ix_(rows, [abi.layers.index(layer) for layer in own])] = self.values
        return Action(values, abi.layers, self.steps, abi.positions)

    def _rows_among(self, positions: Positions) -> tuple[list[int], int]:
        """Where its rows go in an action for these positions, and how many rows that has."""
        count, wanted = len(self.values), phases_of(positions)
        if self.steps is not None:
            return list(range(count)), count
        own = self.positions or (positions if count == len(wanted) else PAPER_POSITIONS)
        if not set(own) <= set(positions):
            raise BadInput(f"the action was made for the positions {own}, not {positions}")
        if len(phases_of(own)) != count:
            raise BadInput(
                f"the action has {count} phases, and the positions {own} have {len(phases_of(own))}"
            )
        return [wanted.index(phase) for phase in phases_of(own)], len(wanted)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("an action cannot be changed; make another")

    def __reduce__(self) -> tuple[object, ...]:
        return Action.from_blob, (self.blob, self.layers, self.positions)

    @property
    def hidden(self) -> int:
        return int(self.values.shape[2])

    @property
    def digest(self) -> bytes:
        return digest("action", self.blob)

    @property
    def energy(self) -> float:
        return float(write_energies(self.values).sum())

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.values).all())

    @property
    def is_zero(self) -> bool:
        return not self.values.any()

    def require_made_for(self, has_rule: bool) -> None:
        if has_rule != (self.steps is not None):
            made_for, given = ("a target", "a rule") if has_rule else ("a rule", "a target")
            raise BadInput(f"the action was made for {made_for}, and this cell has {given}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Action) and self.blob == other.blob

    def __hash__(self) -> int:
        return hash(self.blob)

    def __repr__(self) -> str:
        return f"Action({self.digest.hex()[:12]}, energy={self.energy:.5f}, layers={self.layers})"


def _whole_numbers(steps: ArrayLike) -> NDArray[Any]:
    array = np.asarray(steps)
    if array.size and array.dtype.kind not in "iu":
        raise BadInput("an action's steps are whole numbers")
    return np.ascontiguousarray(array, dtype=np.int64)


def _check_shapes(tensors: Mapping[str, NDArray[Any]]) -> None:
    shape, steps = list(np.shape(tensors.get("action", ()))), tensors.get("steps")
    if steps is None:
        if len(shape) != 3 or not (1 <= shape[0] <= MAX_PHASES and 1 <= shape[1] <= MAX_PORTS):
            raise BadInput(
                f"an action has the shape [phase, port, hidden], with 1 to {MAX_PHASES} phases "
                f"and 1 to {MAX_PORTS} ports, not {shape}"
            )
        return
    if len(shape) != 3 or shape[0] != steps.size or not shape[1]:
        raise BadInput(f"an action has the shape [{steps.size}, port, hidden], not {shape}")
    if steps.ndim != 1 or (steps < 0).any() or (np.diff(steps) <= 0).any():
        raise BadInput("an action's steps count from 0, and rise")
    if tensors["action"].nbytes + steps.nbytes > MAX_RULE_ACTION_BYTES:
        raise BadInput(f"an action may hold {MAX_RULE_ACTION_BYTES:,} bytes, so steer fewer steps")


def write_energies(values: ArrayLike) -> Array:
    """The squared norm of each write, in float64: [phase, port, hidden] -> [phase, port]."""
    energies: Array = np.square(values, dtype=np.float64).sum(axis=-1)
    return energies
