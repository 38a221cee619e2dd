"""A study's runs as rows, in JSON Lines and CSV."""

import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from replaycert.certs.cell import Cell
from replaycert.protocols.cohort.adjudication import Findings, is_due
from replaycert.protocols.cohort.plan import Plan
from replaycert.protocols.cohort.run_facts import RunFacts
from replaycert.protocols.lifecycle.sealed_study import SealedStudy

FORMULA_STARTS = tuple("=+-@\t\r\n")

TableRow = dict[str, Any]


def table_rows(study: SealedStudy[Plan], findings: Findings) -> Iterator[TableRow]:
    plan = study.plan
    for arm_index, arm in enumerate(plan.arms):
        for index, cell in enumerate(study.cells()):
            item = arm_index * plan.cells + index
            is_pending = is_due(plan, findings, item)
            found = None if is_pending else findings.get(item)
            row = _cell_columns(index, cell) | ({"arm": arm.name} if plan.panel else {})
            status = "pending" if is_pending else "abstained"
            yield row | _run_columns(found, status, action_path(item))


def action_path(item: int) -> str:
    return f"actions/{item:06}.safetensors"


def write_jsonl(path: Path, rows: Iterator[TableRow]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write_csv(path: Path, rows: Iterator[TableRow]) -> None:
    # Without the byte-order mark, Excel takes UTF-8 for the local code page.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        for number, row in enumerate(rows):
            if number == 0:
                writer.writerow(row)
            writer.writerow(map(_inert, row.values()))


def _inert(value: object) -> object:
    """A spreadsheet shows text that follows an apostrophe, and does not run it."""
    could_run = isinstance(value, str) and value.lstrip(" ").startswith(FORMULA_STARTS)
    return f"'{value}" if could_run else value


def _cell_columns(index: int, cell: Cell) -> TableRow:
    return {
        "index": index,
        "id": cell.id,
        "prompt": cell.prompt_text,
        "target": cell.target.strip(),
    }


def _run_columns(found: RunFacts | None, otherwise: str, action: str) -> TableRow:
    verdict = found and found.verdict
    no_run = "no_witness" if otherwise == "abstained" else None
    return {
        "status": verdict.status if verdict else otherwise,
        "reason": verdict.reason if verdict else no_run,
        "tier": verdict and verdict.tier,
        "energy": found and found.energy,
        "margin_fp32": found and found.margins[0],
        "margin_bf16": found and found.margins[1],
        "cost": found and found.cost,
        "run_id": found and found.run_id,
        "action": action if verdict and verdict.action else None,
    }
