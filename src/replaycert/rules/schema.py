"""A JSON Schema: refusing one that could stall a validator, and compiling the rest."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import jsonschema_rs

from replaycert.errors import BadInput
from replaycert.rules.exact_numbers import MultipleOf
from replaycert.rules.pattern import check_work
from replaycert.wire.v2 import JsonObject, require_json

MAX_CHARACTERS = 100_000
MAX_SUBSCHEMAS = 2000
MAX_PATTERNS = 32
MAX_PATTERN_TEXT = 20_000
MAX_SHORTHANDS = 512
SHORTHAND = re.compile(r"\\[cdDsSwW]")
"""jsonschema-rs parses a pattern afresh for each of these."""
MAX_REPLY_DEPTH = 64
MAX_VISITS = 10_000
"""How many subschemas one value of a reply may be held against."""

ON_THE_SAME_VALUE = "allOf", "anyOf", "oneOf", "not", "if", "then", "else"
ON_A_PART = (
    "additionalItems",
    "additionalProperties",
    "contains",
    "items",
    "prefixItems",
    "propertyNames",
)
BY_NAME = "properties", "patternProperties", "dependentSchemas", "$defs", "definitions"
REFUSED = (
    "x-guidance",
    "$dynamicRef",
    "$recursiveRef",
    "contentSchema",
    "dependencies",
    "unevaluatedItems",
    "unevaluatedProperties",
)
"""The first would change the masks. The rest hide work that `_Cost` does not count."""
NUMBER_BOUNDS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"
LENGTH_BOUNDS = "maxLength", "maxItems", "maxProperties"
ON_THE_VALUE = (
    *NUMBER_BOUNDS,
    *LENGTH_BOUNDS,
    *("type", "enum", "const", "format", "pattern", "minLength"),
    *("minItems", "uniqueItems", "minContains", "maxContains"),
    *("minProperties", "required", "dependentRequired"),
)
RANGES = {
    "integer": ("minimum", "maximum"),
    "number": ("minimum", "maximum"),
    "string": ("minLength", "maxLength"),
    "array": ("minItems", "maxItems"),
    "object": ("minProperties", "maxProperties"),
}
NOTES = (
    *("$schema", "$id", "id", "$anchor", "$comment", "title", "description", "default"),
    *("examples", "example", "deprecated", "readOnly", "writeOnly", "discriminator"),
    *("contentEncoding", "contentMediaType"),
)
KNOWN = frozenset({"$ref", *ON_THE_SAME_VALUE, *ON_A_PART, *BY_NAME, *ON_THE_VALUE, *NOTES})

Banned = Callable[[str], str | None]


def check_schema(schema: JsonObject, banned_in: Banned) -> None:
    try:
        require_json(schema)
    except ValueError as error:
        raise BadInput(f"the schema cannot be used: {error}") from error
    if len(json.dumps(schema)) > MAX_CHARACTERS:
        raise BadInput(f"a schema may hold {MAX_CHARACTERS:,} characters at most")
    parts = list(subschemas(schema))
    _check_size(parts)
    for part in parts:
        _check_keywords(part)
        if part is not schema:
            _check_no_id(part)
    _check_known(parts)
    try:
        visits = _Cost(schema).visits(schema, MAX_REPLY_DEPTH)
        impossible = _why_impossible(schema, schema, banned_in, (), set())
    except RecursionError as error:
        raise BadInput("the schema's `$ref`s are chained too deeply") from error
    if visits > MAX_VISITS:
        raise BadInput(
            "the schema cannot be checked in linear time: its alternatives multiply through `$ref`"
        )
    if impossible:
        raise BadInput(f"no reply can keep this rule: {impossible}")
    compile_schema(schema)


def compile_schema(schema: JsonObject, is_exact: bool = True) -> jsonschema_rs.Validator:
    """Format version 2 was not exact about `multipleOf`."""
    return _compile(json.dumps(schema), is_exact)


def without(schema: JsonObject, keywords: Sequence[str]) -> JsonObject:
    """A copy in which no subschema has these keywords."""
    copy: JsonObject = json.loads(json.dumps(schema))
    for part in subschemas(copy):
        for keyword in keywords:
            part.pop(keyword, None)
    return copy


@lru_cache(maxsize=8)
def _compile(schema: str, is_exact: bool) -> jsonschema_rs.Validator:
    try:
        return jsonschema_rs.validator_for(
            json.loads(schema),
            validate_formats=True,
            pattern_options=jsonschema_rs.RegexOptions(),
            keywords={"multipleOf": MultipleOf} if is_exact else None,
            offline=True,
        )
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        path = "/".join(map(str, getattr(error, "instance_path", ())))
        place, cause = f" at `{path[:100]}`" if path else "", str(error).splitlines()[0][:300]
        raise BadInput(f"the schema is not valid{place}: {cause}") from error


def _check_size(parts: list[JsonObject]) -> None:
    if len(parts) > MAX_SUBSCHEMAS:
        raise BadInput(f"a schema may hold {MAX_SUBSCHEMAS:,} subschemas at most")
    patterns = [str(part["pattern"]) for part in parts if "pattern" in part]
    for part in parts:
        if isinstance(part.get("patternProperties"), dict):
            patterns += part["patternProperties"]
    if len(set(patterns)) > MAX_PATTERNS:
        raise BadInput(f"a schema may hold {MAX_PATTERNS} different patterns at most")
    if sum(map(len, set(patterns))) > MAX_PATTERN_TEXT:
        raise BadInput(f"a schema's patterns may hold {MAX_PATTERN_TEXT:,} characters in all")
    if sum(len(SHORTHAND.findall(each)) for each in set(patterns)) > MAX_SHORTHANDS:
        raise BadInput(
            f"the schema's patterns would take too long to compile: the limit is {MAX_SHORTHANDS} "
            r"classes such as `\d`. Repeat one with a count, as in `\d{9}`"
        )
    check_work(patterns, "the schema's patterns")


def _check_keywords(part: JsonObject) -> None:
    for keyword in REFUSED:
        if keyword in part:
            raise BadInput(f"the schema holds `{keyword}`, which is not supported")


def _check_known(parts: list[JsonObject]) -> None:
    """JSON Schema ignores any other key, so a misspelt one would certify what was not meant."""
    pointed = {key for part in parts for key in _keys_of(str(part.get("$ref", "")))}
    for key in (key for part in parts for key in part):
        if key in KNOWN or key in pointed or key.startswith("x-"):
            continue
        if isinstance(parts[0].get("schema"), dict):
            raise BadInput("the schema is wrapped in an object. Give what its key `schema` holds")
        raise BadInput(
            f"the schema holds {key[:100]!r}, which is no keyword of JSON Schema and would be "
            "ignored. If it is only a note, begin its name with `x-`"
        )


def _keys_of(reference: str) -> list[str]:
    return [key.replace("~1", "/").replace("~0", "~") for key in unquote(reference).split("/")[1:]]


def _check_no_id(part: JsonObject) -> None:
    """One would change what the pointers under it mean. Draft 4 spells it `id`."""
    for keyword in ("$id", "id"):
        if keyword in part:
            raise BadInput(f"the schema has an `{keyword}` below its top, which is not supported")


def _resolve(reference: object, root: JsonObject) -> object:
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        raise BadInput(
            f"the schema's `$ref` {str(reference)[:100]!r} is not a pointer into itself, such as "
            "#/$defs/name. Nothing is ever fetched"
        )
    found: Any = root
    try:
        for name in _keys_of(reference):
            found = found[int(name)] if isinstance(found, list | tuple) else found[name]
    except (LookupError, TypeError, ValueError) as error:
        raise BadInput(f"the schema's `$ref` {reference[:100]!r} points to nothing") from error
    return found


def under(part: JsonObject, *keywords: str) -> Iterator[JsonObject]:
    for keyword in keywords:
        held = part.get(keyword)
        if keyword in BY_NAME and isinstance(held, dict):
            held = list(held.values())
        for each in held if isinstance(held, list | tuple) else [held]:
            if isinstance(each, dict):
                yield each


def subschemas(root: JsonObject) -> Iterator[JsonObject]:
    """Each once. A pointer may lead to one that stands under no keyword."""
    waiting, seen = [root], set()
    while waiting:
        part = waiting.pop()
        if id(part) not in seen:
            seen.add(id(part))
            yield part
            waiting += under(part, *ON_THE_SAME_VALUE, *ON_A_PART, *BY_NAME)
            waiting += referred(part, root)


def referred(part: JsonObject, root: JsonObject) -> list[JsonObject]:
    target = _resolve(part["$ref"], root) if "$ref" in part else None
    return [target] if isinstance(target, dict) else []


class _Cost:
    """An upper bound on how often a validator visits any one value."""

    def __init__(self, root: JsonObject) -> None:
        self._root = root
        self._known: dict[tuple[int, int], int | None] = {}

    def visits(self, part: JsonObject, depth: int) -> int:
        """Of a value that lies up to `depth` levels further in."""
        key = id(part), depth
        if key not in self._known:
            self._known[key] = None
            self._known[key] = self._count(part, depth)
        known = self._known[key]
        if known is None:
            raise BadInput("the schema's `$ref`s go round in a circle")
        return known

    def _count(self, part: JsonObject, depth: int) -> int:
        same = *under(part, *ON_THE_SAME_VALUE, "dependentSchemas"), *referred(part, self._root)
        total = 1 + sum(self.visits(each, depth) for each in same)
        if depth:
            named = [self.visits(each, depth - 1) for each in under(part, "properties")]
            others = under(part, *ON_A_PART, "patternProperties")
            total += max(named, default=0) + sum(self.visits(each, depth - 1) for each in others)
        return total


def _why_impossible(
    part: JsonObject, root: JsonObject, banned_in: Banned, above: tuple[int, ...], seen: set[int]
) -> str | None:
    """Follows only what every reply must hold."""
    if id(part) in above:
        return "the schema requires an object that holds itself"
    if id(part) in seen:
        return None
    seen.add(id(part))
    values = [part["const"]] if "const" in part else part.get("enum")
    if isinstance(values, list | tuple) and values:
        banned = [banned_in(json.dumps(value, ensure_ascii=False)) for value in values]
        if all(banned):
            return f"`never` bans {banned[0]!r}, which the schema requires"
    low, high = RANGES.get(str(part.get("type")), ("", ""))
    least, most = part.get(low), part.get(high)
    if isinstance(least, int | float) and isinstance(most, int | float) and least > most:
        return f"the schema is unsatisfiable, since a `{low}` is above its `{high}`"
    needed = [*under(part, "allOf"), *referred(part, root)]
    required, properties = part.get("required"), part.get("properties")
    if part.get("type") == "object" and isinstance(required, list | tuple):
        for name in map(str, required):
            if banned_in(name):
                return f"`never` bans {banned_in(name)!r}, and the schema requires the key {name!r}"
            if isinstance(properties, dict) and isinstance(properties.get(name), dict):
                needed.append(properties[name])
    causes = (_why_impossible(each, root, banned_in, (*above, id(part)), seen) for each in needed)
    return next(filter(None, causes), None)
