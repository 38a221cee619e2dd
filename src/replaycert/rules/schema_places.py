"""What a schema says of the value at one place in a reply."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from replaycert.rules.json_place import Path
from replaycert.rules.schema import referred, under
from replaycert.wire.v2 import JsonObject

ALTERNATIVES = "anyOf", "oneOf"
Numbers = frozenset[Decimal]


def listed_in(part: JsonObject) -> list[Any]:
    """The values of its `const` or `enum`."""
    return [part["const"]] if "const" in part else list(part.get("enum", ()))


def parts_at(schema: JsonObject, path: Path) -> list[JsonObject]:
    """Every subschema that may bear on the value, under any alternative."""
    parts = _with_alternatives([schema], schema)
    for step in path:
        inner = [each for part in parts for each in _inside(part, step)]
        inner += [{"const": each} for part in parts for each in _listed_inside(part, step)]
        parts = _with_alternatives([each for each in inner if isinstance(each, dict)], schema)
    return parts


def listed_numbers(schema: JsonObject, path: Path) -> Numbers | None:
    """The only numbers that may stand there. None unless `const` or `enum` settles that."""

    def of(part: Any, path: Path) -> Numbers | None:
        if not isinstance(part, dict):
            return None if part else frozenset()
        limits = [of(each, path) for each in (*under(part, "allOf"), *referred(part, schema))]
        for keyword in ALTERNATIVES:
            if keyword in part:
                limits.append(_union([of(each, path) for each in part[keyword]]))
        if path:
            limits.append(_union([of(each, path[1:]) for each in _inside(part, path[0])]))
        if not _has_type_for(part, path):
            limits.append(frozenset())
        if "const" in part or "enum" in part:
            limits.append(_numbers_in(part, path))
        known = [each for each in limits if each is not None]
        return frozenset.intersection(*known) if known else None

    return of(schema, path)


def _union(alternatives: list[Numbers | None]) -> Numbers | None:
    known = [each for each in alternatives if each is not None]
    return frozenset().union(*known) if len(known) == len(alternatives) else None


def _has_type_for(part: JsonObject, path: Path) -> bool:
    if "type" not in part:
        return True
    types = [part["type"]] if isinstance(part["type"], str) else part["type"]
    if not path:
        return "number" in types or "integer" in types
    return ("array" if isinstance(path[0], int) else "object") in types


def _numbers_in(part: JsonObject, path: Path) -> Numbers:
    values = listed_in(part)
    for step in path:
        values = list(_listed_inside({"enum": values}, step))
    return frozenset(Decimal(repr(each)) for each in values if type(each) in (int, float))


def _inside(part: JsonObject, step: str | int) -> list[Any]:
    """The subschemas of an item or a property. One of them at least applies."""
    if isinstance(step, int):
        first, others = part.get("prefixItems", ()), part.get("items", True)
        if isinstance(others, list | tuple):  # as in the older drafts
            first, others = others, part.get("additionalItems", True)
        return [first[step] if step < len(first) else others]
    if step in part.get("properties", {}):
        return [part["properties"][step]]
    return [*part.get("patternProperties", {}).values(), part.get("additionalProperties", True)]


def _listed_inside(part: JsonObject, step: str | int) -> Iterator[Any]:
    for value in listed_in(part):
        if isinstance(value, dict) and step in value:
            yield value[step]
        elif isinstance(value, list | tuple) and isinstance(step, int):
            yield from value[step : step + 1]


def _with_alternatives(waiting: list[JsonObject], root: JsonObject) -> list[JsonObject]:
    found: dict[int, JsonObject] = {}
    while waiting:
        part = waiting.pop()
        if id(part) not in found:
            found[id(part)] = part
            waiting += [*under(part, "allOf", *ALTERNATIVES), *referred(part, root)]
    return list(found.values())
