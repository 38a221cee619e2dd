"""A reply's numbers as they are written, so that none is rounded before it is judged."""

import math
from decimal import Decimal
from fractions import Fraction
from typing import Any

MAX_DIGITS = 4300
"""Of a number or its exponent's reach. It is Python's own limit for a whole number."""


def exact_number(text: str) -> Decimal:
    """Raises `ValueError` for one that most readers of JSON would take for infinity."""
    exponent = text.lower().partition("e")[2]
    if len(text) > MAX_DIGITS or abs(int(exponent or 0)) > MAX_DIGITS:
        raise ValueError("a number has too many digits")
    if not math.isfinite(float(text)):
        raise ValueError("a number is not finite")
    return Decimal(text)


class MultipleOf:
    """The keyword, for jsonschema-rs, whose own takes 4.00000000000000000001 for even."""

    def __init__(self, parent_schema: Any, value: Any, schema_path: Any) -> None:
        self._step = Fraction(str(value))

    def validate(self, instance: Any) -> None:
        if type(instance) in (int, float, Decimal) and Fraction(str(instance)) % self._step:
            raise ValueError("it is no multiple")
