"""Whether each study ran what it sealed, and whether its conclusion follows from its runs."""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from replaycert.audit.run import Blobs, Run
from replaycert.certs.encoding import decode, digest, encode
from replaycert.certs.entries import Conclusion, Entry, Observation, Progress, Seal, Start
from replaycert.certs.protocol import Protocol
from replaycert.errors import EvidenceError
from replaycert.verdicts.cohort import adjudicate, not_rehashed
from replaycert.verdicts.findings import Finding, finding
from replaycert.verdicts.plan import INPUTS, OBSERVED, PLAN, Observed, Plan
from replaycert.verify.report import StudyFound


@dataclass(slots=True)
class _Open:
    plan: Plan
    cells: list[bytes] | None
    """Their digests, unless they are withheld."""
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
        self._blobs, self._is_withheld = blobs, is_withheld
        self._inputs: set[bytes] = set()
        self._open: dict[str, _Open] = {}
        self._runs: dict[str, tuple[_Open, int, list[Entry]]] = {}

    def see(self, entry: Entry) -> None:
        match entry:
            case Seal():
                self._seal(entry)
            case Observation():
                observed = decode(self._blobs.read("observation", entry.record), OBSERVED)
                self._take_step(entry).observed.append(observed)
            case Conclusion():
                self._conclude(entry, self._take_step(entry))
            case Start():
                self._start(entry)
            case _ if entry.id in self._runs:
                study, item, entries = self._runs[entry.id]
                entries.append(entry)
                if not isinstance(entry, Progress) and (
                    ended := finding(Run(entries, self._blobs), study.plan.commits)
                ):
                    study.findings[item] = ended
                    study.running.remove(item)
                    del self._runs[entry.id]

    def _seal(self, seal: Seal) -> None:
        _require(seal.id not in self.found and seal.step == 0, f"study {seal.id} is sealed twice")
        plan = decode(self._blobs.read("plan", seal.plan), PLAN)
        self._require_protocol(protocol := plan.arms[0].protocol)
        for name in seal.inputs:  # each is freshly salted, and a repeat would multiply our work
            _require(name not in self._inputs, "its inputs have been sealed before")
            self._inputs.add(name)
        cells: list[bytes] | None = None
        if not any([self._is_withheld(name) for name in seal.inputs]):  # noqa: C419 (each is checked)
            cells = []
            for name in seal.inputs:
                part = decode(self._blobs.read("inputs", name), INPUTS)
                cells += (digest("inputs", encode(cell)) for cell in part.cells)
                _require(len(cells) <= plan.cells, "the seal holds more cells than its plan")
            _require(len(cells) == plan.cells, "the seal holds fewer cells than its plan")
        self._open[seal.id] = _Open(plan, cells)
        self.found[seal.id] = StudyFound(
            seal.id,
            plan.panel or "cohort",
            plan.model,
            protocol.name,
            plan.cells,
            plan.skipped,
            plan.criteria,
        )

    def _start(self, start: Start) -> None:
        if (attempt := start.attempt) is None:
            return
        study, item = self._study(attempt.study), attempt.item
        _require(item < study.plan.items, f"the plan has no item {item}")
        earlier = study.findings.get(item)
        is_free = item not in study.running and (earlier is None or earlier.may_be_retried)
        _require(is_free, f"item {item} is run again, though no crash cut it off")
        _require(attempt.number == (earlier.attempt + 1 if earlier else 0), "an attempt is skipped")
        arm, cell = divmod(item, study.plan.cells)
        _require(
            start.terms.protocol == study.plan.arms[arm].protocol, "it is not the sealed protocol"
        )
        _require(start.terms.model.name == study.plan.model, "it is not the sealed model")
        if study.cells and not self._is_withheld(start.terms.subject):
            run_cell = digest("inputs", encode(self._blobs.subject(start.terms.subject).cell))
            _require(run_cell == study.cells[cell], "it is not the sealed cell")
        study.running.add(item)
        self._runs[start.id] = study, item, [start]
        retried = self.found[attempt.study].retried + bool(earlier)
        self._note(attempt.study, status="unfinished", retried=retried)

    def _conclude(self, logged: Conclusion, study: _Open) -> None:
        status, reasons, *_ = adjudicate(study.plan, study.findings, study.observed)
        if (status, reasons) != (logged.status, logged.reasons):
            raise EvidenceError(
                "verdict",
                f"study {logged.id} is logged as {logged.status} {list(logged.reasons)}, "
                f"but its evidence gives {status} {list(reasons)}",
            )
        del self._open[logged.id]
        unchecked = not_rehashed(study.findings, study.observed)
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


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise EvidenceError("study", otherwise)
