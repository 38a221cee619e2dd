"""Whether each study ran what it sealed, and whether its conclusion follows from its evidence."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from replaycert.audit.blobs import Blobs
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.entries import Conclusion, Entry, Observation, Progress, Seal, Start
from replaycert.certs.protocol import Protocol
from replaycert.certs.study import Step
from replaycert.errors import EvidenceError
from replaycert.verify.report import StudyFound
from replaycert.verify.study_kind import (
    Judge,
    LogCheck,
    Plan,
    SealedCells,
    StudyKind,
    read_plan,
    require,
)
from replaycert.verify.utilities import LoggedUtilities


@dataclass(slots=True)
class _UnfinishedStudy:
    judge: Judge | None
    """None if its plan and its evidence are withheld. Its verdict is then as it was signed."""
    log_check: LogCheck
    version: int
    protocol: Protocol | None
    step: int = 1


class Studies:
    """Takes a whole log's entries in order, each run entry after `Runs` has accepted it."""

    def __init__(
        self,
        kinds: Sequence[StudyKind],
        blobs: Blobs,
        require_protocol: Callable[[Protocol | None], None],
        is_whole_log: bool = True,
        utilities: LoggedUtilities | None = None,
    ) -> None:
        """Given one study and its runs alone, it passes over what takes the whole log to see."""
        self.found: dict[str, StudyFound] = {}
        self.protocols: Counter[Protocol] = Counter()
        """How many studies are judged under each."""
        self._with_steps: set[str] = set()
        self._kinds = kinds
        self._utilities = utilities or LoggedUtilities()
        self._blobs = blobs
        self._require_protocol = require_protocol
        self._log_checks = {
            kind.tag: kind.log_check() if is_whole_log else LogCheck() for kind in kinds
        }
        self._inputs: set[bytes] = set()
        self._open: dict[str, _UnfinishedStudy] = {}
        self._runs: dict[str, tuple[Judge, list[Entry]]] = {}
        self._with_runs: set[str] = set()

    def see(self, entry: Entry) -> None:
        for log_check in self._log_checks.values():
            log_check.see_entry(entry, self._blobs)
        match entry:
            case Seal():
                self._seal(entry)
            case Observation():
                self._observe(entry)
            case Conclusion():
                self._conclude(entry)
            case Start():
                self._start(entry)
            case _ if entry.id in self._runs:
                judge, entries = self._runs[entry.id]
                entries.append(entry)
                if not isinstance(entry, Progress):
                    is_over = judge.see_run(StoredRun(entries, self._blobs))
                    if is_over:
                        del self._runs[entry.id]

    def has_sound_steps(self, study_id: str) -> bool:
        if study_id not in self._with_steps:
            return False
        still_open = self._open.get(study_id)
        judge = still_open.judge if still_open else None
        return (judge.verdict if judge else self.found[study_id]).status != "invalid"

    @property
    def has_invalid_steps(self) -> bool:
        return not all(map(self.has_sound_steps, self._with_steps))

    def _judged_under(self, protocol: Protocol) -> None:
        self._require_protocol(protocol)
        self.protocols[protocol] += 1

    def _seal(self, seal: Seal) -> None:
        require(seal.id not in self.found and seal.step == 0, f"study {seal.id} is sealed twice")
        if seal.heading and self._blobs.is_redacted:
            self._open[seal.id] = _UnfinishedStudy(None, LogCheck(), seal.version, None)
            self.found[seal.id] = StudyFound(
                study_id=seal.id,
                kind=seal.heading.kind,
                model=seal.heading.model,
                protocol=None,
                cells=seal.heading.cells,
                needs=None,
            )
            return
        plan = read_plan(self._kinds, self._blobs, seal)
        require(seal.heading in (None, plan.heading), "its seal misdescribes its plan")
        protocol = plan.judged_under
        if protocol:
            self._judged_under(protocol)
        cells = self._cells(seal, plan)
        log_check = self._log_checks[plan.tag]
        self._utilities.see_protocol(protocol, plan.adds_select)
        [kind] = [kind for kind in self._kinds if kind.tag == plan.tag]
        judge = kind.judge(plan, cells)
        judge.on_trial = self._utilities.see_trial
        self._open[seal.id] = _UnfinishedStudy(judge, log_check, seal.version, protocol)
        log_check.see_seal(seal.id, plan, cells)
        self.found[seal.id] = StudyFound(
            study_id=seal.id,
            kind=plan.kind,
            model=plan.model,
            protocol=protocol.name if protocol else None,
            cells=plan.cells,
            needs=plan.needs,
            skipped=plan.rows_left_out,
        )

    def _cells(self, seal: Seal, plan: Plan) -> SealedCells | None:
        """None if they are withheld."""
        for name in seal.inputs:  # each is freshly salted, and a repeat would multiply our work
            require(name not in self._inputs, "its inputs have been sealed before")
            self._inputs.add(name)
        if self._blobs.is_redacted:
            return None
        cells, count = SealedCells(self._blobs, seal), 0
        for part in cells.parts():
            count += len(part)
            require(count <= plan.cells, "the seal holds more cells than its plan")
        require(count == plan.cells, "the seal holds fewer cells than its plan")
        return cells

    def _observe(self, entry: Observation) -> None:
        study = self._take_step(entry)
        if study.judge is None:
            self.note(entry.id, status="unfinished")
            return
        event = self._blobs.study_event(entry)
        study.judge.see_event(event)
        study.log_check.see_event(entry.id, event)
        chosen = study.judge.chosen_protocol
        if chosen and chosen != study.protocol:
            study.protocol = chosen
            self._judged_under(chosen)
            self.note(entry.id, protocol=chosen.name)
        if isinstance(event, Step):
            self._with_steps.add(entry.id)
            self.note(entry.id, status="unfinished")

    def _start(self, start: Start) -> None:
        if start.attempt is None:
            return
        judge = self._study(start.attempt.study, start.version).judge
        self._with_runs.add(start.attempt.study)
        if judge is None:
            self.note(start.attempt.study, status="unfinished")
            return
        cell = None
        if not self._blobs.is_redacted:
            cell = self._blobs.subject(start.terms.subject, start.version).cell
        judge.admit_run(start, cell)
        self._runs[start.id] = judge, [start]
        self.note(start.attempt.study, status="unfinished", retried=judge.retried)

    def _conclude(self, logged: Conclusion) -> None:
        judge = self._take_step(logged).judge
        if judge is None:
            if logged.id not in self._with_runs:  # whose terms would name their protocol
                self._require_protocol(None)
            del self._open[logged.id]
            self.note(logged.id, status=logged.status, reasons=logged.reasons)
            return
        status, reasons = judge.verdict
        if (status, reasons) != (logged.status, logged.reasons):
            raise EvidenceError(
                "verdict",
                f"study {logged.id} is logged as {logged.status} {list(logged.reasons)}, "
                f"but its evidence gives {status} {list(reasons)}",
            )
        del self._open[logged.id]
        self.note(logged.id, status=status, reasons=reasons, not_rehashed=judge.not_rehashed)

    def note(self, study_id: str, **facts: object) -> None:
        self.found[study_id] = replace(self.found[study_id], **facts)

    def _take_step(self, entry: Observation | Conclusion) -> _UnfinishedStudy:
        study = self._study(entry.id, entry.version)
        require(entry.step == study.step, f"study {entry.id} skips or repeats a step")
        study.step += 1
        return study

    def _study(self, study_id: str, version: int) -> _UnfinishedStudy:
        require(study_id in self._open, f"study {study_id} is not sealed, or has concluded")
        study = self._open[study_id]
        require(version == study.version, f"study {study_id} changes its format version")
        return study
