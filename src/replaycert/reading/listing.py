"""The runs and studies that pass the filters, with their totals."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from replaycert.audit.run_index import RunRow
from replaycert.certs.json_values import to_json_values
from replaycert.errors import EvidenceError
from replaycert.reading.assurance import Assurance, assurance_of
from replaycert.reading.audited_run import AuditedRun, ListedRun
from replaycert.reading.evidence import Evidence
from replaycert.reading.filters import Filters
from replaycert.reading.selection import Selection, Totals
from replaycert.reading.studies import ListedStudy, listed_study
from replaycert.wire.encoding import Record


class Unverified(Record, frozen=True):
    """A run or a study that failed a check. Nothing else of it is shown."""

    id: str
    check: str
    error: str


class RunList(Record, frozen=True, kw_only=True):
    runs: tuple[ListedRun, ...]
    studies: tuple[ListedStudy, ...]
    unverified: tuple[Unverified, ...]
    totals: Totals
    """Of all the runs that pass the filters, listed or not."""
    next: int | None
    """If there are older runs, the `before` that lists them."""
    verified: Assurance

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = to_json_values(self)
        return document


class Auditor:
    """Audits what a selection finds. One failure is noted, and hides nothing else."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self.unverified: dict[str, Unverified] = {}

    def runs(self, rows: Iterable[RunRow]) -> Iterator[AuditedRun]:
        for row in rows:
            with self.noting(row.id):
                yield AuditedRun(self._evidence, row.id, row)

    def note_damage(self, selection: Selection) -> None:
        """A lost or damaged blob is named, though its run is counted and not shown."""
        for run_id, damage in self._evidence.damaged.items():
            self.unverified[run_id] = Unverified(run_id, damage.check, str(damage))
        for row in selection.unmeasured():
            with self.noting(row.id):
                AuditedRun(self._evidence, row.id, row)

    def studies(self, filters: Filters, selection: Selection) -> list[ListedStudy]:
        """Those sealed in the period, or with runs in the selection, oldest first."""
        if filters.token_id or (filters.is_about_runs and filters.study is None):
            return []
        named = [each for each in self._evidence.studies() if each.startswith(filters.study or "")]
        runs = selection.by_study() if named else {}
        found = []
        for study_id in named:
            with self.noting(study_id):
                found.append(listed_study(self._evidence, study_id, runs.get(study_id, 0)))
        kept = [study for study in found if study.runs or filters.period.holds(study.sealed)]
        return sorted(kept, key=lambda study: study.sealed)

    @contextmanager
    def noting(self, name: str) -> Iterator[None]:
        try:
            yield
        except EvidenceError as error:
            self.unverified[name] = Unverified(name, error.check, str(error))


def list_runs(
    evidence: Evidence,
    filters: Filters,
    limit: int | None = None,
    before: int | None = None,
    hardest: bool = False,
) -> RunList:
    """The newest `limit` runs before a position, newest first; or those of the most energy.

    Only the first page, which has no `before`, lists the studies.
    """
    auditor, following = Auditor(evidence), None
    with evidence.select(filters) as selection:
        rows = selection.hardest(limit) if hardest else selection.newest(limit, before)
        if rows and not hardest and selection.newest(1, rows[-1].position):
            following = rows[-1].position
        totals = selection.totals()
        auditor.note_damage(selection)
        studies = auditor.studies(filters, selection) if before is None else []
    runs = tuple(run.listed() for run in auditor.runs(rows))
    return RunList(
        runs=runs,
        studies=tuple(studies),
        unverified=tuple(auditor.unverified.values()),
        totals=totals,
        next=following,
        verified=assurance_of(
            evidence,
            runs=len(runs),
            counted=totals.runs,
            is_withheld=evidence.blobs.is_redacted,
            erased=len([run for run in runs if run.erased]),
            studies=len(studies),
        ),
    )
