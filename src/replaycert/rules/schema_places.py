"""What a schema says of the value at one place in a reply."""

from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any, TypeVar

from replaycert.rules.json_place import JsonPath
from replaycert.rules.schema import referred, under
from replaycert.rules.schema_drafts import plain
from replaycert.wire.v2 import JsonObject

ALTERNATIVES = "anyOf", "oneOf"
BOUNDED_TYPES = {"maxLength": "string", "maxItems": "array", "maxProperties": "object"}
DecimalSet = frozenset[Decimal]
Bound = TypeVar("Bound")


def listed_in(part: JsonObject) -> list[Any]:
    """The values of its `const` or `enum`."""
    return [part["const"]] if "const" in part else list(part.get("enum", ()))


def parts_at(schema: JsonObject, path: JsonPath) -> list[JsonObject]:
    """Every subschema that may bear on the value, under any alternative."""
    schema = plain(schema)
    parts = with_alternatives([schema], schema)
    for step in path:
        inner = [each for part in parts for each in _inside(part, step)]
        inner += [{"const": each} for part in parts for each in _listed_inside(part, step)]
        parts = with_alternatives([each for each in inner if isinstance(each, dict)], schema)
    return parts


def listed_numbers(schema: JsonObject, path: JsonPath) -> DecimalSet | None:
    """The only numbers that may stand there. None unless `const` or `enum` settles that."""

    def of(part: JsonObject, path: JsonPath) -> DecimalSet | None:
        if not _has_type_for(part, path, "number", "integer"):
            return frozenset()
        return _numbers_in(part, path) if "const" in part or "enum" in part else None

    return _limit(schema, path, of, lambda all_: frozenset.intersection(*all_), _union)


def longest_at(schema: JsonObject, path: JsonPath, keyword: str) -> int | None:
    """The loosest that this bound on length is there. Negative if no such value may stand."""

    def of(part: JsonObject, path: JsonPath) -> int | None:
        if not _has_type_for(part, path, BOUNDED_TYPES[keyword]):
            return -1
        return int(part[keyword]) if keyword in part and not path else None

    return _limit(schema, path, of, _tightest, _loosest)


def _limit(
    schema: JsonObject,
    path: JsonPath,
    own: Callable[[JsonObject, JsonPath], Bound | None],
    under_all: Callable[[list[Bound]], Bound],
    under_any: Callable[[list[Bound]], Bound],
) -> Bound | None:
    """Joins what each subschema on the way says. None is no limit."""
    schema = plain(schema)
    found: dict[tuple[int, int], Bound | None] = {}
    """A recursive schema comes to one part by many ways."""

    def of_any(parts: list[Any], path: JsonPath) -> Bound | None:
        limits = [of(each, path) for each in parts]
        known = [each for each in limits if each is not None]
        return under_any(known) if len(known) == len(limits) else None

    def of(part: Any, path: JsonPath) -> Bound | None:
        if not isinstance(part, dict):
            return None if part else under_any([])
        if (id(part), len(path)) not in found:
            found[id(part), len(path)] = of_all(part, path)
        return found[id(part), len(path)]

    def of_all(part: JsonObject, path: JsonPath) -> Bound | None:
        limits = [own(part, path)]
        limits += [of(each, path) for each in (*under(part, "allOf"), *referred(part, schema))]
        limits += [of_any(part[keyword], path) for keyword in ALTERNATIVES if keyword in part]
        if path:
            limits.append(of_any(_inside(part, path[0]), path[1:]))
        known = [each for each in limits if each is not None]
        return under_all(known) if known else None

    return of(schema, path)


def _tightest(limits: list[int]) -> int:
    return min(limits)


def _loosest(alternatives: list[int]) -> int:
    return max(alternatives, default=-1)


def _union(alternatives: list[DecimalSet]) -> DecimalSet:
    return frozenset().union(*alternatives)


def _has_type_for(part: JsonObject, path: JsonPath, *kinds: str) -> bool:
    """Whether it admits one of these kinds at the end of the path, as far as its `type` says."""
    if "type" not in part:
        return True
    types = [part["type"]] if isinstance(part["type"], str) else part["type"]
    if not path:
        return any(kind in types for kind in kinds)
    return ("array" if isinstance(path[0], int) else "object") in types


def _numbers_in(part: JsonObject, path: JsonPath) -> DecimalSet:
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


def with_alternatives(waiting: list[JsonObject], root: JsonObject) -> list[JsonObject]:
    found: dict[int, JsonObject] = {}
    while waiting:
        part = waiting.pop()
        if id(part) not in found:
            found[id(part)] = part
            waiting += [*under(part, "allOf", *ALTERNATIVES), *referred(part, root)]
    return list(found.values())
