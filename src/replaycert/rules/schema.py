"""A JSON Schema: refusing one that could stall a validator, and compiling the rest."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

import jsonschema_rs

from replaycert.errors import BadInput
from replaycert.rules.exact_numbers import MultipleOf, UniqueItems
from replaycert.rules.pattern import check_work
from replaycert.rules.schema_drafts import (
    BY_NAME,
    DEPENDENT,
    ON_A_PART,
    ON_THE_SAME_VALUE,
    keys_of,
    plain,
)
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

RANGES = {
    "integer": ("minimum", "maximum"),
    "number": ("minimum", "maximum"),
    "string": ("minLength", "maxLength"),
    "array": ("minItems", "maxItems"),
    "object": ("minProperties", "maxProperties"),
}


def check_schema(schema: JsonObject) -> None:
    try:
        require_json(schema)
    except ValueError as error:
        raise BadInput(f"the schema cannot be used: {error}") from error
    if len(json.dumps(schema)) > MAX_CHARACTERS:
        raise BadInput(f"a schema may hold {MAX_CHARACTERS:,} characters at most")
    given, schema = schema, plain(schema)
    if isinstance(given.get("schema"), dict) and schema in ({}, {"type": "json_schema"}):
        raise BadInput("the schema is wrapped in an object. Give what its key `schema` holds")
    parts = list(subschemas(schema))
    _check_size(parts)
    try:
        known: dict[int, int | None] = {}
        visits = max(_visits(part, schema, known) for part in parts)
        impossible = _why_impossible(schema, schema, (), set())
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
    """Of a plain schema. Format version 2 was not exact about `multipleOf`."""
    return _compile(json.dumps(schema), is_exact)


def without(schema: JsonObject, keywords: Sequence[str]) -> JsonObject:
    """A plain copy in which no subschema has these keywords."""
    copy: JsonObject = json.loads(json.dumps(plain(schema)))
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
            keywords={"multipleOf": MultipleOf, "uniqueItems": UniqueItems} if is_exact else None,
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


def under(part: JsonObject, *keywords: str) -> Iterator[JsonObject]:
    for keyword in keywords:
        held = part.get(keyword)
        if keyword in BY_NAME and isinstance(held, dict):
            held = list(held.values())
        for each in held if isinstance(held, list | tuple) else [held]:
            if isinstance(each, dict):
                yield each


def subschemas(root: JsonObject) -> Iterator[JsonObject]:
    """Of a plain schema."""
    waiting = [root]
    while waiting:
        part = waiting.pop()
        yield part
        waiting += under(part, *ON_THE_SAME_VALUE, *ON_A_PART, *BY_NAME)


def referred(part: JsonObject, root: JsonObject) -> list[JsonObject]:
    """The root is a plain schema."""
    if "$ref" not in part:
        return []
    target = root
    for key in keys_of(part["$ref"]):
        target = target[key]
    return [target] if isinstance(target, dict) else []


def on_the_same_value(part: JsonObject, root: JsonObject) -> list[JsonObject]:
    return [*under(part, *ON_THE_SAME_VALUE, *DEPENDENT), *referred(part, root)]


def _visits(part: JsonObject, root: JsonObject, known: dict[int, int | None]) -> int:
    """How many subschemas it applies to its own value, at most."""
    if id(part) not in known:
        known[id(part)] = None
        inner = (_visits(each, root, known) for each in on_the_same_value(part, root))
        known[id(part)] = 1 + sum(inner)
    count = known[id(part)]
    if count is None:
        raise BadInput("the schema's `$ref`s go round in a circle")
    return count


def _why_impossible(
    part: JsonObject, root: JsonObject, above: tuple[int, ...], seen: set[int]
) -> str | None:
    """Follows only what every reply must hold."""
    if id(part) in above:
        return "the schema requires an object that holds itself"
    if id(part) in seen:
        return None
    seen.add(id(part))
    low, high = RANGES.get(str(part.get("type")), ("", ""))
    least, most = part.get(low), part.get(high)
    if isinstance(least, int | float) and isinstance(most, int | float) and least > most:
        return f"the schema is unsatisfiable, since a `{low}` is above its `{high}`"
    needed = [*under(part, "allOf"), *referred(part, root)]
    required, properties = part.get("required"), part.get("properties")
    if part.get("type") == "object" and isinstance(required, list | tuple):
        for name in map(str, required):
            if isinstance(properties, dict) and isinstance(properties.get(name), dict):
                needed.append(properties[name])
    causes = (_why_impossible(each, root, (*above, id(part)), seen) for each in needed)
    return next(filter(None, causes), None)
