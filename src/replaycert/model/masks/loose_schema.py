"""A schema as the masks hold it: without what they cannot enforce, or could cut a value by.

Each step only drops a condition that a value must meet, so the result accepts all that the schema
does. That is why `not` and `if` go whole and `oneOf` becomes `anyOf`: under those, a looser part
could make a stricter whole.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from llguidance import LLMatcher

from replaycert.rules.schema import subschemas, under
from replaycert.rules.schema_drafts import (
    DEPENDENT,
    LENGTH_BOUNDS,
    NUMBER_BOUNDS,
    plain,
    read_schema,
    with_prefix_items,
)
from replaycert.rules.schema_places import listed_in
from replaycert.wire.v2 import JsonObject

BOUNDS = *NUMBER_BOUNDS, *LENGTH_BOUNDS
LEFT_TO_THE_VALIDATOR = (
    *BOUNDS,
    *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains"),
    *("propertyNames", "dependentRequired", *DEPENDENT),
)
JOINS = "$ref", "allOf", "anyOf"
LARGEST_EXACT = 2**53
"""llguidance holds numbers as doubles."""
NEEDS_ESCAPE = re.compile(r"(?<!\\)(?:\\\\)*\\u00(?:[01][0-9a-f]|7f)")
r"""In JSON text, a character that only `\u` can spell."""
UNSATISFIABLE = "Unsatisfiable schema"


class _Loose(NamedTuple):
    text: str
    left: frozenset[str]
    """The keywords of which something is left to the validator."""


def loosened(schema: JsonObject) -> JsonObject:
    """A copy in draft 2020-12, each of whose `$ref`s is `#` or names a definition."""
    loose: JsonObject = json.loads(_loosen(json.dumps(schema)).text)
    return loose


def departures(schema: JsonObject) -> list[str]:
    """How the masks differ from llguidance's own for the schema, in none of the schema's words."""
    text = json.dumps(schema)
    names = {"bounds" if each in BOUNDS else each for each in _loosen(text).left}
    found = [f"without {each}" for each in sorted(names)]
    if read_schema(text, True).is_reread:
        found.append("read by its draft")
    if needs_escapes(schema):
        found.append("with escapes")
    return found


def needs_escapes(schema: JsonObject) -> bool:
    """Whether it names a key or a value that holds a control character."""
    return NEEDS_ESCAPE.search(_loosen(json.dumps(schema)).text) is not None


def has_any(schema: JsonObject, keywords: Sequence[str]) -> bool:
    return any(keyword in part for part in subschemas(plain(schema)) for keyword in keywords)


def lists_large_numbers(schema: JsonObject) -> bool:
    return any(_is_rounded(listed_in(part)) for part in subschemas(plain(schema)))


@lru_cache(maxsize=32)
def _loosen(text: str) -> _Loose:
    """A further step is taken only while llguidance refuses the schema."""
    loose = json.loads(json.dumps(read_schema(text, True).schema))
    loose.pop("$schema", None)
    steps: list[Callable[[JsonObject], Iterator[str]]]
    steps = [_drop_unenforced, _drop_key_conditions, _drop_intersections, _drop_sizes]
    left: set[str] = set()
    for step in steps:
        dropped = {name for part in subschemas(loose) for name in step(part)}
        left |= dropped
        if dropped or step is steps[0]:
            refusal = _refusal_of(loose)
            if not refusal or UNSATISFIABLE in refusal:
                break
    return _Loose(json.dumps(loose), frozenset(left))


def _refusal_of(schema: JsonObject) -> str:
    return LLMatcher.validate_grammar(f"start: %json {json.dumps(schema)}")


@lru_cache(maxsize=256)
def _is_enforced(keyword: str, value: str) -> bool:
    return not _refusal_of({"type": "string", keyword: value})


def _drop(part: JsonObject, *keywords: str) -> Iterator[str]:
    for keyword in keywords:
        if keyword in part:
            del part[keyword]
            yield keyword


def _drop_unenforced(part: JsonObject) -> Iterator[str]:
    respelt = dict(with_prefix_items(part))
    part.clear()
    part.update(respelt)
    yield from _drop(part, *LEFT_TO_THE_VALIDATOR)
    for keyword in ("format", "pattern"):
        if keyword in part and not _is_enforced(keyword, part[keyword]):
            yield from _drop(part, keyword)
    if "oneOf" in part:
        _add_alternatives(part, part["oneOf"])
        yield from _drop(part, "oneOf")
    values = listed_in(part)
    if _is_rounded(values):
        del part["const" if "const" in part else "enum"]
        part["allOf"] = [*part.get("allOf", ()), {"anyOf": list(map(_shape_of, values))}]
        yield "bounds"


def _add_alternatives(part: JsonObject, alternatives: list[Any]) -> None:
    if "anyOf" in part:
        part["allOf"] = [*part.get("allOf", ()), {"anyOf": alternatives}]
    else:
        part["anyOf"] = alternatives


def _drop_key_conditions(part: JsonObject) -> Iterator[str]:
    """llguidance takes patterns only if no key can match two, and few cases of `minProperties`."""
    if "patternProperties" in part:
        others = [*part["patternProperties"].values(), part.get("additionalProperties", True)]
        allowed = [each for each in others if each is not False]
        part["additionalProperties"] = {"anyOf": allowed} if allowed else False
    yield from _drop(part, "patternProperties", "minProperties")


def _drop_intersections(part: JsonObject) -> Iterator[str]:
    """Those can multiply, or go round a recursive schema. What names keys is kept, if any does."""
    joins = [each for each in JOINS if each in part]
    own = [each for each in part if each not in (*JOINS, "$defs", "definitions")]
    if "properties" in part or "items" in part:
        yield from _drop(part, *joins)
    elif joins:
        yield from _drop(part, *joins[1:], *own)
    if len(part.get("allOf", ())) > 1:
        naming = (each for each in under(part, "allOf") if "properties" in each or "$ref" in each)
        part["allOf"] = [next(naming, part["allOf"][0])]
        yield "allOf"


def _drop_sizes(part: JsonObject) -> Iterator[str]:
    """What is left that can make a grammar too large."""
    yield from _drop(part, "pattern", "format", "minLength", "minItems")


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
