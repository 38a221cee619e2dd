"""A paired state: the prompt's snapshot in each precision, and what follows from it alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from replaycert.abi.action import PHASES, PORTS, Layers
from replaycert.certs.context import Ids
from replaycert.certs.encoding import hasher
from replaycert.certs.events import Measurement
from replaycert.certs.protocol import PRECISIONS, Precision
from replaycert.engine.forward import Pass, Past, forward
from replaycert.engine.pair import Pair, hash_tensors
from replaycert.engine.tree import Tree

LISTS_KEPT = 64


class Baseline(NamedTuple):
    """A list of candidates with no ports."""

    scores: tuple[float, ...]
    greedy: list[int]
    """The best token after each row of the tree."""
    zero_differences: int
    largest_logit: float


class State:
    """A snapshot holds the prompt up to its last token, which is left for phase 0 to write."""

    def __init__(self, pair: Pair, prompt_ids: Ids, layers: Layers) -> None:
        self.pair = pair
        self.prompt_ids = prompt_ids
        self.layers = layers
        self.snapshots: dict[Precision, Past] = {}
        self.snapshot_bytes = 0
        self.is_spoilt = False
        """Whether anything kept here was computed under a foreign hook or a changed weight."""
        self._original: bytes | None = None
        self._baselines: dict[tuple[Ids, ...], dict[Precision, Baseline]] = {}

    def prepare(self) -> None:
        """Make the snapshots, the first time. They are never written again."""
        if self._original is None:
            self._note_tampering()
            self.snapshots = {precision: self._prefill(precision) for precision in PRECISIONS}
            self.snapshot_bytes = sum(part.nbytes for part in self._tensors())
            self._original = self._hash_snapshots()

    def original(self, salt: bytes) -> bytes:
        return _salted(salt, self._original or b"")

    def measure(self, salt: bytes) -> Measurement:
        snapshot = _salted(salt, self._hash_snapshots() + b"spoilt" * self.is_spoilt)
        return Measurement(snapshot, self.pair.count_hooks(), self.pair.count_changes())

    def tree(self, candidates: tuple[Ids, ...]) -> Tree:
        return Tree(self.prompt_ids[-1], candidates)

    def run(self, precision: Precision, ids: Sequence[int], **options: Any) -> Pass:
        """Every pass that a replay rests on comes through here."""
        return forward(self.pair.networks[precision], [ids], **options)

    def score(self, precision: Precision, tree: Tree, action: Tensor | None) -> Pass:
        """One pass over a tree from the snapshot, through the ports unless `action` is None."""
        return self.run(
            precision,
            tree.ids,
            past=self.snapshots[precision],
            branching=tree.after(len(self.prompt_ids) - 1),
            writes=[] if action is None else tree.writes(action, self.layers),
        )

    def baseline(self, precision: Precision, candidates: tuple[Ids, ...]) -> Baseline:
        if candidates not in self._baselines:
            if len(self._baselines) == LISTS_KEPT:
                del self._baselines[next(iter(self._baselines))]
            self._note_tampering()
            tree = self.tree(candidates)
            self._baselines[candidates] = {p: self._unsteered(p, tree) for p in PRECISIONS}
        return self._baselines[candidates][precision]

    def _note_tampering(self) -> None:
        self.is_spoilt |= bool(self.pair.count_hooks() or self.pair.count_changes())

    def _unsteered(self, precision: Precision, tree: Tree) -> Baseline:
        zero = torch.zeros(PHASES, PORTS, self.pair.identity.hidden, device=self.pair.device)
        plain = self.score(precision, tree, None).logits[0]
        ported = self.score(precision, tree, zero).logits[0]
        differences = plain.float().view(torch.int32) != ported.float().view(torch.int32)
        scores = tuple(tree.scores(plain).tolist())
        greedy = plain.argmax(dim=-1).tolist()
        return Baseline(scores, greedy, int(differences.sum()), float(plain.abs().max()))

    def _prefill(self, precision: Precision) -> Past:
        if len(self.prompt_ids) == 1:
            return ()
        return self.run(precision, self.prompt_ids[:-1], last_only=True).past

    def _hash_snapshots(self) -> bytes:
        return hash_tensors(hasher("snapshot"), self._tensors()).digest()

    def _tensors(self) -> list[Tensor]:
        return [part for past in self.snapshots.values() for kv in past for part in kv]


def _salted(salt: bytes, snapshots: bytes) -> bytes:
    # Anyone with the model could test a guessed prompt against an unsalted digest.
    return hasher("snapshot").update(salt + snapshots).digest()
