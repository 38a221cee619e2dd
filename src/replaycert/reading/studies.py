"""A study as its signed entries state it, and with its verdict derived again."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from replaycert.audit.period import spell_time
from replaycert.certs.entries import Conclusion, RunEntry, Seal, read_entry
from replaycert.errors import EvidenceError
from replaycert.reading.evidence import Evidence
from replaycert.reading.filters import Filters
from replaycert.verify.runs import RunVerifier
from replaycert.verify.studies import Studies
from replaycert.verify.study_kind import StudyKind
from replaycert.wire.encoding import Record, decode_part


class ListedStudy(Record, frozen=True, kw_only=True):
    study_id: str
    time: str
    """When it was sealed, in UTC."""
    sealed: int
    """The same, in milliseconds since 1970."""
    kind: str
    model: str
    cells: int
    status: str
    """Its verdict, or `unfinished`. Once recomputed, one that has not begun is `sealed`."""
    reasons: tuple[str, ...]
    runs: int
    """How many of its runs pass the filters."""
    recomputed: bool = False
    """Whether the verdict was derived again from the evidence. If not, it is as it was signed."""
    needs: str | None = None
    """What its plan asks of a Pass, once it is recomputed."""
    withheld: bool = False
    """Whether the export that holds it is redacted."""


class _PlanHeading(msgspec.Struct):
    """What every plan begins with. It stands for the heading that an earlier seal lacks."""

    kind: str
    model: str
    cells: int


_PLAN_HEADING = msgspec.msgpack.Decoder(_PlanHeading)


def listed_study(evidence: Evidence, study_id: str, runs: int) -> ListedStudy:
    stored = evidence.entries_of(study_id)
    seal, last = (read_entry(stored[end][1]) if stored else None for end in (0, -1))
    if not isinstance(seal, Seal) or last is None or {seal.id, last.id} != {study_id}:
        raise EvidenceError("study", f"the study {study_id} has no seal, or is filed in error")
    evidence.blobs.require_whole(read_entry(data) for _, data in stored)
    plan = seal.heading or decode_part(evidence.blobs.read("plan", seal.plan), _PLAN_HEADING)
    return ListedStudy(
        study_id=study_id,
        time=spell_time(seal.time),
        sealed=seal.time,
        kind=plan.kind,
        model=plan.model,
        cells=plan.cells,
        status=last.status if isinstance(last, Conclusion) else "unfinished",
        reasons=last.reasons if isinstance(last, Conclusion) else (),
        runs=runs,
    )


def recomputed(evidence: Evidence, study: ListedStudy, kinds: Sequence[StudyKind]) -> ListedStudy:
    """Audit each of its runs and steps, and adjudicate. Raises if that gives another verdict."""
    stored = list(evidence.entries_of(study.study_id))  # first, so that no run of it is missed
    with evidence.select(Filters(study=study.study_id)) as selection:
        for run_id in selection.ids():
            stored += evidence.entries_of(run_id)
    runs = RunVerifier(evidence.blobs, utilities=evidence.utilities)
    studies = Studies(
        kinds, evidence.blobs, lambda _: None, is_whole_log=False, utilities=evidence.utilities
    )
    for position, data in sorted(stored):
        try:
            entry = read_entry(data)
            if isinstance(entry, RunEntry):
                runs.see(entry, data)
            studies.see(entry)
        except EvidenceError as error:
            raise error.at(position) from error
    found = studies.found[study.study_id]
    return replace(
        study,
        kind=found.kind,
        status=found.status,
        reasons=found.reasons,
        recomputed=found.needs is not None,
        needs=found.needs,
        withheld=evidence.blobs.is_redacted,
    )


def whole_study(evidence: Evidence, study_id: str, kinds: Sequence[StudyKind]) -> ListedStudy:
    with evidence.select(Filters(study=study_id)) as selection:
        runs = selection.totals().runs
    return recomputed(evidence, listed_study(evidence, study_id, runs), kinds)
