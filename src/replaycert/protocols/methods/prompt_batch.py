"""A snapshot of several prompts, and many variants of their last tokens run side by side."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from replaycert.certs.protocol import Precision
from replaycert.engine.forward import forward
from replaycert.engine.passes import Branching, Network, Pass, Site, Write
from replaycert.engine.past import AnyPast
from replaycert.engine.snapshots import Snapshots
from replaycert.engine.tree import Placed, Tree, side_by_side
from replaycert.errors import BadInput
from replaycert.protocols.lifecycle.audited_model import AuditedModel
from replaycert.wire.v1 import Ids

ROWS_TOGETHER = 256

Forward = Callable[..., Pass]


class Variant(NamedTuple):
    """One way to go on from a prompt. The rows of its writes are those of its own tree."""

    prompt: int
    tree: Tree
    writes: Sequence[Write] = ()


class Trace(NamedTuple):
    logits: Tensor  # [rows, vocabulary]
    captured: dict[Site, Tensor]  # each float32 [rows, hidden]
    network: Network

    def scores(self, tree: Tree) -> Tensor:
        return tree.scores(self.logits, self.network)


class PromptBatch(Snapshots):
    """Holds each prompt up to its last token. What the prompts begin with alike is held once."""

    def __init__(
        self,
        model: AuditedModel,
        precision: Precision,
        prompts: Sequence[Ids],
        gap: tuple[int, int] = (0, 0),
    ) -> None:
        """`gap` is a position, and how far every token from there on is moved along."""
        super().__init__(model.pair)
        self.prompts = prompts
        self._model = model
        self._network = model.pair.networks[precision]
        self._gap = gap
        shared = Tree(0, prompts)  # its first row stands for no token, and is dropped
        self._positions = self._moved(shared.depths[1:] - 1)
        self._sees = [shared.sees[shared.path(ids)[-1], 1:] for ids in prompts]
        self._past: AnyPast = ()
        self.seal()
        self._is_by_branches = self._network.anatomy.scoring == "branches"
        if shared.ids[1:] and not self._is_by_branches:
            with model.isolated(self):
                branching = Branching(self._positions, shared.sees[1:, 1:])
                done = forward(
                    self._network,
                    [shared.ids[1:]],
                    branching=branching,
                    last_only=True,
                    keeps_past=True,
                )
            self._past = done.past
            self.seal()

    def variant(self, prompt: int, answers: Sequence[Ids] = ((0,),)) -> Variant:
        """With no answers, its one row is the prompt's last token."""
        return Variant(prompt, Tree(self.prompts[prompt][-1], answers))

    def run(
        self, variants: Sequence[Variant], captures: Sequence[Site] = (), through: Forward = forward
    ) -> Iterator[Trace]:
        """Variants with the same trees always fall in the same rows of the same passes."""
        if self._is_by_branches:
            yield from (self._whole(variant, captures, through) for variant in variants)
            return
        widest = max(len(variant.tree.ids) for variant in variants)
        together = max(1, ROWS_TOGETHER // widest)
        for first in range(0, len(variants), together):
            yield from self._one_pass(variants[first : first + together], captures, through)

    def pasts(self) -> list[AnyPast]:
        return [self._past]

    def _one_pass(
        self, variants: Sequence[Variant], captures: Sequence[Site], through: Forward
    ) -> Iterator[Trace]:
        ids = [token for variant in variants for token in variant.tree.ids]
        placed = [self._placed(variant) for variant in variants]
        with self._model.isolated(self) as fired:
            done = through(
                self._network,
                [ids],
                past=self._past,
                branching=side_by_side(self._positions, placed),
                writes=_merged(variants),
                captures=captures,
            )
            fired += done.fired
        sizes = [len(variant.tree.ids) for variant in variants]
        parts = {site: rows[0].float().split(sizes) for site, rows in done.captured.items()}
        for place, logits in enumerate(done.logits[0].split(sizes)):
            captured = {site: split[place] for site, split in parts.items()}
            yield Trace(logits, captured, self._network)

    def _whole(self, variant: Variant, captures: Sequence[Site], through: Forward) -> Trace:
        """A model's own cache holds one prompt, so the prompt is run again with each variant."""
        if through is not forward:
            raise BadInput("nnsight and pyvene need a model that takes a tree of answers at once")
        before = self.prompts[variant.prompt][:-1]
        layout, seen = variant.tree.after(len(before)), len(before)
        earlier = torch.ones(seen, len(layout.positions), dtype=torch.bool).tril()
        branching = Branching(self._moved(layout.positions), torch.cat([earlier, layout.sees]))
        writes = [replace(w, rows=[seen + row for row in w.rows]) for w in variant.writes]
        ids = [[*before, *variant.tree.ids]]
        with self._model.isolated(self) as fired:
            done = forward(
                self._network, ids, branching=branching, writes=writes, captures=captures
            )
            fired += done.fired
        captured = {site: rows[0, seen:].float() for site, rows in done.captured.items()}
        return Trace(done.logits[0, seen:], captured, self._network)

    def _moved(self, positions: Tensor) -> Tensor:
        start, distance = self._gap
        return torch.where(positions >= start, positions + distance, positions)

    def _placed(self, variant: Variant) -> Placed:
        depths = self._moved(len(self.prompts[variant.prompt]) - 1 + variant.tree.depths)
        return Placed(depths, variant.tree.sees, 0, self._sees[variant.prompt])


class _Manner(NamedTuple):
    """What writes must have alike to be merged."""

    site: Site
    relative: bool
    replaces: bool
    has_values: bool


def _merged(variants: Sequence[Variant]) -> list[Write]:
    """One write for each site and manner of writing, since each write copies the whole stream."""
    rows: defaultdict[_Manner, list[int]] = defaultdict(list)
    values: defaultdict[_Manner, list[Tensor]] = defaultdict(list)
    start = 0
    for variant in variants:
        for write in variant.writes:
            manner = _Manner(write.site, write.relative, write.replaces, write.values is not None)
            rows[manner].extend(start + row for row in write.rows)
            if write.values is not None:
                values[manner].append(write.values.expand(len(write.rows), -1))
        start += len(variant.tree.ids)
    return [
        Write(
            manner.site,
            rows[manner],
            torch.cat(values[manner]) if manner.has_values else None,
            relative=manner.relative,
            replaces=manner.replaces,
        )
        for manner in rows
    ]


def added(site: Site, values: Tensor) -> Write:
    """To the prompt's last token."""
    return Write(site, [0], values, relative=False)


def replaced(site: Site, values: Tensor) -> Write:
    """The first rows, by [rows, hidden]."""
    return Write(site, range(len(values)), values, relative=False, replaces=True)


def update_site(name: str) -> Site:
    """Where the update with a name such as `mlp.11` leaves its module."""
    component, layer = name.split(".")
    return Site(int(layer), "attention" if component == "attention" else "mlp")
