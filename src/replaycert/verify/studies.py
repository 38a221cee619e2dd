"""Whether each study ran what it sealed, and whether its conclusion follows from its runs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from replaycert.audit.run import Blobs, Run
from replaycert.certs.cell import Cell
from replaycert.certs.encoding import decode, digest, encode
from replaycert.certs.entries import Conclusion, Decision, Entry, Observation, Progress, Seal, Start
from replaycert.certs.protocol import Protocol
from replaycert.errors import EvidenceError
from replaycert.verdicts.cohort import adjudicate, not_rehashed
from replaycert.verdicts.explain import ExplainPlan
from replaycert.verdicts.findings import Finding, finding
from replaycert.verdicts.kinds import PLAN, AnyPlan
from replaycert.verdicts.p3c.exposure import Exposure
from replaycert.verdicts.p3c.stages import P3CPlan
from replaycert.verdicts.plan import INPUTS, OBSERVED, Observed, Plan, Step
from replaycert.verdicts.procedure import Course, Procedural
from replaycert.verify.report import StudyFound


@dataclass(slots=True)
class _Open:
    plan: AnyPlan
    cells: list[bytes] | None
    """Their digests, unless they are withheld."""
    course: Course | None
    step: int = 1
    running: set[int] = field(default_factory=set)
    findings: dict[int, Finding] = field(default_factory=dict)
    observed: list[Observed] = field(default_factory=list)


class Studies:
    """Takes a whole log's entries in order, each run entry after `Runs` has accepted it."""

    def __init__(
        self,
        blobs: Blobs,
        is_withheld: Callable[[bytes], bool],
        require_protocol: Callable[[Protocol], None],
    ) -> None:
        self._require_protocol = require_protocol
        self.found: dict[str, StudyFound] = {}
        self.has_steps = False
        self._blobs, self._is_withheld = blobs, is_withheld
        self._inputs: set[bytes] = set()
        self._exposure = Exposure()
        self._witnesses: set[bytes] = set()
        self._open: dict[str, _Open] = {}
        self._runs: dict[str, tuple[_Open, int, bool, list[Entry]]] = {}

    def see(self, entry: Entry) -> None:
        if isinstance(entry, Decision) and entry.verdict.action:
            self._witnesses.add(entry.id.encode() + entry.verdict.action)
        match entry:
            case Seal():
                self._seal(entry)
            case Observation():
                self._observe(entry, self._take_step(entry))
            case Conclusion():
                self._conclude(entry, self._take_step(entry))
            case Start():
                self._start(entry)
            case _ if entry.id in self._runs:
                study, item, commits, entries = self._runs[entry.id]
                entries.append(entry)
                if not isinstance(entry, Progress) and (
                    ended := finding(Run(entries, self._blobs), commits)
                ):
                    study.findings[item] = ended
                    study.running.remove(item)
                    del self._runs[entry.id]

    def _seal(self, seal: Seal) -> None:
        _require(seal.id not in self.found and seal.step == 0, f"study {seal.id} is sealed twice")
        plan = decode(self._blobs.read("plan", seal.plan), PLAN)
        protocol = (
            plan.arms[0].protocol if isinstance(plan, Plan) else getattr(plan, "protocol", None)
        )
        if protocol:
            self._require_protocol(protocol)
        for name in seal.inputs:  # each is freshly salted, and a repeat would multiply our work
            _require(name not in self._inputs, "its inputs have been sealed before")
            self._inputs.add(name)
        is_withheld = any([self._is_withheld(name) for name in seal.inputs])  # noqa: C419 (all)
        cells = None if is_withheld else self._cells(seal, plan)
        named = protocol.name if protocol else None
        found = StudyFound(seal.id, "", plan.model, named, plan.cells, plan.needs)
        if isinstance(plan, Plan):
            digests = None if cells is None else [digest("inputs", encode(c)) for c in cells]
            self._open[seal.id] = _Open(plan, digests, None)
            self.found[seal.id] = replace(found, kind=plan.panel or "cohort", skipped=plan.skipped)
        else:
            self._check_subject(seal.id, plan, None if cells is None else list(cells))
            self._open[seal.id] = _Open(plan, None, Course(plan))
            self.found[seal.id] = replace(found, kind=plan.kind)

    def _check_subject(self, study_id: str, plan: Procedural, cells: list[Cell] | None) -> None:
        _require(cells is None or plan.fits(cells), "its cells are not as its plan says")
        if isinstance(plan, P3CPlan) and cells:
            self._exposure.add(study_id, plan, cells)
        if isinstance(plan, ExplainPlan):
            witness = plan.run_id.encode() + digest("action", plan.action)
            _require(
                witness in self._witnesses, "it explains an action that its run did not certify"
            )

    def _cells(self, seal: Seal, plan: AnyPlan) -> Iterator[Cell]:
        count = 0
        for name in seal.inputs:
            part = decode(self._blobs.read("inputs", name), INPUTS).cells
            count += len(part)
            _require(count <= plan.cells, "the seal holds more cells than its plan")
            yield from part
        _require(count == plan.cells, "the seal holds fewer cells than its plan")

    def _observe(self, entry: Observation, study: _Open) -> None:
        observed = decode(self._blobs.read("observation", entry.record), OBSERVED)
        if study.course:
            study.course.see(observed)
            breach = isinstance(observed, Step) and self._exposure.see(entry.id, observed)
            _require(not breach, str(breach))
            self.has_steps = True
            self._note(entry.id, status="unfinished")
        else:
            _require(not isinstance(observed, Step), "a cohort has runs, and no steps")
            study.observed.append(observed)

    def _start(self, start: Start) -> None:
        if (attempt := start.attempt) is None:
            return
        study, item = self._study(attempt.study), attempt.item
        if not isinstance(plan := study.plan, Plan):
            raise EvidenceError("study", f"a {plan.kind} study has steps, and no runs")
        _require(item < plan.items, f"the plan has no item {item}")
        earlier = study.findings.get(item)
        is_free = item not in study.running and (earlier is None or earlier.may_be_retried)
        _require(is_free, f"item {item} is run again, though no crash cut it off")
        _require(attempt.number == (earlier.attempt + 1 if earlier else 0), "an attempt is skipped")
        arm, cell = divmod(item, plan.cells)
        _require(start.terms.protocol == plan.arms[arm].protocol, "it is not the sealed protocol")
        _require(start.terms.model.name == plan.model, "it is not the sealed model")
        if study.cells and not self._is_withheld(start.terms.subject):
            run_cell = digest("inputs", encode(self._blobs.subject(start.terms.subject).cell))
            _require(run_cell == study.cells[cell], "it is not the sealed cell")
        study.running.add(item)
        self._runs[start.id] = study, item, plan.commits, [start]
        retried = self.found[attempt.study].retried + bool(earlier)
        self._note(attempt.study, status="unfinished", retried=retried)

    def _conclude(self, logged: Conclusion, study: _Open) -> None:
        status, reasons, unchecked = _ruling(study)
        if (status, reasons) != (logged.status, logged.reasons):
            raise EvidenceError(
                "verdict",
                f"study {logged.id} is logged as {logged.status} {list(logged.reasons)}, "
                f"but its evidence gives {status} {list(reasons)}",
            )
        del self._open[logged.id]
        self._note(logged.id, status=status, reasons=reasons, not_rehashed=unchecked)

    def _note(self, study_id: str, **facts: object) -> None:
        self.found[study_id] = replace(self.found[study_id], **facts)

    def _take_step(self, entry: Observation | Conclusion) -> _Open:
        study = self._study(entry.id)
        _require(entry.step == study.step, f"study {entry.id} skips or repeats a step")
        study.step += 1
        return study

    def _study(self, study_id: str) -> _Open:
        _require(study_id in self._open, f"study {study_id} is not sealed, or has concluded")
        return self._open[study_id]


def _ruling(study: _Open) -> tuple[str, tuple[str, ...], int]:
    """The status, its reasons, and how many runs or steps no rehash of the weights followed."""
    if isinstance(study.plan, Plan):
        status, reasons, *_ = adjudicate(study.plan, study.findings, study.observed)
        return status, reasons, not_rehashed(study.findings, study.observed)
    if study.course and study.course.result:
        return *study.course.result, study.course.not_rehashed
    return "unfinished", (), 0


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise EvidenceError("study", otherwise)
