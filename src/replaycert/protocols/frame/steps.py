"""Studies whose evidence is measurements, and whose next step may depend on the last.

Such a study is one pure generator: it yields a `MeasurementRequest`, is sent what was found, and
returns its verdict. The runner and the verifier both drive it with a `StepJudge`. So a crashed
study resumes by reading its log, and a log with a step that is early, repeated or chosen by hand
does not verify.

A step's `ask` is the encoded request that was due. Its `found` is a table of floats, replays for
the gates to judge or a fitted intervention, and is empty if the step only records a choice. Each of
its `passes` is checked as a trial is. A failed check, a nil `found`, another model, or weights that
changed make the study `invalid`. Otherwise its conclusion is what the generator returns.
"""

from collections.abc import Callable, Collection, Generator, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

from msgspec import Meta

from replaycert.audit.checks import CHECKS, check_state
from replaycert.certs.cell import Cell
from replaycert.certs.custom_utility import attach_code, custom_utilities
from replaycert.certs.entries import Start
from replaycert.certs.protocol import Precision, Protocol
from replaycert.certs.reasons import SENTENCES
from replaycert.certs.revision import is_at
from replaycert.certs.study import Step, StudyEvent, StudyVerdict, WorkPeriod
from replaycert.errors import EvidenceError
from replaycert.protocols.frame.request_wire import MeasurementRequest
from replaycert.protocols.frame.trial import require_fit
from replaycert.verify.study_kind import Judge, Plan, SealedCells, require
from replaycert.wire.encoding import encode

T = TypeVar("T")
OnProgress = Callable[[int, int, str], None]

MAX_CELLS = 100_000
FAULTS = CHECKS | {
    "finite": "a measurement is not finite",
    "model": "the steps did not all run on the plan's model",
    "accounting": "the hooks do not account for this model's residual, so freezing means nothing",
    "exact_zero": SENTENCES["exact_zero"],
    "permutation": SENTENCES["permutation"],
}


StudySteps = Generator[MeasurementRequest, Any, T]
"""Part of a procedure, which takes some steps and returns a T."""


class Drift(NamedTuple):
    """How far a number in a table may move when it is measured again."""

    absolute: float
    share: float
    """Of the number itself, on top of that."""


TABLE_DRIFT = {"fp32": Drift(0.01, 0.01), "bf16": Drift(2.0, 0.1)}


class BrokenScorer(Exception):
    """Raised by a procedure at a miss that no intervention can excuse. Its study is Invalid."""

    def __init__(self, gates: tuple[str, ...]) -> None:
        self.gates = gates


def require_sound_scorer(missed: Collection[str], scorer_gates: Sequence[str]) -> None:
    faults = tuple(gate for gate in scorer_gates if gate in missed)
    if faults:
        raise BrokenScorer(faults)


class StepProgress(NamedTuple):
    done: int = 0
    total: int = 0
    label: str = ""


class Procedure:
    """A study's steps, and what they have shown so far. That is not logged, since it follows."""

    stage = ""
    progress = StepProgress()
    chosen_protocol: Protocol | None = None
    """Set if its steps settle on one other than the plan's."""

    def run(self) -> StudySteps[StudyVerdict]:
        raise NotImplementedError

    def note_progress(self, done: int, total: int, label: str) -> None:
        self.progress = StepProgress(done, total, label)

    def gather(self, label: str, requests: Sequence[MeasurementRequest]) -> StudySteps[list[Any]]:
        found: list[Any] = []
        for request in requests:
            self.note_progress(len(found), len(requests), label)
            found.append((yield request))
        return found


class StepPlan(Plan, frozen=True, kw_only=True):
    cells: Annotated[int, Meta(ge=1, le=MAX_CELLS)]

    @property
    def model_depth(self) -> int | None:
        """The number of blocks that it was made for, if it depends on that."""
        return None

    def table_drift(self, request: MeasurementRequest, is_same_environment: bool) -> Drift:
        """The verdict must still follow from the numbers that are found within it."""
        return TABLE_DRIFT["fp32"]

    def modules_for(self, request: MeasurementRequest) -> Precision | None:
        """The precision in which it needs the model's own modules, which a program lacks."""
        return None

    def fits(self, cells: Sequence[Cell]) -> bool:
        """Whether the cells are as the plan says."""
        return True


class _Answers(NamedTuple):
    """As much of a cell as a trial's terms show."""

    target: int
    listed: int

    @classmethod
    def of(cls, cell: Cell) -> "_Answers":
        require(cell.rule is None, "a study of steps has a cell with a rule")
        return cls(cell.target_index, len(cell.answers))


class StepJudge(Judge):
    """`due` is the next step, or None once the study has finished."""

    def __init__(
        self, procedure: Callable[[Any], Procedure], plan: StepPlan, cells: SealedCells | None
    ) -> None:
        listed = list(cells or ())
        require(cells is None or plan.fits(listed), "its cells are not as its plan says")
        self._answers = [_Answers.of(cell) for cell in listed]
        self.procedure = procedure(plan)
        self.due: MeasurementRequest | None = None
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

    @property
    def chosen_protocol(self) -> Protocol | None:
        return self.procedure.chosen_protocol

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
            found = self.due.read(event.found or b"", self._plan.version)
            self._require_of_its_cells(self.due, found, event)
            self._advance(found)

    def _require_of_its_cells(self, request: MeasurementRequest, found: object, step: Step) -> None:
        for trial in request.trials(found):
            require(not trial.terms.model.differences(step.model), "a trial is of another model")
            require(trial.terms.shape is not None, "a trial of a study is under a rule")
            if self.on_trial:
                attach_code(trial.terms.protocol, custom_utilities(self._plan.judged_under))
                self.on_trial(trial.terms, trial.fp32, trial.bf16)
        if not self._answers:
            return
        for cell, trials in request.trials_by_cell(found).items():
            target, listed = self._answers[cell]
            for shape in (trial.terms.utility.shape for trial in trials):
                is_own = len(shape.lengths) == listed and (
                    request.retargets or shape.target == target
                )
                require(is_own, f"a trial is not of the target of its cell, {cell}")

    def _advance(self, found: object) -> None:
        try:
            self.due = self._steps.send(found)
        except StopIteration as ended:
            self._finish(ended.value)
        except BrokenScorer as fault:
            self._finish(StudyVerdict("invalid", fault.gates))

    def _finish(self, verdict: StudyVerdict) -> None:
        self.due = None
        self._verdict = verdict

    def _fault(self, step: Step, first: Step, request: MeasurementRequest) -> str | None:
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
        require_fit(request.measures == bool(step.passes))
        return "finite" if step.found is None else None
