"""Whole prompts and their answers in one pass, so that a gradient reaches every position."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from replaycert.engine.forward import forward
from replaycert.engine.passes import Branching, Network, Site, Write
from replaycert.engine.tree import Placed, Tree, side_by_side
from replaycert.wire.v1 import Ids


class Text(NamedTuple):
    prompt: Ids
    tree: Tree
    """Of what follows the prompt."""


def steered_logits(
    network: Network, texts: Sequence[Text], directions: Mapping[int, Tensor]
) -> list[Tensor]:
    """Each tree's [rows, vocabulary]. What the prompts begin with alike is run once."""
    shared = Tree(0, [text.prompt for text in texts])  # its first row stands for no token
    before = shared.ids[1:]
    placed = [
        Placed(tree.depths, tree.sees, len(prompt) - 1, shared.sees[shared.path(prompt)[-1], 1:])
        for prompt, tree in texts
    ]
    positions, trees_see = side_by_side(shared.depths[1:] - 1, placed)
    prompts_see = torch.zeros(len(before), len(positions), dtype=torch.bool)
    prompts_see[:, : len(before)] = shared.sees[1:, 1:]
    ids = before + [token for text in texts for token in text.tree.ids]
    writes = [
        Write(Site(layer, "output"), range(len(ids)), values, relative=False)
        for layer, values in directions.items()
    ]
    done = forward(
        network,
        [ids],
        branching=Branching(positions, torch.cat([prompts_see, trees_see])),
        writes=writes,
        logits_from=len(before),
    )
    return list(done.logits[0].split([len(text.tree.ids) for text in texts]))
