"""One target's narrowest lead in FP32, under any action and with any updates frozen."""

from collections.abc import Sequence

import numpy as np

from replaycert.abi.action import Array
from replaycert.certs.cell import Cell
from replaycert.certs.custom_conditions import conditions_of
from replaycert.certs.utility import Observed
from replaycert.engine.leads import token_lead
from replaycert.engine.rows import Floats, Write
from replaycert.lazy import cached_property
from replaycert.protocols.explain.plan import ExplainPlan
from replaycert.protocols.frame.audited_model import AuditedModel
from replaycert.protocols.methods.attribution_wire import Updates
from replaycert.protocols.methods.prompt_batch import (
    PromptBatch,
    Trace,
    Variant,
    replaced,
    update_site,
)


class TargetLeads:
    """Each action is [phase, port, hidden]."""

    def __init__(self, model: AuditedModel, plan: ExplainPlan, cell: Cell) -> None:
        self._updates = plan.updates
        self._abi = model.source.abi(plan.protocol)
        self._subject = model.subject(cell)
        self._utility = self._subject.utility(plan.protocol)
        state = model.state(self._subject, plan.protocol)
        tree = state.tree(self._subject.candidate_ids)
        to_first_write = state.prompt_ids[: len(state.prompt_ids) - len(tree.lead_in)]
        self._batch = PromptBatch(model, "fp32", [to_first_write])
        self._bare = Variant(0, tree)

    def under(self, actions: Sequence[Floats | None]) -> list[float]:
        """None stands for the bare prompt."""
        return self._leads([[] if action is None else self._writes(action) for action in actions])

    def frozen(self, action: Floats, sets: Sequence[Updates]) -> list[float]:
        sites = {name: update_site(name) for name in self._updates}
        [bare] = self._batch.run([self._bare], list(sites.values()))
        held = {name: replaced(site, bare.captured[site]) for name, site in sites.items()}
        steering = self._writes(action)
        return self._leads([steering + [held[name] for name in updates] for updates in sets])

    def _writes(self, action: Floats) -> list[Write]:
        return self._bare.tree.writes(action, self._abi)

    def _leads(self, write_sets: Sequence[Sequence[Write]]) -> list[float]:
        variants = [self._bare._replace(writes=writes) for writes in write_sets]
        return [self._narrowest_lead(trace) for trace in self._batch.run(variants)]

    def _narrowest_lead(self, trace: Trace) -> float:
        """Over the Utility's conditions, but for the effect and the answer's ending.

        A user's own count from their thresholds.
        """
        tree, target_ids = self._bare.tree, self._subject.target_ids
        steps = []
        if self._utility.decodes:
            for row, token in zip(tree.path(target_ids), target_ids, strict=True):
                steps.append(token_lead(trace.logits[row], token).size)
        scores, shape = trace.scores(tree), self._utility.shape
        observed = Observed(scores, scores, shape.target, np.array(steps), judges_effect=False)
        leads = [condition.values for condition in self._utility.conditions(observed)]
        custom = conditions_of(self._utility.protocol, shape)
        if custom:
            leads += [each.values - each.threshold for each in custom.at(scores, self._unsteered)]
        return float(np.concatenate(leads).min())

    @cached_property
    def _unsteered(self) -> Array:
        [bare] = self._batch.run([self._bare])
        return bare.scores(self._bare.tree)
