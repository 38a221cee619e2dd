"""What goes into a pass of a model, and what comes out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from replaycert.certs.protocol import Precision
from replaycert.engine.anatomy import Anatomy
from replaycert.engine.past import AnyPast
from replaycert.kernels.library import Library
from replaycert.kernels.operators import PortableOperators

DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16}


class Portability(NamedTuple):
    """How far the portable kernels cover a model."""

    library: Library
    inexact: tuple[str, ...] = ()
    """The operators that it calls which are neither ours nor exactly rounded."""
    one_pass: bool = False
    """Whether a row's bits depend only on the tokens before it, and not on the pass it is in."""


class Network(NamedTuple):
    """A stock model in one precision."""

    model: PreTrainedModel
    anatomy: Anatomy
    portability: Portability | None = None
    """None on the packed and stock kernels."""

    @contextmanager
    def arithmetic(self) -> Iterator[None]:
        """For our own sums over the model's numbers, which must be as portable as its are."""
        if self.portability is None:
            yield
        else:
            library = self.portability.library
            with library.standard_rounding(), PortableOperators(library):
                yield


class Site(NamedTuple):
    """A block's input or output, or the update that its attention or MLP adds to the residual."""

    layer: int
    kind: Literal["input", "output", "attention", "mlp"] = "input"


@dataclass(frozen=True)
class Write:
    site: Site
    rows: Sequence[int]
    """Indices into the ids of this pass."""
    values: Tensor | None
    """Float32, broadcast to [batch, len(rows), hidden]. None writes back what is there."""
    relative: bool = True
    """Whether `values` is in units of the norm of what it is written to."""
    replaces: bool = False


class Branching(NamedTuple):
    """Lays rows out as trees rather than a sequence. Columns are the past's tokens, then rows."""

    positions: Tensor  # [columns]
    sees: Tensor  # [rows, columns], true where the column is the row or comes before it


class Midway(NamedTuple):
    """Where a pass takes up, leaving out the blocks below."""

    layer: int
    hidden: Tensor
    """That block's input: [batch, rows, hidden]."""


class Pass(NamedTuple):
    logits: Tensor  # [batch, rows, vocabulary]
    past: AnyPast
    """Empty unless it was asked for."""
    captured: dict[Site, Tensor]  # each [batch, rows, hidden], after any write to the site
    fired: list[int]  # how often each write was applied
