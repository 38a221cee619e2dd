"""A researcher's numbers and lists, which are often NumPy's, as Python's own."""

from typing import Any

import numpy as np

CONVERTIBLE = np.ndarray, np.generic, range


def as_builtin(value: object) -> Any:
    """An `enc_hook` for msgspec."""
    if not isinstance(value, CONVERTIBLE):
        raise TypeError(f"it cannot hold a value of the type {type(value).__name__}")
    return list(value) if isinstance(value, range) else value.tolist()
