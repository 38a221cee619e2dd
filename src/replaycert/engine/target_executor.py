"""The executor of a run with a target."""

from collections.abc import Sequence

from replaycert.abi.action import Action
from replaycert.audit.run_audit import Certified
from replaycert.engine.executor import Executor, Steps
from replaycert.engine.probe import Finder, Probe
from replaycert.engine.replay import Replayed, replay_target, replayed_tree
from replaycert.engine.state import Baseline
from replaycert.engine.tree import Tree


class TargetExecutor(Executor):
    def _search(self, finders: Sequence[Finder], first_proposal: Action | None) -> Steps:
        if self.protocol.accept_unsteered and self._may_pass_unsteered():
            yield self._try("unsteered", Action.zero(self.state.abi))
        if self._goes_on and first_proposal is not None:
            yield self._try("offered", first_proposal)
        for tier, finder in enumerate(finders, start=1):
            if self._goes_on:
                yield from self._run_tier(tier, finder, Probe(self.audit.terms, tier))

    def _replay(self, action: Action) -> Replayed:
        return replay_target(self.state, self.subject, self.protocol, action)

    def _repeat(self, witness: Action, certified: Certified) -> Replayed:
        return replay_target(self.state, self.subject, self.protocol, witness, is_final=True)

    def _baseline(self) -> Baseline:
        return self.state.baselines(self._tree)["fp32"]

    @property
    def _tree(self) -> Tree:
        return replayed_tree(self.state, self.subject, self.audit.terms.utility)

    def _may_pass_unsteered(self) -> bool:
        baseline, target = self._baseline(), self.subject.target_ids
        greedy = tuple(baseline.greedy[row] for row in self._tree.path(target))
        return self.audit.terms.utility.may_pass_unsteered(baseline.scores, greedy == target)
