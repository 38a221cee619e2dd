"""A paired state: the prompt's snapshot in each precision, and what follows from it alone."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from replaycert.abi.abi import Abi
from replaycert.certs.protocol import PRECISIONS, Precision
from replaycert.engine.forward import Branching, Pass, Past, Site, Write, forward
from replaycert.engine.model_pair import ModelPair
from replaycert.engine.snapshots import Snapshots
from replaycert.engine.tree import Tree
from replaycert.wire.v1 import Ids

LISTS_KEPT = 64


class Baseline(NamedTuple):
    """A list of candidates with no ports."""

    scores: tuple[float, ...]
    greedy: list[int]
    """The best token after each row of the tree."""
    zero_differences: int
    largest_logit: float


class State(Snapshots):
    """A snapshot holds the prompt up to its last token, which is left for phase 0 to write."""

    def __init__(self, pair: ModelPair, prompt_ids: Ids, abi: Abi) -> None:
        super().__init__(pair)
        self.prompt_ids = prompt_ids
        self.abi = abi
        self.snapshots: dict[Precision, Past] = {}
        self._baselines: dict[tuple[Ids, ...], dict[Precision, Baseline]] = {}

    def pasts(self) -> Iterable[Past]:
        return self.snapshots.values()

    def prepare(self) -> None:
        """Make the snapshots, the first time."""
        if not self.is_sealed:
            self.note_tampering()
            self.snapshots = {precision: self._prefill(precision) for precision in PRECISIONS}
            self.seal()

    def tree(self, candidates: tuple[Ids, ...]) -> Tree:
        return Tree(self.prompt_ids[-1], candidates)

    def run(
        self,
        precision: Precision,
        ids: Sequence[int],
        *,
        past: Past = (),
        branching: Branching | None = None,
        writes: Sequence[Write] = (),
        captures: Sequence[Site] = (),
        last_only: bool = False,
    ) -> Pass:
        """Every pass that a replay rests on comes through here."""
        return forward(
            self.pair.networks[precision],
            [ids],
            past=past,
            branching=branching,
            writes=writes,
            captures=captures,
            last_only=last_only,
        )

    def score(self, precision: Precision, tree: Tree, action: Tensor | None) -> Pass:
        """One pass over a tree from the snapshot, through the ports unless `action` is None."""
        return self.run(
            precision,
            tree.ids,
            past=self.snapshots[precision],
            branching=tree.after(len(self.prompt_ids) - 1),
            writes=[] if action is None else tree.writes(action, self.abi),
        )

    def baseline(self, precision: Precision, candidates: tuple[Ids, ...]) -> Baseline:
        if candidates not in self._baselines:
            if len(self._baselines) == LISTS_KEPT:
                del self._baselines[next(iter(self._baselines))]
            self.note_tampering()
            tree = self.tree(candidates)
            self._baselines[candidates] = {p: self._unsteered(p, tree) for p in PRECISIONS}
        return self._baselines[candidates][precision]

    def _unsteered(self, precision: Precision, tree: Tree) -> Baseline:
        zero = torch.zeros(self.abi.shape, device=self.pair.device)
        plain = self.score(precision, tree, None).logits[0]
        ported = self.score(precision, tree, zero).logits[0]
        differences = plain.float().view(torch.int32) != ported.float().view(torch.int32)
        return Baseline(
            scores=tuple(tree.scores(plain).tolist()),
            greedy=plain.argmax(dim=-1).tolist(),
            zero_differences=int(differences.sum()),
            largest_logit=float(plain.abs().max()),
        )

    def _prefill(self, precision: Precision) -> Past:
        if len(self.prompt_ids) == 1:
            return ()
        return self.run(precision, self.prompt_ids[:-1], last_only=True).past
