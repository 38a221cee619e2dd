"""A state under a static vector, which is written at every position of every pass."""

from collections.abc import Mapping, Sequence
from typing import Unpack

import numpy as np
import torch
from numpy.typing import NDArray

from replaycert.certs.protocol import Precision
from replaycert.engine.passes import Pass, Site, Write
from replaycert.engine.state import PassOptions, State


class SteeredState(State):
    def __init__(
        self,
        plain: State,
        directions: Mapping[int, NDArray[np.float32]],
        lender: "SteeredState | None" = None,
    ) -> None:
        """`lender` must be under the same directions."""
        super().__init__(plain.pair, plain.prompt_ids, plain.abi, lender)
        self._keeps_below = False  # the vector may write there, and must be seen to fire
        self.fired: list[int] = []
        """How often each of the vector's writes was applied, over every pass so far."""
        self._directions = {
            Site(layer, "output"): torch.tensor(values, device=plain.pair.device)
            for layer, values in directions.items()
        }

    def run(
        self,
        precision: Precision,
        ids: Sequence[int],
        writes: Sequence[Write] = (),
        **options: Unpack[PassOptions],
    ) -> Pass:
        rows = range(len(ids))
        static = [
            Write(site, rows, values, relative=False) for site, values in self._directions.items()
        ]
        done = super().run(precision, ids, [*writes, *static], **options)
        self.fired += done.fired[len(writes) :]
        return done._replace(fired=done.fired[: len(writes)])
