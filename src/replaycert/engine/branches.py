"""A tree's pass, made of one plain pass for each of its branches."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from replaycert.engine.passes import Branching, Pass, Write

RunBranch = Callable[[list[list[int]], Tensor, Sequence[Write]], Pass]
"""Takes a branch's ids, its positions and its writes."""


def by_branches(
    run: RunBranch, ids: Sequence[Sequence[int]], branching: Branching, writes: Sequence[Write]
) -> Pass:
    """Every row must see all of the past. A row takes its numbers from the first branch with it."""
    rows = len(branching.sees)
    sees, positions = branching.sees[:, -rows:], branching.positions[-rows:]
    if not branching.sees[:, :-rows].all():
        raise ValueError("a model that is run by branches cannot have two prompts in one past")
    passes: list[Pass] = []
    place: dict[int, int] = {}  # of each row, among the rows of all the passes
    counts: list[set[int]] = [set() for _ in writes]
    start = 0
    for leaf in (sees.sum(dim=0) == 1).nonzero().flatten().tolist():
        path = sees[leaf].nonzero().flatten().tolist()
        parts = {
            i: _within(write, path) for i, write in enumerate(writes) if {*write.rows} & {*path}
        }
        branch_ids = [[sequence[row] for row in path] for sequence in ids]
        passes.append(run(branch_ids, positions[path], list(parts.values())))
        for index, count in zip(parts, passes[-1].fired, strict=True):
            counts[index].add(count)
        for offset, row in enumerate(path):
            place.setdefault(row, start + offset)
        start += len(path)
    order = [place[row] for row in range(rows)]

    def in_order(parts: list[Tensor]) -> Tensor:
        """Each part is [batch, its last rows, width]."""
        return torch.cat(parts, dim=1)[:, order]

    captured = {site: in_order([p.captured[site] for p in passes]) for site in passes[0].captured}
    # A write counts as having fired once only if it did so in every branch that has its rows.
    fired = [next(iter(seen - {1}), 1) if seen else 0 for seen in counts]
    return Pass(in_order([each.logits for each in passes]), (), captured, fired)


def _within(write: Write, path: list[int]) -> Write:
    kept = [index for index, row in enumerate(write.rows) if row in path]
    values = write.values
    if values is not None and values.dim() > 1 and values.shape[-2] > 1:
        values = values[..., kept, :]
    return replace(write, rows=[path.index(write.rows[index]) for index in kept], values=values)
