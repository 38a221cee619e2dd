"""Following a cohort's runs. The process that writes them and the verifier use this one judge.

A run is item `arm * cells + cell`, and has the plan's model and revision, that arm's protocol and
that cell. Attempts count from 0, and another may start only when the last was `interrupted`.

An arm that `replays` another is supplied with the witness of that arm's cell
`(cell - shift * utilities) mod cells`. Where there is none, the item has no run and is not missing.
A run of the first arm may be offered the plan's `first_proposal`, and no other is given an action.
With a `panel`, a run counts as it was decided. Without one, it must also have its commit.
"""

from replaycert.audit.stored_run import StoredRun
from replaycert.certs.cell import Cell
from replaycert.certs.entries import Attempt, Start
from replaycert.certs.revision import is_at
from replaycert.certs.study import Step, StudyEvent, StudyVerdict, WorkPeriod
from replaycert.certs.terms import Terms
from replaycert.errors import EvidenceError
from replaycert.protocols.cohort import wire, wire_v2, wire_v3
from replaycert.protocols.cohort.adjudication import Adjudication, adjudicate, is_due
from replaycert.protocols.cohort.plan import CohortPlan
from replaycert.protocols.cohort.run_facts import RunFacts, facts_of
from replaycert.verify.study_kind import Judge, SealedCells, StudyKind, require
from replaycert.wire.encoding import digest, encode


class CohortJudge(Judge):
    def __init__(self, plan: CohortPlan, cells: SealedCells | None) -> None:
        self.plan = plan
        self.runs: dict[int, RunFacts] = {}
        """Each item's latest run that has ended."""
        self.periods: list[WorkPeriod] = []
        self._cell_digests = None if cells is None else [_digest(cell) for cell in cells]
        self._running: set[int] = set()
        self._adjudication: Adjudication | None = None

    @property
    def adjudication(self) -> Adjudication:
        """Kept until there is new evidence, since a large cohort's bootstrap takes seconds."""
        if self._adjudication is None:
            self._adjudication = adjudicate(self.plan, self.runs, self.periods)
        return self._adjudication

    @property
    def verdict(self) -> StudyVerdict:
        return StudyVerdict(self.adjudication.status, self.adjudication.reasons)

    @property
    def items_due(self) -> int:
        return len([item for item in range(self.plan.items) if self.is_due(item)])

    @property
    def is_finished(self) -> bool:
        return self.items_due == 0

    @property
    def not_rehashed(self) -> int:
        ended = [run for run in self.runs.values() if not run.may_be_retried]
        rehashed = sum(period.rehashed_runs for period in self.periods)
        return max(0, len(ended) - rehashed)

    def is_due(self, item: int) -> bool:
        return is_due(self.plan, self.runs, item)

    def next_attempt(self, item: int) -> int:
        earlier = self.runs.get(item)
        return earlier.attempt + 1 if earlier else 0

    def see_event(self, event: StudyEvent) -> None:
        require(not isinstance(event, Step), "a cohort has runs, and no steps")
        if isinstance(event, WorkPeriod):
            self.periods.append(event)
            self._adjudication = None

    def admit_run(self, start: Start, cell: Cell | None) -> None:
        self.admit(_attempt_of(start), start.terms, cell)

    def admit(self, attempt: Attempt, terms: Terms, cell: Cell | None) -> None:
        """The writer asks this before it logs a start."""
        plan, item = self.plan, attempt.item
        require(item < plan.items, f"the plan has no item {item}")
        earlier = self.runs.get(item)
        is_free = item not in self._running and (earlier is None or earlier.may_be_retried)
        require(is_free, f"item {item} is run again, though no crash cut it off")
        require(attempt.number == self.next_attempt(item), "an attempt is skipped")
        arm, index = divmod(item, plan.cells)
        require(terms.protocol == plan.arms[arm].protocol, "it is not the sealed protocol")
        require(terms.model.name == plan.model, "it is not the sealed model")
        require(is_at(terms.model.revision, plan.revision), "it is not the sealed revision")
        if self._cell_digests is not None and cell is not None:
            require(_digest(cell) == self._cell_digests[index], "it is not the sealed cell")
        self._running.add(item)
        if earlier:
            self.retried += 1

    def see_run(self, run: StoredRun) -> bool:
        facts = facts_of(run, self.plan.commits)
        if facts is None:
            return False
        item = _attempt_of(run.start).item
        self.runs[item] = facts
        self._running.discard(item)
        self._adjudication = None
        return True


def _attempt_of(start: Start) -> Attempt:
    if start.attempt is None:
        raise EvidenceError("study", f"the run {start.id} belongs to no study")
    return start.attempt


def _digest(cell: Cell) -> bytes:
    return digest("inputs", encode(cell))


KIND = StudyKind(
    CohortPlan,
    {1: wire.CohortPlanV1, 2: wire_v2.CohortPlanV2, 3: wire_v3.CohortPlanV3},
    CohortJudge,
)
