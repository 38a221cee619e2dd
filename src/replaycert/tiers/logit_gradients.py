"""The gradients of scores and leads with respect to the logits that they come from."""

import numpy as np

from replaycert.abi.action import Array
from replaycert.engine.leads import lead_of
from replaycert.engine.rows import Floats
from replaycert.engine.tree import Tree
from replaycert.model.masks.token_bytes import Mask

TEMPERATURE = 1.5


def probabilities(logits: Floats) -> Floats:
    found: Floats = np.exp(logits - logits.max(axis=-1, keepdims=True))
    found /= found.sum(axis=-1, keepdims=True)
    return found


def of_scores(tree: Tree, chances: Floats, weights: Array) -> Floats:
    """Of `weights @ scores`. `chances` and the result are [rows, vocabulary]."""
    (rows, tokens), each = tree.picks, np.repeat(weights / tree.lengths, tree.lengths)
    found = chances * -np.bincount(rows, each, len(chances)).astype(np.float32)[:, None]
    np.add.at(found, (rows, tokens), each)
    return found


def of_lead(logits: Floats, wanted: Mask, is_smooth: bool = True) -> Floats:
    """A smooth one pushes on every close rival, and not on the best alone."""
    lead, found = lead_of(logits, wanted), np.zeros_like(logits)
    if is_smooth and not wanted.all():
        found -= probabilities(np.where(wanted, -np.inf, logits / TEMPERATURE))
    else:
        found[lead.rival] = -1
    found[lead.allowed] += 1
    return found
