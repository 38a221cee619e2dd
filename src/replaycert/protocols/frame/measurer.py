"""What measures a study's steps, and measures them again for `verify --replay`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from replaycert.abi.action import Array
from replaycert.audit.period import moment
from replaycert.certs.cell import Cell
from replaycert.protocols.frame.request_wire import MeasurementRequest
from replaycert.protocols.frame.steps import Procedure, StepPlan
from replaycert.wire.encoding import encode

if TYPE_CHECKING:
    from replaycert.protocols.frame.audited_model import AuditedModel

P = TypeVar("P", bound=StepPlan)


class Measurer(Generic[P]):
    def __init__(
        self, model: "AuditedModel", plan: P, cells: Sequence[Cell], procedure: Procedure
    ) -> None:
        self._model = model
        self._plan = plan
        self._cells = cells
        self._procedure = procedure
        self.prepare()

    def prepare(self) -> None:
        """Make whatever it keeps between steps."""

    def __call__(self, request: MeasurementRequest) -> Array | bytes:
        """What a request finds: a table, or the bytes to store."""
        raise NotImplementedError

    def again(self, request: MeasurementRequest, logged: Any) -> Array | bytes:
        """The same for a logged step. A search is not repeated: what it found is replayed."""
        return self(request)


def stored(found: Array | bytes) -> bytes | None:
    """None if a number is not finite."""
    if isinstance(found, bytes):
        return found
    return encode(found.astype(np.float64).tolist()) if np.isfinite(found).all() else None


def date_of(sealed_at: int) -> str:
    """What a chat template is told, throughout a study."""
    return moment(sealed_at).date().isoformat()
