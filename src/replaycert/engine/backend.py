"""What the scheduler asks of whatever runs the model."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from replaycert.certs.terms import Environment
from replaycert.engine.rows import Context, Floats, Gradient, Rows


class Work(Protocol):
    """Rows or a gradient that a back end has taken on."""

    left: int
    """How many rows are still to be run."""

    def result(self) -> Any: ...


class Backend(Protocol):
    is_portable: bool
    """If so, a row's bits depend only on the tokens before it, and a context can be cut."""
    resumes: bool
    """Whether rows may take up midway."""
    pass_scale: int
    """How many times a CPU's rows it takes to fill a pass."""

    def cache_bytes(self) -> int:
        """What the KV cache holds now."""

    def bytes_for(self, rows: Rows) -> int:
        """What these rows would add to it."""

    def begin(self, asked: Rows | Gradient) -> Work: ...

    def run(self, shares: Sequence[tuple[Any, int]], threads: int) -> None:
        """So many more rows of each work. They are all of `Rows`, or all of `Gradient`s."""

    def parts_of(self, context: Context) -> dict[int, int]:
        """The bytes of each part of its cache, by an identity that shared parts share."""

    def seal(self, context: Context) -> bytes:
        """The digest of its cache when it was first sealed. It is not to be written again."""

    def inspect(self, context: Context, rehashes: bool) -> bytes:
        """The same, unless it has been written. Only `rehashes` need read all of it again."""

    def logsumexp(self, logits: Floats) -> Floats: ...

    def exp(self, numbers: Floats) -> Floats: ...

    def gumbel(self, bits: NDArray[np.uint32]) -> Floats:
        """Standard Gumbel noise, from uniform bits."""

    def environment(self, threads: int) -> Environment: ...

    def count_hooks(self) -> int: ...

    def count_changes(self) -> int:
        """Tensors and modules that were replaced or written since the model was loaded."""

    def hash_memory(self) -> bytes:
        """Of all that a pass reads, in the kernels' own layout."""
