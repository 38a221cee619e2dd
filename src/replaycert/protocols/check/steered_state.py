"""A state under a static vector, which is written at every position of every pass."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from replaycert.certs.protocol import Precision
from replaycert.engine.forward import Pass, Site, Write
from replaycert.engine.state import State


class SteeredState(State):
    def __init__(self, plain: State, directions: Mapping[int, NDArray[np.float32]]) -> None:
        super().__init__(plain.pair, plain.prompt_ids, plain.layers)
        self.fired: list[int] = []
        self._standing = {
            Site(layer, "output"): torch.tensor(values, device=plain.pair.device)
            for layer, values in directions.items()
        }

    def run(self, precision: Precision, ids: Sequence[int], **options: Any) -> Pass:
        rows, writes = range(len(ids)), options.pop("writes", ())
        standing = [Write(site, rows, v, relative=False) for site, v in self._standing.items()]
        done = super().run(precision, ids, writes=[*writes, *standing], **options)
        self.fired += done.fired[len(writes) :]
        return done._replace(fired=done.fired[: len(writes)])
