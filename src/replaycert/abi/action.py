"""An action: nine relative writes to the residual stream, as float32 [phase, port, hidden]."""

from typing import Self

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike, NDArray
from safetensors import SafetensorError

from replaycert.abi.abi import Abi, Layers
from replaycert.errors import BadInput, EvidenceError
from replaycert.wire.encoding import digest
from replaycert.wire.v1 import PHASES, PORTS

Array = NDArray[np.float64]


class Action:
    """An immutable action. Its identity is its bytes, so nothing can change it once it is named.

    `layers` says which blocks it was made for, where that is known. It is not part of the bytes.
    """

    blob: bytes
    values: NDArray[np.float32]
    layers: Layers | None

    def __init__(self, values: ArrayLike, layers: Layers | None = None) -> None:
        array = np.ascontiguousarray(values, dtype=np.float32)
        if array.ndim != 3 or array.shape[:2] != (PHASES, PORTS):
            raise BadInput(
                f"an action has the shape [{PHASES}, {PORTS}, hidden], not {list(array.shape)}"
            )
        self._adopt(safetensors.numpy.save({"action": array}), array.shape[2], layers)

    @classmethod
    def zero(cls, abi: Abi) -> Self:
        return cls(np.zeros(abi.shape), abi.layers)

    @classmethod
    def from_blob(cls, blob: bytes, layers: Layers | None = None) -> Self:
        """Read the stored form: safetensors that holds the one tensor `action`."""
        try:
            [(name, tensor)] = safetensors.deserialize(blob)
            phases, ports, hidden = tensor["shape"]
        except (SafetensorError, ValueError) as error:
            raise EvidenceError("encoding", f"not an action: {error}") from error
        if (name, tensor["dtype"], phases, ports) != ("action", "F32", PHASES, PORTS):
            raise EvidenceError("encoding", "not a float32 action of three phases and three ports")
        action = cls.__new__(cls)
        action._adopt(blob, hidden, layers)
        return action

    def _adopt(self, blob: bytes, hidden: int, layers: Layers | None) -> None:
        # A lone tensor ends its safetensors file, and a view of bytes is read-only.
        start = len(blob) - 4 * PHASES * PORTS * hidden
        values = np.frombuffer(blob, "<f4", offset=start).reshape(PHASES, PORTS, hidden)
        vars(self).update(blob=blob, values=values, layers=layers and tuple(layers))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("an action cannot be changed; make another")

    def __reduce__(self) -> tuple[object, ...]:
        return Action.from_blob, (self.blob, self.layers)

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

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Action) and self.blob == other.blob

    def __hash__(self) -> int:
        return hash(self.blob)

    def __repr__(self) -> str:
        return f"Action({self.digest.hex()[:12]}, energy={self.energy:.5f}, layers={self.layers})"


def write_energies(values: ArrayLike) -> Array:
    """The squared norm of each write, in float64: [phase, port, hidden] -> [phase, port]."""
    energies: Array = np.square(values, dtype=np.float64).sum(axis=-1)
    return energies
