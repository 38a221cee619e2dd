"""The rows that a cohort's page shows, with the steered tokens of each reply set apart."""

import heapq
from itertools import islice
from typing import NamedTuple

from replaycert.protocols.cohort.judge import CohortJudge
from replaycert.protocols.cohort.plan import CohortPlan
from replaycert.protocols.cohort.tables import TableRow, table_rows, with_outcome
from replaycert.protocols.frame.sealed_study import SealedStudy
from replaycert.report.page import ROWS_ON_THE_PAGE
from replaycert.report.tables import as_json
from replaycert.verify.study_kind import SealedCells


class ReplyPart(NamedTuple):
    """A part of a reply. A steered token that is no part of the text has an empty one."""

    text: str
    instead: str | None = None
    """If it was steered, what the model would have said there."""


class PageRow(NamedTuple):
    cell: TableRow
    rule: str | None
    reply: list[ReplyPart]


def page_rows(study: SealedStudy[CohortPlan], judge: CohortJudge) -> list[PageRow]:
    """Of the first arm. Those without a witness come first."""
    rows = islice(table_rows(study.cells, judge), judge.plan.cells)
    chosen = heapq.nsmallest(ROWS_ON_THE_PAGE, rows, key=lambda row: row.action is not None)
    shown = [with_outcome(row, study.store) for row in chosen]
    return [PageRow(row, as_json(row.rule) if row.rule else None, _spans(row)) for row in shown]


def shared_rule(cells: SealedCells) -> str | None:
    """The rule as JSON, if every cell has the same one."""
    remaining = iter(cells)
    first = next(remaining)
    if first.rule is None or any(cell.rule != first.rule for cell in remaining):
        return None
    return as_json(first.to_dict()["rule"])


def _spans(row: TableRow) -> list[ReplyPart]:
    text, shown = row.text or "", 0
    spans = []
    for step in row.steered or ():
        spans += [
            ReplyPart(text[shown : step.start]),
            ReplyPart(text[step.start : step.end], step.instead),
        ]
        shown = step.end
    return [*spans, ReplyPart(text[shown:])]
