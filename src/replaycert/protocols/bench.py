"""A snapshot of several prompts, and many variants of their last tokens run side by side."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from replaycert.certs.context import Ids
from replaycert.certs.encoding import hasher
from replaycert.certs.events import Measurement
from replaycert.certs.protocol import Precision
from replaycert.engine.forward import Branching, Pass, Past, Site, Write, forward
from replaycert.engine.pair import hash_tensors
from replaycert.engine.tree import Tree
from replaycert.protocols.lab import Lab

ROWS_TOGETHER = 256

Forward = Callable[..., Pass]


class Lane(NamedTuple):
    """One variant. The rows of its writes are those of its own tree."""

    prompt: int
    tree: Tree
    writes: Sequence[Write] = ()


class Trace(NamedTuple):
    logits: Tensor  # [rows, vocabulary]
    captured: dict[Site, Tensor]  # each float32 [rows, hidden]


class Bench:
    """Holds each prompt up to its last token. What the prompts begin with alike is held once."""

    def __init__(
        self, lab: Lab, precision: Precision, prompts: Sequence[Ids], gap: tuple[int, int] = (0, 0)
    ) -> None:
        """`gap` is a position, and how far every token from there on is moved along."""
        self.prompts, self._lab, self._network = prompts, lab, lab.pair.networks[precision]
        self._gap = gap
        shared = Tree(0, prompts)  # its first row stands for no token, and is dropped
        self._positions = self._moved(shared.depths[1:] - 1)
        self._sees = [shared.sees[shared.path(ids)[-1], 1:] for ids in prompts]
        self._past: Past = ()
        self._original = self._hash()
        if shared.ids[1:]:
            with lab.isolated(self):
                branching = Branching(self._positions, shared.sees[1:, 1:])
                done = forward(self._network, [shared.ids[1:]], branching=branching, last_only=True)
            self._past = done.past
            self._original = self._hash()

    def lane(self, prompt: int, answers: Sequence[Ids] = ((0,),)) -> Lane:
        """With no answers, its one row is the prompt's last token."""
        return Lane(prompt, Tree(self.prompts[prompt][-1], answers))

    def run(
        self, lanes: Sequence[Lane], captures: Sequence[Site] = (), through: Forward = forward
    ) -> Iterator[Trace]:
        """Lanes with the same trees always fall in the same rows of the same passes."""
        together = max(1, ROWS_TOGETHER // max(len(lane.tree.ids) for lane in lanes))
        for first in range(0, len(lanes), together):
            some = lanes[first : first + together]
            with self._lab.isolated(self) as fired:
                done = through(
                    self._network,
                    [[token for lane in some for token in lane.tree.ids]],
                    past=self._past,
                    branching=self._side_by_side(some),
                    writes=_merged(some),
                    captures=captures,
                )
                fired += done.fired
            sizes = [len(lane.tree.ids) for lane in some]
            parts = {site: each[0].float().split(sizes) for site, each in done.captured.items()}
            for place, logits in enumerate(done.logits[0].split(sizes)):
                yield Trace(logits, {site: each[place] for site, each in parts.items()})

    def original(self, salt: bytes) -> bytes:
        return hasher("snapshot").update(salt + self._original).digest()

    def measure(self, salt: bytes) -> Measurement:
        snapshot, pair = hasher("snapshot").update(salt + self._hash()).digest(), self._lab.pair
        return Measurement(snapshot, pair.count_hooks(), pair.count_changes())

    def _hash(self) -> bytes:
        return hash_tensors(hasher("snapshot"), (p for kv in self._past for p in kv)).digest()

    def _moved(self, positions: Tensor) -> Tensor:
        return positions + self._gap[1] * (positions >= self._gap[0])

    def _side_by_side(self, lanes: Sequence[Lane]) -> Branching:
        past = torch.stack([self._sees[lane.prompt] for lane in lanes for _ in lane.tree.ids])
        sees = torch.cat([past, torch.block_diag(*(lane.tree.sees for lane in lanes))], dim=1)
        own = [self._moved(len(self.prompts[ln.prompt]) - 1 + ln.tree.depths) for ln in lanes]
        return Branching(torch.cat([self._positions, *own]), sees)


def _merged(lanes: Sequence[Lane]) -> list[Write]:
    """One write for each site and manner of writing, since each write copies the whole stream."""
    rows: defaultdict[tuple[Site, bool, bool, bool], list[int]] = defaultdict(list)
    values: defaultdict[object, list[Tensor]] = defaultdict(list)
    starts = accumulate((len(lane.tree.ids) for lane in lanes), initial=0)
    for lane, start in zip(lanes, starts, strict=False):
        for write in lane.writes:
            key = write.site, write.relative, write.replaces, write.values is None
            rows[key] += (start + row for row in write.rows)
            if write.values is not None:
                values[key].append(write.values.expand(len(write.rows), -1))
    return [
        Write(key[0], rows[key], torch.cat(values[key]) if values[key] else None, *key[1:3])
        for key in rows
    ]


def added(site: Site, values: Tensor) -> Write:
    """To the prompt's last token."""
    return Write(site, [0], values, relative=False)


def replaced(site: Site, values: Tensor) -> Write:
    """The first rows, by [rows, hidden]."""
    return Write(site, range(len(values)), values, relative=False, replaces=True)


def update_site(name: str) -> Site:
    kind, layer = name.split(".")
    return Site(int(layer), "attention" if kind == "attention" else "mlp")
