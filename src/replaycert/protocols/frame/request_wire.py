"""The stored base of every request, and of the tables that answer them. Released, and so frozen.

A field that is added here would move the bytes of every request in every log.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import msgspec
import numpy as np

from replaycert.protocols.frame.trial import StudyTrial, require_fit
from replaycert.wire import v1
from replaycert.wire.encoding import decode

TABLE = msgspec.msgpack.Decoder(tuple[tuple[v1.Finite, ...], ...])


class MeasurementRequest(v1.Stored, frozen=True, forbid_unknown_fields=True, tag_field="kind"):
    """By default it measures nothing, and puts a choice on the record before the study goes on.

    A request is stored as it is, so each lives in its study's `wire` module, under an explicit tag.
    """

    measures: ClassVar[bool] = False
    retargets: ClassVar[bool] = False
    """Whether its trials may be of any answer in their cell's list, and not only of its target."""

    def read(self, found: bytes, version: int) -> Any:
        require_fit(not found)

    def trials(self, read: Any) -> Sequence[StudyTrial]:
        """Those among what `read` gave."""
        return ()

    def trials_by_cell(self, read: Any) -> Mapping[int, Sequence[StudyTrial]]:
        """Those of them that must be of a sealed cell's own answers."""
        return {}


class TableRequest(MeasurementRequest, frozen=True):
    measures: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, int]:
        raise NotImplementedError

    def read(self, found: bytes, version: int) -> Any:
        rows = decode(found, TABLE)
        height, width = self.shape
        require_fit(len(rows) == height and all(len(row) == width for row in rows))
        return np.array(rows).reshape(height, width)
