"""A paired state: the prompt's snapshot in each precision, and what follows from it alone."""

import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypedDict, Unpack

import torch
from torch import Tensor

from replaycert.abi.abi import Abi
from replaycert.certs.protocol import PRECISIONS, Precision
from replaycert.engine.forward import forward
from replaycert.engine.model_pair import ModelPair
from replaycert.engine.pacing import Paced, finish
from replaycert.engine.passes import DTYPES, Branching, Midway, Pass, Site, Write
from replaycert.engine.past import AnyPast, copied, cut, tokens_in
from replaycert.engine.snapshots import Snapshots
from replaycert.engine.tree import Tree
from replaycert.wire.v1 import Ids

LISTS_KEPT = 64
PREFILL_ROWS = 128


class Baseline(NamedTuple):
    """A list of candidates with no ports."""

    scores: tuple[float, ...]
    greedy: list[int]
    """The best token after each row of the tree."""
    zero_differences: int
    largest_logit: float
    below: bytes | None
    """The tree's rows at the first port, which no action can change. Nothing can write to bytes."""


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
        self.draft: Ids = ()
        """The last reply under a rule. It is only ever a guess, which a pass then checks."""
        self._lender = lender and weakref.ref(lender)
        self._baselines: dict[tuple[tuple[Ids, ...], Ids | None], dict[Precision, Baseline]] = {}
        self._keeps_below = pair.one_pass and pair.anatomy.skips_blocks and abi.layers[0] > 0

    def pasts(self) -> Iterable[AnyPast]:
        return self.snapshots.values()

    @property
    def size(self) -> int:
        baselines = (each for both in self._baselines.values() for each in both.values())
        return self.snapshot_bytes + sum(len(each.below or b"") for each in baselines)

    def shared_tokens(self, prompt_ids: Ids) -> int:
        """How much of its snapshot another prompt's snapshot would repeat, bit for bit."""
        if not (self.pair.one_pass and self.is_sealed):
            return 0
        shared = 0
        for ours, theirs in zip(self.prompt_ids[:-1], prompt_ids[:-1], strict=False):
            if ours != theirs:
                break
            shared += 1
        return shared

    def prepare(self) -> None:
        """Make the snapshots, the first time."""
        finish(self.preparing())

    def preparing(self) -> Paced[None]:
        if self.is_sealed:
            return
        self.note_tampering()
        borrowed, snapshots = self._borrow(), {}
        for precision in PRECISIONS:
            snapshots[precision] = yield from self._prefill(precision, borrowed.get(precision, ()))
        if not self.is_sealed:  # by another run, during a pause
            self.snapshots = snapshots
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

    def score(
        self, precision: Precision, tree: Tree, action: Tensor | None, below: bytes | None = None
    ) -> Pass:
        """One pass over a tree from the snapshot, through the ports unless `action` is None.

        With its baseline's `below`, it takes up at the first port.
        """
        hidden = self.rows_below(precision, below)
        return self.run(
            precision,
            tree.ids,
            [] if action is None else tree.writes(action, self.abi),
            past=self.snapshots[precision],
            branching=tree.after(len(self.prompt_ids) - 1),
            midway=None if hidden is None else Midway(self.abi.layers[0], hidden[None]),
        )

    def rows_below(self, precision: Precision, below: bytes | None) -> Tensor | None:
        """[rows, hidden]"""
        if below is None:
            return None
        return torch.frombuffer(bytearray(below), dtype=DTYPES[precision]).view(-1, self.abi.hidden)

    def baseline(self, precision: Precision, tree: Tree) -> Baseline:
        return finish(self.baselines(tree))[precision]

    def baselines(self, tree: Tree) -> Paced[dict[Precision, Baseline]]:
        key = tree.candidates, tree.ending
        if key not in self._baselines:
            both = {}
            for precision in PRECISIONS:
                both[precision] = yield from self._unsteered(precision, tree)
            if len(self._baselines) == LISTS_KEPT:
                del self._baselines[next(iter(self._baselines))]
            self._baselines[key] = both
        return self._baselines[key]

    def _unsteered(self, precision: Precision, tree: Tree) -> Paced[Baseline]:
        """One pass is whole, and one takes up as replays do, so `exact_zero` tests that too."""
        yield
        self.note_tampering()
        whole = self.run(
            precision,
            tree.ids,
            past=self.snapshots[precision],
            branching=tree.after(len(self.prompt_ids) - 1),
            captures=[Site(self.abi.layers[0] - 1, "output")] if self._keeps_below else [],
        )
        below = None
        for hidden in whole.captured.values():
            below = hidden.view(torch.uint8).numpy().tobytes()
        yield
        self.note_tampering()
        zero = torch.zeros(self.abi.shape, dtype=torch.float32, device=self.pair.device)
        plain, ported = whole.logits[0], self.score(precision, tree, zero, below).logits[0]
        differences = plain.float().view(torch.int32) != ported.float().view(torch.int32)
        return Baseline(
            scores=tuple(tree.scores(plain, self.pair.networks[precision]).tolist()),
            greedy=plain.argmax(dim=-1).tolist(),
            zero_differences=int(differences.sum()),
            largest_logit=float(plain.abs().max()),
            below=below,
        )

    def _borrow(self) -> dict[Precision, AnyPast]:
        lender = self._lender and self._lender()
        shared = lender.shared_tokens(self.prompt_ids) if lender else 0
        if not (lender and shared and lender.is_intact()):
            return {}
        return {precision: cut(past, shared) for precision, past in lender.snapshots.items()}

    def _prefill(self, precision: Precision, past: AnyPast) -> Paced[AnyPast]:
        ids = self.prompt_ids[:-1]
        if tokens_in(past) == len(ids):
            return copied(past)
        size = PREFILL_ROWS if self.pair.one_pass else len(ids)
        for start in range(tokens_in(past), len(ids), size):
            yield
            self.note_tampering()
            part = ids[start : start + size]
            past = self.run(precision, part, past=past, last_only=True, keeps_past=True).past
        return past
