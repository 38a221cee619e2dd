"""A paired state: the prompt's snapshot in each precision, and what follows from it alone."""

import operator
import weakref
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, TypedDict, Unpack

import torch
from torch import Tensor

from replaycert.abi.abi import Abi
from replaycert.certs.protocol import PRECISIONS, Precision
from replaycert.engine.forward import forward
from replaycert.engine.model_pair import ModelPair
from replaycert.engine.passes import DTYPES, Branching, Midway, Pass, Site, Write
from replaycert.engine.past import AnyPast, copied, cut, tokens_in
from replaycert.engine.snapshots import Snapshots
from replaycert.engine.tree import Tree
from replaycert.wire.v1 import Ids

LISTS_KEPT = 64
PREFILL_ROWS = 1024


class Baseline(NamedTuple):
    """A list of candidates with no ports."""

    scores: tuple[float, ...]
    greedy: list[int]
    """The best token after each row of the tree."""
    zero_differences: int
    largest_logit: float


class PassOptions(TypedDict, total=False):
    past: AnyPast
    branching: Branching
    captures: Sequence[Site]
    midway: Midway | None
    last_only: bool
    keeps_past: bool


class State(Snapshots):
    """A snapshot holds the prompt up to its last token, which is left for phase 0 to write."""

    def __init__(
        self, pair: ModelPair, prompt_ids: Ids, abi: Abi, lender: "State | None" = None
    ) -> None:
        """`lender` is a state whose prompt begins as this one does."""
        super().__init__(pair)
        self.prompt_ids = prompt_ids
        self.abi = abi
        self.snapshots: dict[Precision, AnyPast] = {}
        self._lender = lender and weakref.ref(lender)
        self._baselines: dict[tuple[Ids, ...], dict[Precision, Baseline]] = {}
        self._keeps_below = pair.one_pass and pair.anatomy.skips_blocks and abi.layers[0] > 0
        # As bytes, which nothing can write to, these need no auditing.
        self._below: dict[tuple[Precision, tuple[Ids, ...], Ids | None], bytes] = {}

    def pasts(self) -> Iterable[AnyPast]:
        return self.snapshots.values()

    @property
    def size(self) -> int:
        return self.snapshot_bytes + sum(map(len, self._below.values()))

    def shared_tokens(self, prompt_ids: Ids) -> int:
        """How much of its snapshot another prompt's snapshot would repeat, bit for bit."""
        if not (self.pair.one_pass and self.is_sealed):
            return 0
        alike = map(operator.eq, self.prompt_ids[:-1], prompt_ids[:-1])
        return len(list(takewhile(bool, alike)))

    def prepare(self) -> None:
        """Make the snapshots, the first time."""
        if not self.is_sealed:
            self.note_tampering()
            borrowed = self._borrow()
            self.snapshots = {p: self._prefill(p, borrowed.get(p, ())) for p in PRECISIONS}
            self.seal()

    def tree(self, candidates: tuple[Ids, ...], ending: Ids | None = None) -> Tree:
        return Tree(self.prompt_ids[-1], candidates, ending)

    def run(
        self,
        precision: Precision,
        ids: Sequence[int],
        writes: Sequence[Write] = (),
        **options: Unpack[PassOptions],
    ) -> Pass:
        """Every pass that a replay rests on comes through here."""
        return forward(self.pair.networks[precision], [ids], writes=writes, **options)

    def score(self, precision: Precision, tree: Tree, action: Tensor | None) -> Pass:
        """One pass over a tree from the snapshot, through the ports unless `action` is None."""
        first, below = self.abi.layers[0], self.below(precision, tree)
        learns_below = below is None and self._keeps_below
        result = self.run(
            precision,
            tree.ids,
            past=self.snapshots[precision],
            branching=tree.after(len(self.prompt_ids) - 1),
            writes=[] if action is None else tree.writes(action, self.abi),
            captures=[Site(first - 1, "output")] if learns_below else [],
            midway=None if below is None else Midway(first, below[None]),
        )
        for hidden in result.captured.values():
            self.note_tampering()
            _make_room(self._below, len(PRECISIONS) * LISTS_KEPT)
            self._below[_key(precision, tree)] = hidden.view(torch.uint8).numpy().tobytes()
        return result

    def below(self, precision: Precision, tree: Tree) -> Tensor | None:
        """A tree's rows at the first port, which no action can change: [rows, hidden]."""
        known = self._below.get(_key(precision, tree))
        if known is None:
            return None
        return torch.frombuffer(bytearray(known), dtype=DTYPES[precision]).view(len(tree.ids), -1)

    def baseline(self, precision: Precision, tree: Tree) -> Baseline:
        if tree.candidates not in self._baselines:
            _make_room(self._baselines, LISTS_KEPT)
            self.note_tampering()
            self._baselines[tree.candidates] = {p: self._unsteered(p, tree) for p in PRECISIONS}
        return self._baselines[tree.candidates][precision]

    def _unsteered(self, precision: Precision, tree: Tree) -> Baseline:
        """The second pass takes up at the first port, so `exact_zero` tests that too."""
        zero, listed = torch.zeros(self.abi.shape, device=self.pair.device), len(tree.row_of)
        plain = self.score(precision, tree, None).logits[0, :listed]
        ported = self.score(precision, tree, zero).logits[0, :listed]
        differences = plain.float().view(torch.int32) != ported.float().view(torch.int32)
        return Baseline(
            scores=tuple(tree.scores(plain, self.pair.networks[precision]).tolist()),
            greedy=plain.argmax(dim=-1).tolist(),
            zero_differences=int(differences.sum()),
            largest_logit=float(plain.abs().max()),
        )

    def _borrow(self) -> dict[Precision, AnyPast]:
        lender = self._lender and self._lender()
        shared = lender.shared_tokens(self.prompt_ids) if lender else 0
        if not (lender and shared and lender.is_intact()):
            return {}
        return {precision: cut(past, shared) for precision, past in lender.snapshots.items()}

    def _prefill(self, precision: Precision, past: AnyPast) -> AnyPast:
        ids = self.prompt_ids[:-1]
        if tokens_in(past) == len(ids):
            return copied(past)
        size = PREFILL_ROWS if self.pair.one_pass else len(ids)
        for start in range(tokens_in(past), len(ids), size):
            part = ids[start : start + size]
            past = self.run(precision, part, past=past, last_only=True, keeps_past=True).past
        return past


def _key(precision: Precision, tree: Tree) -> tuple[Precision, tuple[Ids, ...], Ids | None]:
    """The order of a list does not move its rows."""
    return precision, tuple(sorted(tree.candidates)), tree.ending


def _make_room(kept: dict[Any, Any], most: int) -> None:
    if len(kept) >= most:
        del kept[next(iter(kept))]
