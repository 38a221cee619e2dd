"""A reply's numbers as they are written, so that none is rounded before it is judged."""

import math
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any

MAX_DIGITS = 4300
"""Of a number or its exponent's reach. It is Python's own limit for a whole number."""
UNROUNDED = Context(prec=MAX_DIGITS)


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


class UniqueItems:
    """The keyword, for jsonschema-rs, whose own is quadratic in numbers that round alike."""

    def __init__(self, parent_schema: Any, value: Any, schema_path: Any) -> None:
        self._is_asked = value is True

    def validate(self, instance: Any) -> None:
        if not (self._is_asked and isinstance(instance, list)):
            return
        if len(set(map(_one_spelling, instance))) < len(instance):
            raise ValueError("an item is repeated")


def _one_spelling(value: Any) -> str:
    """The same for two values just when JSON Schema takes them for equal."""
    if isinstance(value, dict):
        return f"{{{','.join(f'{key!r}:{_one_spelling(value[key])}' for key in sorted(value))}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_one_spelling, value))}]"
    if type(value) in (int, float, Decimal):
        return str(Decimal(str(value)).normalize(UNROUNDED)) if value else "0"
    return repr(value)
