"""A schema as the masks hold it: without what could make them cut or change a value."""

from collections.abc import Sequence
from typing import Any

from replaycert.rules.schema import LENGTH_BOUNDS, NUMBER_BOUNDS, subschemas, without
from replaycert.rules.schema_places import listed_in
from replaycert.wire.v2 import JsonObject

LEFT_TO_THE_VALIDATOR = *NUMBER_BOUNDS, *LENGTH_BOUNDS
LARGEST_EXACT = 2**53
"""llguidance holds numbers as doubles."""


def loosened(schema: JsonObject) -> JsonObject:
    """It accepts all that the schema does: llguidance refuses `not`, `if` and a `oneOf` that
    only such bounds keep apart, which are where a looser part could make a stricter whole.
    """
    loose = without(schema, LEFT_TO_THE_VALIDATOR)
    for part in list(subschemas(loose)):
        values = listed_in(part)
        if _is_rounded(values):
            del part["const" if "const" in part else "enum"]
            part["allOf"] = [*part.get("allOf", ()), {"anyOf": list(map(_shape_of, values))}]
    return loose


def is_loosened(schema: JsonObject) -> bool:
    return has_any(schema, LEFT_TO_THE_VALIDATOR) or lists_large_numbers(schema)


def has_any(schema: JsonObject, keywords: Sequence[str]) -> bool:
    return any(keyword in part for part in subschemas(schema) for keyword in keywords)


def lists_large_numbers(schema: JsonObject) -> bool:
    return any(_is_rounded(listed_in(part)) for part in subschemas(schema))


def _is_rounded(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_is_rounded, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_is_rounded, value))
    return isinstance(value, int | float) and abs(value) > LARGEST_EXACT


def _shape_of(value: Any) -> JsonObject:
    """A schema of the value, with any whole number in the place of one that would be rounded."""
    if not _is_rounded(value):
        return {"const": value}
    if isinstance(value, dict):
        properties = {key: _shape_of(each) for key, each in value.items()}
        closed = {"required": list(value), "additionalProperties": False}
        return {"type": "object", "properties": properties, **closed}
    if isinstance(value, list):
        items = list(map(_shape_of, value))
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    return {"type": "integer"}
