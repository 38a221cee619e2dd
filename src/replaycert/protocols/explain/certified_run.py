"""Finding the run to explain. This needs no torch, so a wrong id fails at once."""

from contextlib import closing
from typing import NamedTuple

from replaycert.abi.action import Action
from replaycert.audit.store import Store
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.cell import Cell
from replaycert.certs.terms import Terms
from replaycert.defaults import AnyPath, store_path
from replaycert.errors import BadInput
from replaycert.wire.v1 import Ids


class CertifiedRun(NamedTuple):
    id: str
    terms: Terms
    cell: Cell
    witness: Action
    target_ids: Ids


def find_certified_run(run_id: str, store: AnyPath | None) -> CertifiedRun:
    with closing(Store(store_path(store))) as opened:
        run = StoredRun.find(opened, run_id)
        if run.terms.rule:
            raise BadInput(
                "the run has a rule, and `explain` takes only a run with a target. "
                "Its outcome lists the steered steps, and what the model would have said at each"
            )
        verdict = run.verdict
        if verdict is None or verdict.action is None:
            status = verdict.status if verdict else "open"
            raise BadInput(f"the run is {status}, so it has no certified action to explain")
        found = CertifiedRun(
            run.id, run.terms, run.subject.cell, run.last_action, run.subject.target_ids
        )
    if found.witness.is_zero:
        raise BadInput("the run needed no steering, so there is no action to explain")
    return found
