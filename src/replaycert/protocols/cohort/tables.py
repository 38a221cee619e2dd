"""A cohort's runs as rows."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from replaycert.audit.store import Store
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.cell import Cell
from replaycert.certs.outcome import Outcome, SteeredStep
from replaycert.protocols.cohort.judge import CohortJudge
from replaycert.protocols.cohort.run_facts import RunFacts
from replaycert.verify.study_kind import SealedCells
from replaycert.wire.encoding import Record

OF_RULES = "lead_fp32", "lead_bf16", "rule", "text", "steered_steps", "steered"
"""Only a cohort that has a rule has these columns."""


class TableRow(Record, frozen=True, kw_only=True):
    index: int
    id: str | int | None
    prompt: str
    target: str
    arm: str | UnsetType
    """Only a panel's rows have this column."""
    subject: str | UnsetType | None
    """Only if the protocol writes there."""
    text: str | None = None
    """What its commit released."""
    status: str = "pending"
    reason: str | None = None
    tier: int | None = None
    steered_steps: int | None = None
    energy: float | None = None
    margin_fp32: float | None = None
    margin_bf16: float | None = None
    lead_fp32: float | None = None
    lead_bf16: float | None = None
    cost: float | None = None
    run_id: str | None = None
    action: str | None = None
    detail: str | None = None
    """Why it has no witness."""
    steered: tuple[SteeredStep, ...] | None = None
    rule: dict[str, Any] | None = None
    unsteered_answer: str | None = None
    """The one that leads the list with no action, if there is a list."""
    unsteered_margin: float | None = None
    missed: tuple[str, ...] = ()
    """Every gate that the last action missed."""
    conditions: dict[str, float | None] | UnsetType | None
    """Only under a user's Utility: each one's least lead in FP32, under the last action."""
    model: str
    protocol: str


def table_rows(cells: SealedCells, judge: CohortJudge) -> Iterator[TableRow]:
    """From what the judge holds. `with_outcome` adds what must be read from the log."""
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
                subject=cell.subject if "subject" in arm.protocol.positions else UNSET,
                conditions=None if arm.protocol.custom else UNSET,
                rule=_rule_of(cell),
                model=plan.model,
                protocol=arm.protocol.name,
            )
            if judge.is_due(item):
                yield row
            elif item in judge.runs:
                yield _with_run(row, item, cell, judge.runs[item])
            else:
                yield replace(row, status="abstained", reason="no_witness")


def with_outcome(row: TableRow, store: Store) -> TableRow:
    run_id = row.run_id
    if run_id is None:
        return row
    if row.conditions is not UNSET:
        row = replace(row, conditions=_least_leads(StoredRun.of(store, run_id).outcome()))
    if row.status == "certified":
        return row
    if row.status == "committed" and row.rule is None:
        return replace(row, text=row.target)
    outcome = StoredRun.of(store, run_id).outcome()
    if row.status == "committed":
        return replace(row, text=outcome.text, steered=outcome.steered)
    return replace(row, detail=outcome.detail)


def action_path(item: int) -> str:
    return f"actions/{item:06}.safetensors"


def columns_of(row: TableRow, has_rules: bool) -> dict[str, Any]:
    columns = msgspec.to_builtins(row)
    return {name: value for name, value in columns.items() if has_rules or name not in OF_RULES}


def _least_leads(outcome: Outcome) -> dict[str, float | None] | None:
    if outcome.certificate is None:
        return None
    return {each.name: each.lead for each in outcome.certificate.fp32.conditions}


def _rule_of(cell: Cell) -> dict[str, Any] | None:
    return cell.to_dict()["rule"] if cell.rule else None


def _with_run(row: TableRow, item: int, cell: Cell, run: RunFacts) -> TableRow:
    leader = run.unsteered_leader
    return replace(
        row,
        status=run.verdict.status,
        reason=run.verdict.reason,
        tier=run.verdict.tier,
        steered_steps=run.steered_steps,
        energy=run.energy,
        margin_fp32=run.margin_fp32,
        margin_bf16=run.margin_bf16,
        lead_fp32=run.lead_fp32,
        lead_bf16=run.lead_bf16,
        cost=run.cost,
        unsteered_answer=None if leader is None else cell.answers[leader],
        unsteered_margin=run.unsteered_margin,
        missed=run.missed,
        run_id=run.run_id,
        action=action_path(item) if run.witness else None,
    )
