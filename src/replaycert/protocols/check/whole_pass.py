"""Whole prompts and their answers as one tree, so that a gradient reaches every position."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from replaycert.engine.rows import Context, Floats, Rows, Site, Write
from replaycert.engine.tree import Tree
from replaycert.wire.v1 import Ids


class Text(NamedTuple):
    prompt: Ids
    tree: Tree
    """Of what follows the prompt."""


def whole_rows(texts: Sequence[Text], directions: Mapping[int, Floats]) -> Rows:
    """In FP32, with each tree's logits in turn. What the prompts begin with alike is run once."""
    prompts = Tree(0, [text.prompt for text in texts])  # its first row stands for no token
    ids, parents = prompts.ids[1:], [parent - 1 for parent in prompts.parents[1:]]
    logits_from = len(ids)
    for prompt, tree in texts:
        root, start = prompts.row_of[prompt[:-1]] - 1, len(ids)
        ids += tree.ids
        parents += [root, *(start + parent for parent in tree.parents[1:])]
    writes = [
        Write(Site(block, "output"), range(len(ids)), values, relative=False)
        for block, values in directions.items()
    ]
    return Rows(Context("fp32"), ids, parents, writes=writes, logits_from=logits_from)
