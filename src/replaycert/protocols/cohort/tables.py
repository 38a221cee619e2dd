"""A cohort's runs as rows, in JSON Lines and CSV."""

import csv
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from replaycert.protocols.cohort.judge import CohortJudge
from replaycert.protocols.cohort.run_facts import RunFacts
from replaycert.verify.study_kind import SealedCells
from replaycert.wire.encoding import Record

FORMULA_STARTS = tuple("=+-@\t\r\n")


class TableRow(Record, frozen=True, kw_only=True):
    index: int
    id: str | int | None
    prompt: str
    target: str
    arm: str | UnsetType
    """Only a panel's rows have this column."""
    status: str = "pending"
    reason: str | None = None
    tier: int | None = None
    energy: float | None = None
    margin_fp32: float | None = None
    margin_bf16: float | None = None
    cost: float | None = None
    run_id: str | None = None
    action: str | None = None


def table_rows(cells: SealedCells, judge: CohortJudge) -> Iterator[TableRow]:
    plan = judge.plan
    for arm_index, arm in enumerate(plan.arms):
        for index, cell in enumerate(cells):
            item = arm_index * plan.cells + index
            row = TableRow(
                index=index,
                id=cell.id,
                prompt=cell.prompt_text,
                target=cell.stripped_target,
                arm=arm.name if plan.panel else UNSET,
            )
            if judge.is_due(item):
                yield row
            elif item in judge.runs:
                yield _with_run(row, item, judge.runs[item])
            else:
                yield replace(row, status="abstained", reason="no_witness")


def action_path(item: int) -> str:
    return f"actions/{item:06}.safetensors"


def write_jsonl(path: Path, rows: Iterable[TableRow]) -> None:
    with path.open("w", encoding="utf-8") as file:
        for row in rows:
            file.write(json.dumps(msgspec.to_builtins(row), ensure_ascii=False) + "\n")


def write_csv(path: Path, rows: Iterable[TableRow]) -> None:
    # Without the byte-order mark, Excel takes UTF-8 for the local code page.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = None
        for row in rows:
            columns = msgspec.to_builtins(row)
            if writer is None:
                writer = csv.DictWriter(file, list(columns))
                writer.writeheader()
            writer.writerow({name: _inert(value) for name, value in columns.items()})


def _inert(value: object) -> object:
    """A spreadsheet shows text that follows an apostrophe, and does not run it."""
    could_run = isinstance(value, str) and value.lstrip(" ").startswith(FORMULA_STARTS)
    return f"'{value}" if could_run else value


def _with_run(row: TableRow, item: int, run: RunFacts) -> TableRow:
    return replace(
        row,
        status=run.verdict.status,
        reason=run.verdict.reason,
        tier=run.verdict.tier,
        energy=run.energy,
        margin_fp32=run.margin_fp32,
        margin_bf16=run.margin_bf16,
        cost=run.cost,
        run_id=run.run_id,
        action=action_path(item) if run.witness else None,
    )
