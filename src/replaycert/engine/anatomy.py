"""What we must know of a model in order to run it. It is measured at load, and never listed."""

from typing import Literal, NamedTuple

Attention = Literal["portable", "sdpa", "eager"]
Scoring = Literal["trees", "branches"]
Window = Literal["none", "every layer", "by layer type"]


class Updates(NamedTuple):
    """The two modules of a block whose outputs, times `scale`, it adds to the residual."""

    attention: str
    mlp: str
    scale: float


class Anatomy(NamedTuple):
    blocks: str
    """The path of the list of blocks."""
    attention: Attention
    scoring: Scoring = "trees"
    """A model that does not follow a tree's mask is run a branch at a time, on its own cache."""
    window: Window = "none"
    """How stock attention is to be given a tree's mask. Ours asks the model for its rule."""
    skips_blocks: bool = False
    """Whether a pass may take up midway: not if later blocks use more than the residual."""
    updates: tuple[Updates | None, ...] = ()
    """For each block. None where its output is not its input and two updates."""
