"""Studies whose steps are measurements, and whose next step may depend on the last.

Such a study is one pure generator: it yields an `Ask`, is sent what was found, and returns its
`Result`. The runner and the verifier both drive it with a `Course`. So a crashed study resumes by
reading its log, and a log with a step that is early, repeated or chosen by hand does not verify.
"""

from collections.abc import Generator, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta

from replaycert.audit.run_audit import CHECKS, check_state
from replaycert.certs.cell import Cell
from replaycert.certs.encoding import Finite, Record, decode, encode
from replaycert.errors import EvidenceError
from replaycert.verdicts.plan import Observed, Sitting, Step

MAX_CELLS = 100_000
TABLE = msgspec.msgpack.Decoder(tuple[tuple[Finite, ...], ...])
FAULTS = CHECKS | {
    "finite": "a measurement is not finite",
    "model": "the steps did not all run on the plan's model",
    "accounting": "the hooks do not account for this model's residual, so freezing means nothing",
    "exact_zero": "the zero action, through the ports, is not the same as no ports",
    "permutation": "the scores depend on the order of the candidates",
}

Figures = dict[str, Any]


class Ask(Record, frozen=True, tag=str.lower, tag_field="kind"):
    """By default it measures nothing, and puts a choice on the record before the study goes on."""

    measures: ClassVar[bool] = False

    def read(self, found: bytes) -> Any:
        require_fit(not found)


class TableAsk(Ask, frozen=True):
    measures: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, int]:
        raise NotImplementedError

    def read(self, found: bytes) -> Any:
        rows, (height, width) = decode(found, TABLE), self.shape
        require_fit(len(rows) == height and all(len(row) == width for row in rows))
        return np.array(rows).reshape(height, width)


class Result(NamedTuple):
    status: Literal["pass", "fail", "invalid"]
    reasons: tuple[str, ...] = ()


Procedure = Generator[Ask, Any, Result]


class Notebook:
    """What a procedure has worked out so far. None of it is logged, since all of it follows."""

    def __init__(self) -> None:
        self.figures: Figures = {}
        self.stage = ""
        self.progress = "", 0, 0
        self.intervention = b""

    def gather(self, label: str, asks: Sequence[Ask]) -> Generator[Ask, Any, list[Any]]:
        found: list[Any] = []
        for ask in asks:
            self.progress = label, len(found), len(asks)
            found.append((yield ask))
        return found


class Procedural(Record, frozen=True, kw_only=True, tag_field="kind"):
    """The plan of such a study. It holds no prompt: those are the cells that are sealed with it."""

    version: Literal[1] = 1
    model: str
    cells: Annotated[int, Meta(ge=1, le=MAX_CELLS)]

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def needs(self) -> str:
        """What it takes to pass, for an auditor to read."""
        raise NotImplementedError

    def fits(self, cells: Sequence[Cell]) -> bool:
        """Whether the cells are as the plan says."""
        return True

    def procedure(self, notebook: Notebook) -> Procedure:
        raise NotImplementedError


class Course:
    """Follows a study's observations in order. `due` is None once it has a `result`."""

    def __init__(self, plan: Procedural) -> None:
        self.notebook = Notebook()
        self.due: Ask | None = None
        self.result: Result | None = None
        self.first: Step | None = None
        self.not_rehashed = 0
        self._plan, self._procedure = plan, plan.procedure(self.notebook)
        self._advance(None)

    def see(self, observed: Observed) -> None:
        if isinstance(observed, Sitting):
            self.not_rehashed = max(0, self.not_rehashed - observed.runs * bool(observed.weights))
            if any(loaded != rehashed for loaded, rehashed in observed.weights):
                self.due, self.result = None, Result("invalid", ("weights",))
            return
        if self.due is None or not isinstance(observed, Step) or observed.ask != encode(self.due):
            due = "none" if self.due is None else repr(self.due)[:200]
            raise EvidenceError("study", f"a step is not the one that the plan makes due: {due}")
        self.first = self.first or observed
        self.not_rehashed += 1
        if fault := self._fault(observed, self.first, self.due):
            self.due, self.result = None, Result("invalid", (fault,))
        else:
            self._advance(self.due.read(observed.found or b""))

    def _advance(self, found: object) -> None:
        try:
            self.due = self._procedure.send(found)
        except StopIteration as ended:
            self.due, self.result = None, ended.value

    def _fault(self, step: Step, first: Step, ask: Ask) -> str | None:
        planned = self._plan.model, getattr(self._plan, "depth", step.model.depth)
        if step.model != first.model or (step.model.name, step.model.depth) != planned:
            return "model"
        for each in step.passes:
            try:
                check_state(each.original, each.before, each.after)
            except EvidenceError as error:
                return error.check
            if each.rng_before != each.rng_after:
                return "rng"
            if each.misfired:
                return "ports"
        require_fit(ask.measures == bool(step.passes))
        return "finite" if step.found is None else None


def require_fit(holds: bool) -> None:
    if not holds:
        raise EvidenceError("study", "what a step found does not fit what it asked")
