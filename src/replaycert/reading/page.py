"""The page that `log report` writes."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from replaycert.audit.entry_range import completeness_in_words
from replaycert.audit.period import moment
from replaycert.audit.private_file import write_private
from replaycert.errors import BadInput
from replaycert.file_access import read_head, trying_to
from replaycert.reading.assurance import assurance_of
from replaycert.reading.audited_run import AuditedRun
from replaycert.reading.bounded_text import LINE_CHARACTERS, TURN_CHARACTERS, clipped, visible
from replaycert.reading.evidence import Evidence
from replaycert.reading.filters import Filters
from replaycert.reading.history import history_of, minute_of
from replaycert.reading.listing import Auditor, Unverified
from replaycert.reading.run_card import MOST_TURNS, Card, card_of
from replaycert.reading.selection import RunGroup, Totals
from replaycert.reading.studies import ListedStudy, recomputed
from replaycert.reading.timeline import KINDS, timeline_of
from replaycert.reading.wording import STATUSES, demands_of
from replaycert.report.page import render
from replaycert.rules.policy import Policy
from replaycert.verify.study_kind import StudyKind

TITLE = b"<title>What was steered"
HEAD_BYTES = 512
"""An earlier page has its title within so many."""
HARDEST = 20
MOST_GROUPS = 20
MOST_STUDIES = 50
MOST_CELLS_RECOMPUTED = 1000
"""A larger study is shown with the verdict that was signed, so that the page comes quickly."""


class Page(NamedTuple):
    html: str
    totals: Totals
    shown: int
    """How many runs it shows in full."""
    unverified: tuple[Unverified, ...]


class PolicyRow(NamedTuple):
    name: str | None
    """None for the runs that no policy binds."""
    digest: str
    demands: list[str]
    """Empty if they are withheld."""
    texts: list[tuple[str, str]]
    """The operator's own, each after what it is for."""
    group: RunGroup


def make_page(evidence: Evidence, filters: Filters, kinds: Sequence[StudyKind], limit: int) -> Page:
    """It shows the runs pushed hardest, and the newest `limit` runs."""
    auditor = Auditor(evidence)
    with evidence.select(filters) as selection:
        totals = selection.totals()
        auditor.note_damage(selection)
        timeline = timeline_of(selection, totals)
        hardest, newest = selection.hardest(HARDEST), selection.newest(limit)
        policies, models = selection.by_policy(), selection.by_model()
        studies = auditor.studies(filters, selection)
    rows = {row.id: row for row in (*hardest, *newest)}
    cards: dict[str, Card] = {}
    known: dict[str | None, Policy] = {}  # by digest, in case a group's newest run was erased
    for run in auditor.runs(rows.values()):
        cards[run.row.id] = card_of(run)
        if run.policy:
            known[run.row.policy_digest] = run.policy
    erased = len([card for card in cards.values() if card.is_erased])
    shown_studies = _recomputed(evidence, auditor, studies[-MOST_STUDIES:], kinds)
    policy_rows = [_policy_row(run, group, known) for run, group in _vouched_for(auditor, policies)]
    model_rows = [(run.row, group) for run, group in _vouched_for(auditor, models)]
    history = history_of(evidence, auditor)
    coverage = evidence.log.coverage
    is_withheld = evidence.blobs.is_redacted
    unverified = tuple(auditor.unverified.values())
    html = render(
        "log.html",
        conditions=filters.in_words(),
        span=_span(totals),
        exported_period=evidence.log.period,
        is_complete=coverage is not None and coverage.complete == "proved",
        completeness=coverage and completeness_in_words(coverage.complete, coverage.latest),
        key=evidence.log.checkpoint.signer(evidence.log.key),
        handovers=evidence.log.checkpoint.handovers,
        history=history,
        minute_of=minute_of,
        totals=totals,
        status_words=STATUSES,
        timeline=timeline,
        kinds=KINDS,
        policies=policy_rows,
        more_policies=len(policies[MOST_GROUPS:]),
        models=model_rows,
        more_models=len(models[MOST_GROUPS:]),
        studies=shown_studies,
        more_studies=len(studies[:-MOST_STUDIES]),
        hardest=[cards[row.id] for row in hardest if row.id in cards],
        newest=[cards[row.id] for row in newest if row.id in cards],
        is_withheld=is_withheld,
        unverified=unverified,
        assurance=assurance_of(
            evidence,
            runs=len(cards),
            counted=totals.runs,
            is_withheld=is_withheld,
            erased=erased,
            studies=len(shown_studies),
            recomputed=len([study for study in shown_studies if study.recomputed]),
        ),
        shown=len(cards),
        erased=erased,
        needs_text=filters.needs_text,
        full_bar=max((card.energy or 0 for card in cards.values()), default=0),
        has_given_key=evidence.has_given_key,
        extent=evidence.log.extent,
        most_turns=MOST_TURNS,
        turn_characters=TURN_CHARACTERS,
        clipped=clipped,
        visible=visible,
    )
    return Page(html, totals, len(cards), unverified)


def write_page(page: Page, path: Path) -> None:
    """It replaces an earlier page, and no other file."""
    with trying_to("write", path):
        if path.is_file():
            head = read_head(path, HEAD_BYTES)
            if head and TITLE not in head:
                raise BadInput(
                    f"{path} exists and is not a page of `log report`. Name another file with --out"
                )
        path.parent.mkdir(parents=True, exist_ok=True)
        write_private(path, page.html.encode())


def _span(totals: Totals) -> str:
    if totals.first is None or totals.last is None:
        return ""
    first, last = moment(totals.first), moment(totals.last)
    if first.date() == last.date():
        return f"{first:%Y-%m-%d}, {first:%H:%M} to {last:%H:%M} UTC"
    return f"{first:%Y-%m-%d %H:%M} to {last:%Y-%m-%d %H:%M} UTC"


def _recomputed(
    evidence: Evidence, auditor: Auditor, studies: list[ListedStudy], kinds: Sequence[StudyKind]
) -> list[ListedStudy]:
    shown = []
    for study in studies:
        with auditor.noting(study.study_id):
            is_small = study.cells <= MOST_CELLS_RECOMPUTED
            shown.append(recomputed(evidence, study, kinds) if is_small else study)
    return shown


def _vouched_for(auditor: Auditor, groups: list[RunGroup]) -> list[tuple[AuditedRun, RunGroup]]:
    """Each group is described from one of its runs, so that no name rests on the index."""
    return [(run, group) for group in groups[:MOST_GROUPS] for run in auditor.runs([group.newest])]


def _policy_row(run: AuditedRun, group: RunGroup, known: dict[str | None, Policy]) -> PolicyRow:
    policy = run.policy or known.get(run.row.policy_digest)
    demands = demands_of(policy.rule) if policy else []
    return PolicyRow(
        name=run.row.policy,
        digest=(run.row.policy_digest or "")[:16],
        demands=[clipped(demand, LINE_CHARACTERS) for demand in demands],
        texts=_texts_of(policy) if policy else [],
        group=group,
    )


def _texts_of(policy: Policy) -> list[tuple[str, str]]:
    texts = {"System prompt": policy.system, "Appended": policy.append, "Fallback": policy.fallback}
    given = [(name, text) for name, text in texts.items() if text]
    for topic in policy.topics:
        given.append((f'Topic "{topic.name}"', policy.fallback_for(topic.name) or ""))
    return [(visible(name), clipped(text, TURN_CHARACTERS)) for name, text in given]
