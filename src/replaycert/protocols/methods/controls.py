"""Random directions for controls, each drawn from a seed of its own."""

import numpy as np
from blake3 import blake3
from numpy.typing import ArrayLike, NDArray


def random_like(values: ArrayLike, *preimage: object) -> NDArray[np.float32]:
    """As long as `values` along the last axis. The same preimage gives the same direction."""
    seed = blake3(ascii(preimage).encode(), derive_key_context="replaycert v1 control").digest()
    drawn = np.random.default_rng(int.from_bytes(seed)).standard_normal(np.shape(values))
    wanted = np.linalg.norm(values, axis=-1, keepdims=True)
    actual = np.linalg.norm(drawn, axis=-1, keepdims=True)
    return np.asarray(drawn * wanted / actual, dtype=np.float32)
