"""What the verifier and the frame ask of a kind of study. Neither names one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import msgspec

from replaycert.audit.blobs import Blobs
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.cell import Cell
from replaycert.certs.entries import Entry, Heading, Seal, Start
from replaycert.certs.gates import Replay
from replaycert.certs.protocol import Protocol
from replaycert.certs.study import StudyEvent, StudyVerdict
from replaycert.certs.terms import Terms
from replaycert.errors import EvidenceError, NewerFormat
from replaycert.wire import v3
from replaycert.wire.codec import LATEST, Codec
from replaycert.wire.encoding import Record, decode_part

OnTrial = Callable[[Terms, Replay, Replay], None]


class SealedCells:
    """The cells of a seal. Each loop over them reads the log again, so none is held for long."""

    def __init__(self, blobs: Blobs, seal: Seal) -> None:
        self._blobs = blobs
        self._seal = seal

    def parts(self) -> Iterator[tuple[Cell, ...]]:
        return self._blobs.inputs(self._seal)

    def __iter__(self) -> Iterator[Cell]:
        for part in self.parts():
            yield from part


class Judge:
    """Follows one study's evidence in the order of the log. It raises at what may not be there."""

    retried = 0
    """Runs that were cut off, and begun again."""
    on_trial: OnTrial | None = None
    """Is shown each trial of a step, with any code of the plan's Utility in its terms."""

    @property
    def verdict(self) -> StudyVerdict:
        raise NotImplementedError

    @property
    def is_finished(self) -> bool:
        """Whether nothing is left to run, so that the verdict may be logged."""
        raise NotImplementedError

    @property
    def not_rehashed(self) -> int:
        """How many runs or steps no rehash of the weights followed."""
        raise NotImplementedError

    @property
    def chosen_protocol(self) -> Protocol | None:
        """The one that its verdict is under, if its steps chose one other than the plan's."""
        return None

    def see_event(self, event: StudyEvent) -> None:
        raise NotImplementedError

    def admit_run(self, start: Start, cell: Cell | None) -> None:
        """A run names the study. `cell` is its own, unless that is withheld."""
        raise NotImplementedError

    def see_run(self, run: StoredRun) -> bool:
        """A run has a new verdict. Returns whether it has gone as far as the study takes it."""
        raise NotImplementedError


class Plan(Record, frozen=True, kw_only=True, tag_field="kind"):
    """What a study will do and how it will be judged. Its text is in the cells sealed with it."""

    labels: ClassVar[Mapping[str, str]] = {"cells": "number of cells"}
    """What messages call a field, where its name would not do."""
    adds_select: ClassVar[bool] = False
    """Whether it puts a user's Utility on `select`, whatever that extends."""

    version: int = LATEST
    model: str
    revision: str | None = None
    """The model's commit on the hub, if that was known at the seal."""
    cells: int

    @property
    def kind(self) -> str:
        """What people call it."""
        return self.tag

    @property
    def noun(self) -> str:
        """What messages call it."""
        return "study"

    @property
    def tag(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def heading(self) -> Heading:
        return Heading(self.kind, self.model, self.cells)

    @property
    def needs(self) -> str:
        """What it takes to pass, for an auditor to read."""
        raise NotImplementedError

    @property
    def judged_under(self) -> Protocol | None:
        """The protocol whose gates it applies, if any."""
        return None

    @property
    def rows_left_out(self) -> int:
        return 0


class LogCheck:
    """A condition on studies of one kind that takes the whole log to see."""

    def see_entry(self, entry: Entry, blobs: Blobs) -> None:
        """Every entry of the log."""

    def see_seal(self, study_id: str, plan: Any, cells: SealedCells | None) -> None:
        """The seal of a study of this kind."""

    def see_event(self, study_id: str, event: StudyEvent) -> None:
        """An observation of a study of this kind."""


class StudyKind:
    def __init__(
        self,
        plan: type[Plan],
        stored: Mapping[int, Any],
        judge: Callable[[Any, SealedCells | None], Judge],
        log_check: Callable[[], LogCheck] = LogCheck,
    ) -> None:
        """`stored` is the plan's frozen record in each format version that changed it.

        `judge` takes a plan. If it is given the cells too, it also holds the study to them.
        """
        self.tag = str(plan.__struct_config__.tag)
        if max(stored) < 3:
            stored = {**stored, 3: v3.renumbered(stored[max(stored)])}
        self.codec = Codec[Plan](plan, stored)
        self.judge = judge
        self.log_check = log_check


class _Tagged(msgspec.Struct):
    kind: str


_TAGGED = msgspec.msgpack.Decoder(_Tagged)


def read_plan(kinds: Sequence[StudyKind], blobs: Blobs, seal: Seal) -> Plan:
    data = blobs.record("plan", seal.plan, seal.version)
    tag = decode_part(data, _TAGGED).kind
    for kind in kinds:
        if kind.tag == tag:
            return kind.codec.read(data, seal.version)
    raise NewerFormat(f"a study of the kind {tag[:40]!r}")


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise EvidenceError("study", otherwise)


def spell(criteria: Record) -> str:
    """A record of thresholds, for `Plan.needs`."""
    settings = msgspec.structs.asdict(criteria).items()
    return ", ".join(f"{name} {value}" for name, value in settings if value is not None)
