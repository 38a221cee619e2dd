"""Studies whose evidence is measurements, and whose next step may depend on the last.

Such a study is one pure generator: it yields an `Ask`, is sent what was found, and returns its
verdict. The runner and the verifier both drive it with a `StepJudge`. So a crashed study resumes by
reading its log, and a log with a step that is early, repeated or chosen by hand does not verify.
"""

from collections.abc import Generator, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

from msgspec import Meta

from replaycert.audit.run_audit import CHECKS, check_state
from replaycert.certs.cell import Cell
from replaycert.certs.entries import Start
from replaycert.certs.revision import is_at
from replaycert.certs.study import Step, StudyEvent, StudyVerdict, WorkPeriod
from replaycert.errors import EvidenceError
from replaycert.protocols.lifecycle.ask_wire import Ask, require_fit
from replaycert.verify.study_kind import Judge, Plan, SealedCells, require
from replaycert.wire.encoding import encode

T = TypeVar("T")

MAX_CELLS = 100_000
FAULTS = CHECKS | {
    "finite": "a measurement is not finite",
    "model": "the steps did not all run on the plan's model",
    "accounting": "the hooks do not account for this model's residual, so freezing means nothing",
    "exact_zero": "the zero action, through the ports, is not the same as no ports",
    "permutation": "the scores depend on the order of the candidates",
}


Steps = Generator[Ask, Any, T]
"""Part of a procedure, which takes some steps and returns a T."""


class StepProgress(NamedTuple):
    done: int = 0
    total: int = 0
    label: str = ""


class Procedure:
    """A study's steps, and what they have shown so far. That is not logged, since it follows."""

    stage = ""
    progress = StepProgress()

    def run(self) -> Steps[StudyVerdict]:
        raise NotImplementedError

    def gather(self, label: str, asks: Sequence[Ask]) -> Steps[list[Any]]:
        found: list[Any] = []
        for ask in asks:
            self.progress = StepProgress(len(found), len(asks), label)
            found.append((yield ask))
        return found


class StepPlan(Plan, frozen=True, kw_only=True):
    cells: Annotated[int, Meta(ge=1, le=MAX_CELLS)]

    @property
    def model_depth(self) -> int | None:
        """The number of blocks that it was made for, if it depends on that."""
        return None

    def fits(self, cells: Sequence[Cell]) -> bool:
        """Whether the cells are as the plan says."""
        return True

    def procedure(self) -> Procedure:
        raise NotImplementedError

    def judge(self, cells: SealedCells | None) -> "StepJudge":
        require(cells is None or self.fits(list(cells)), "its cells are not as its plan says")
        return StepJudge(self)


class StepJudge(Judge):
    """`due` is the next step, or None once the study has finished."""

    def __init__(self, plan: StepPlan) -> None:
        self.procedure = plan.procedure()
        self.due: Ask | None = None
        self.first: Step | None = None
        self._plan = plan
        self._verdict = StudyVerdict("unfinished")
        self._not_rehashed = 0
        self._steps = self.procedure.run()
        self._advance(None)

    @property
    def verdict(self) -> StudyVerdict:
        return self._verdict

    @property
    def is_finished(self) -> bool:
        return self.due is None

    @property
    def not_rehashed(self) -> int:
        return self._not_rehashed

    def admit_run(self, start: Start, cell: Cell | None) -> None:
        raise EvidenceError("study", f"a {self._plan.kind} study has steps, and no runs")

    def see_event(self, event: StudyEvent) -> None:
        if isinstance(event, WorkPeriod):
            self._not_rehashed = max(0, self._not_rehashed - event.rehashed_runs)
            if event.weights_changed:
                self._finish(StudyVerdict("invalid", ("weights",)))
            return
        if self.due is None or not isinstance(event, Step) or event.ask != encode(self.due):
            due = "none" if self.due is None else repr(self.due)[:200]
            raise EvidenceError("study", f"a step is not the one that the plan makes due: {due}")
        self.first = self.first or event
        self._not_rehashed += 1
        fault = self._fault(event, self.first, self.due)
        if fault:
            self._finish(StudyVerdict("invalid", (fault,)))
        else:
            self._advance(self.due.read(event.found or b"", self._plan.version))

    def _advance(self, found: object) -> None:
        try:
            self.due = self._steps.send(found)
        except StopIteration as ended:
            self._finish(ended.value)

    def _finish(self, verdict: StudyVerdict) -> None:
        self.due = None
        self._verdict = verdict

    def _fault(self, step: Step, first: Step, ask: Ask) -> str | None:
        model, plan = step.model, self._plan
        is_planned = model.name == plan.model and plan.model_depth in (None, model.depth)
        if model != first.model or not is_planned or not is_at(model.revision, plan.revision):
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
