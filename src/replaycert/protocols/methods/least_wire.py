"""What a search for the least energy stores, from format version 2, and what follows from that."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, NamedTuple

from msgspec import Meta

from replaycert.abi.action import Action
from replaycert.certs.protocol import Protocol
from replaycert.protocols.frame.request_wire import MeasurementRequest
from replaycert.protocols.frame.trial import StudyTrial, require_fit
from replaycert.wire import v1, v2, v3
from replaycert.wire.codec import Codec
from replaycert.wire.encoding import Record

CEILING = 10.0
"""No norm grows past this many times its limit."""
CELLS_TOGETHER = 8


class StoredTried(v1.Stored, frozen=True):
    action: bytes
    trial: v2.StudyTrialV2


class StoredTriedV3(StoredTried, frozen=True):
    trial: v3.StudyTrialV3


class Tried(Record, frozen=True):
    action: bytes
    trial: StudyTrial


EnergySearch = tuple[Tried, ...]
"""The least action that it found or its nearest miss, and then any witness that is larger."""

SEARCHES = Codec[tuple[EnergySearch, ...]](
    tuple[EnergySearch, ...],
    {
        2: tuple[Annotated[tuple[StoredTried, ...], Meta(min_length=1, max_length=2)], ...],
        3: tuple[Annotated[tuple[StoredTriedV3, ...], Meta(min_length=1, max_length=2)], ...],
    },
)


class LeastEnergyRequest(MeasurementRequest, frozen=True):
    """Several searches, side by side."""

    measures: ClassVar[bool] = True

    @property
    def searched(self) -> Sequence[int]:
        """The cell of each."""
        raise NotImplementedError

    def read(self, found: bytes, version: int) -> tuple[EnergySearch, ...]:
        searches = SEARCHES.read(found, version)
        require_fit(len(searches) == len(self.searched))
        return searches

    def trials(self, read: Sequence[EnergySearch]) -> list[StudyTrial]:
        return [tried.trial for search in read for tried in search]

    def trials_by_cell(self, read: Sequence[EnergySearch]) -> dict[int, Sequence[StudyTrial]]:
        pairs = zip(self.searched, read, strict=True)
        return {cell: [tried.trial for tried in search] for cell, search in pairs}


class Least(NamedTuple):
    """Both energies are upper bounds. Each is None if nothing under the ceiling passed."""

    energy: float | None
    """Of the least action that keeps the gates in FP32."""
    certified_energy: float | None
    """Of the least that keeps them in both precisions."""
    missed: tuple[str, ...]
    """The gates that the last action missed, in either precision."""

    @classmethod
    def of(cls, search: EnergySearch, protocol: Protocol) -> "Least":
        require_fit(len({tried.trial.terms for tried in search}) == 1)
        in_fp32, in_both = [], []
        for tried in search:
            action = Action.from_blob(tried.action)
            is_unsteered = action.is_zero and protocol.accept_unsteered
            certificate = tried.trial.certificate(protocol, None if is_unsteered else action)
            if False not in certificate.fp32.gates.values():
                in_fp32.append(action.energy)
            if certificate.passed:
                in_both.append(action.energy)
        return cls(min(in_fp32, default=None), min(in_both, default=None), certificate.missed)


def in_groups(cells: Sequence[int]) -> list[tuple[int, ...]]:
    starts = range(0, len(cells), CELLS_TOGETHER)
    return [tuple(cells[start : start + CELLS_TOGETHER]) for start in starts]
