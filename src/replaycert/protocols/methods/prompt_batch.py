"""Snapshots of several prompts, and many variants of their last tokens run side by side."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from replaycert.abi.action import Array
from replaycert.certs.events import Measurement
from replaycert.certs.protocol import Precision
from replaycert.common_prefix import shared_length
from replaycert.engine.backend import Backend
from replaycert.engine.rows import Context, Floats, Result, ResumePoint, Rows, Site, Write
from replaycert.engine.tree import Tree
from replaycert.protocols.frame.audited_model import AuditedModel
from replaycert.runtime.sizing import RunSize, in_batches
from replaycert.wire.encoding import hasher
from replaycert.wire.v1 import Ids

RunRows = Callable[..., list[Result]]
"""Takes any number of `Rows`, as `Client.run` does."""


class Variant(NamedTuple):
    """One way to go on from a prompt. The rows of its writes are those of its own tree."""

    prompt: int
    tree: Tree
    writes: Sequence[Write] = ()

    def start(self, captures: Sequence[Site]) -> "tuple[Variant, Site]":
        """Itself with no writes, and the input of the lowest block that it writes to or reads."""
        sites = [*(write.site for write in self.writes), *captures]
        lowest = min((site.block for site in sites), default=0)
        return Variant(self.prompt, self.tree), Site(lowest)


class Trace(NamedTuple):
    logits: Floats  # [rows, vocabulary]
    captured: dict[Site, Floats]  # each [rows, hidden]
    backend: Backend

    def scores(self, tree: Tree) -> Array:
        return tree.scores(self.logits, self.backend)


class PromptBatch:
    """Holds each prompt up to its last token. What any of them begin with alike is read once."""

    def __init__(
        self,
        model: AuditedModel,
        precision: Precision,
        prompts: Sequence[Ids],
        gap: tuple[int, int] = (0, 0),
    ) -> None:
        """`gap` is a position, and how far every token from there on is moved along."""
        self.prompts = prompts
        self._model, self._client, self._gap = model, model.client(), gap
        self._backend = model.engine.backend
        self._snapshots = self._read([ids[:-1] for ids in prompts], precision)
        self._sealed = b"".join(map(self._backend.seal, self._whole_snapshots()))

    def variant(self, prompt: int, answers: Sequence[Ids] = ((0,),)) -> Variant:
        """With no answers, its one row is the prompt's last token."""
        return Variant(prompt, Tree(self.prompts[prompt][-1], answers))

    def run(
        self,
        variants: Sequence[Variant],
        captures: Sequence[Site] = (),
        through: RunRows | None = None,
    ) -> Iterator[Trace]:
        """A variant's numbers do not depend on the others. `through` stands in for the engine."""
        starts = {} if through else self._shared_starts(variants, captures)
        for group in in_batches(variants, lambda variant: RunSize(len(variant.tree.ids))):
            asked = [self._rows(each, captures, starts.get(each.start(captures))) for each in group]
            with self._model.isolated(self) as fired:
                results = (through or self._client.run)(*asked)
                fired += [count for result in results for count in result.fired]
            yield from (Trace(each.logits, each.captured, self._backend) for each in results)

    def original(self, salt: bytes) -> bytes:
        return hasher("snapshot").update(salt + self._sealed).digest()

    def measure(self, salt: bytes, rehashes: bool = False) -> Measurement:
        found = hasher("snapshot").update(salt)
        for snapshot in self._whole_snapshots():
            found.update(self._backend.inspect(snapshot, rehashes))
        hooks, changes = self._backend.count_hooks(), self._model.engine.count_changes()
        return Measurement(found.digest(), hooks, changes)

    def _whole_snapshots(self) -> list[Context]:
        return [self._client.restore(snapshot) for snapshot in self._snapshots]

    def _read(self, prompts: Sequence[Ids], precision: Precision) -> list[Context]:
        """The prefix cache holds what they all share, up to any token that is moved."""
        shared, (start, distance) = _shared_prefix(prompts), self._gap
        if distance:
            shared = shared[:start]
        base = self._model.engine.prefixes.snapshots(self._client, shared, [precision])[precision]
        read, level = {shared: base}, [base]
        while level:  # of the prompts' trie
            asked = [
                self._moved(Rows(node, rest, logits_from=len(rest), keeps=True))
                for node in level
                for rest in _branches(node.ids, prompts)
            ]
            level = [self._snapshot(result.kept) for result in self._client.run(*asked)]
            read |= {node.ids: node for node in level}
        return [read[ids] for ids in prompts]

    def _snapshot(self, context: Context) -> Context:
        """Its branches then begin new blocks, as they will if they are preempted and recomputed."""
        context.is_snapshot = True
        self._backend.seal(self._client.restore(context))
        return context

    def _shared_starts(
        self, variants: Sequence[Variant], captures: Sequence[Site]
    ) -> dict[tuple[Variant, Site], ResumePoint]:
        """Variants of one tree agree below their lowest blocks, so one plain pass serves all."""
        if not self._backend.resumes:
            return {}
        wanted: dict[Variant, list[Site]] = defaultdict(list)
        for plain, site in (variant.start(captures) for variant in variants):
            if site.block:
                wanted[plain].append(site)
        starts = {}
        for plain, sites in wanted.items():
            if len(sites) > 1:
                rows = self._rows(plain, sorted(set(sites))).but(logits_from=len(plain.tree.ids))
                with self._model.isolated(self):
                    (found,) = self._client.run(rows)
                for site, hidden in found.captured.items():
                    starts[plain, site] = ResumePoint(site.block, hidden)
        return starts

    def _rows(
        self, variant: Variant, captures: Sequence[Site], midway: ResumePoint | None = None
    ) -> Rows:
        after, tree = self._snapshots[variant.prompt], variant.tree
        return self._moved(tree.rows(after, variant.writes).but(captures=captures, midway=midway))

    def _moved(self, rows: Rows) -> Rows:
        start, distance = self._gap
        if not distance or len(rows.after) > start:  # then they follow a token that was moved
            return rows
        positions = rows.placed()
        positions[positions >= start] += distance
        return rows.but(positions=positions.tolist())


def _shared_prefix(prompts: Sequence[Ids]) -> Ids:
    """What the first and the last in order share, all share."""
    first, last = min(prompts, default=()), max(prompts, default=())
    return first[: shared_length(first, last)]


def _branches(prefix: Ids, prompts: Sequence[Ids]) -> list[Ids]:
    """The ways in which the prompts go on from it, each as far as its prompts agree."""
    rests: dict[int, list[Ids]] = defaultdict(list)
    for ids in prompts:
        if len(ids) > len(prefix) and ids[: len(prefix)] == prefix:
            rests[ids[len(prefix)]].append(ids[len(prefix) :])
    return [_shared_prefix(alike) for alike in rests.values()]


def added(site: Site, values: Floats) -> Write:
    """To the prompt's last token."""
    return Write(site, [0], values, relative=False)


def replaced(site: Site, values: Floats) -> Write:
    """The first rows, by [rows, hidden]."""
    return Write(site, range(len(values)), values, relative=False, replaces=True)


def update_site(name: str) -> Site:
    """Where the update with a name such as `mlp.11` leaves its module."""
    component, layer = name.split(".")
    return Site(int(layer), "attention" if component == "attention" else "mlp")
