"""A schema as people write one, in any draft, put into the one form that the rest of us read.

That form holds only keywords that constrain, and each `$ref` in it is `#` or names a definition.
"""

import json
import re
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin

from replaycert.errors import BadInput
from replaycert.rules.ecma import in_rust, split_look_aheads
from replaycert.wire.v2 import JsonObject

ON_THE_SAME_VALUE = "allOf", "anyOf", "oneOf", "not", "if", "then", "else"
ON_A_PART = (
    "additionalItems",
    "additionalProperties",
    "contains",
    "items",
    "prefixItems",
    "propertyNames",
)
DEPENDENT = "dependentSchemas", "dependencies"
DEFINITIONS = "$defs", "definitions"
BY_NAME = "properties", "patternProperties", *DEPENDENT, *DEFINITIONS
NUMBER_BOUNDS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"
LENGTH_BOUNDS = "maxLength", "maxItems", "maxProperties"
ON_THE_VALUE = (
    *NUMBER_BOUNDS,
    *LENGTH_BOUNDS,
    *("type", "enum", "const", "format", "pattern", "minLength"),
    *("minItems", "uniqueItems", "minContains", "maxContains"),
    *("minProperties", "required", "dependentRequired"),
    *("contentEncoding", "contentMediaType"),
)
REFUSED = "$dynamicRef", "$recursiveRef", "unevaluatedItems", "unevaluatedProperties"
"""They hide work that the limits on a validator's visits do not count."""
HOLD_DATA = "const", "enum", "default", "examples"
DRAFTS = {
    "draft-04": "http://json-schema.org/draft-04/schema#",
    "draft-06": "http://json-schema.org/draft-06/schema#",
    "draft-07": "http://json-schema.org/draft-07/schema#",
    "2019-09": "https://json-schema.org/draft/2019-09/schema",
}
"""Any other `$schema`, or none, is read as 2020-12, with the older spellings allowed."""
LONGEST_NAME, LONGEST_ADDRESS = 200, 2000
"""Longer ones are cut, or each of many parts could hold its own copy of one."""

Location = tuple[str, ...]


class NormalSchema(NamedTuple):
    schema: JsonObject
    """Shared between callers, so it must not be changed."""
    is_reread: bool
    """Whether a reader that knew neither its draft nor its patterns' dialect would misread it."""


def plain(schema: JsonObject) -> JsonObject:
    return read_schema(json.dumps(schema), True).schema


@lru_cache(maxsize=16)
def read_schema(text: str, has_ecma_patterns: bool) -> NormalSchema:
    return _Reader(json.loads(text), has_ecma_patterns).read()


def keys_of(pointer: str) -> Location:
    keys = unquote(pointer).split("/")[1:]
    return tuple(key.replace("~1", "/").replace("~0", "~") for key in keys)


def with_prefix_items(part: JsonObject) -> JsonObject:
    """With a tuple spelt as 2020-12 has it."""
    if not isinstance(part.get("items"), list):
        return part
    names = {"items": "prefixItems", "additionalItems": "items"}
    return {names.get(key, key): held for key, held in part.items() if key != "prefixItems"}


class _References:
    """Finds what a `$ref` means inside one document. Nothing is ever fetched."""

    def __init__(self, root: JsonObject) -> None:
        self._values: dict[Location, Any] = {}
        self._bases: dict[Location, str] = {}
        self._named: dict[tuple[str, str], Location] = {("", ""): ()}
        self._index(root, (), "", is_schema=True)

    def at(self, location: Location) -> Any:
        return self._values[location]

    def target(self, reference: object, source: Location) -> Location:
        shown = repr(str(reference)[:100])
        document, fragment = _joined(self._bases[source], str(reference))
        if not isinstance(reference, str) or (document, "") not in self._named:
            raise BadInput(
                f"the schema's `$ref` {shown} does not lead into the schema itself, as "
                "#/$defs/name does. Nothing is ever fetched"
            )
        # Generators put an `id` on every part, and still mean `#/definitions/name` from the top.
        for each in [document, self._bases[()]] if reference.startswith("#") else [document]:
            found = self._named.get((each, fragment))
            if fragment.startswith("/"):
                found = self._named[each, ""] + keys_of(fragment)
            if found is not None and isinstance(self._values.get(found), dict | bool):
                return found
        raise BadInput(f"the schema's `$ref` {shown} points to nothing. Nothing is ever fetched")

    def _index(self, value: Any, location: Location, base: str, is_schema: bool) -> None:
        self._values[location] = value
        if isinstance(value, list):
            for index, each in enumerate(value):
                self._index(each, (*location, str(index)), base, is_schema)
        if not isinstance(value, dict):
            return
        if is_schema:
            base = self._name(value, location, base)
        self._bases[location] = base
        for key, each in value.items():
            if not (is_schema and key in HOLD_DATA):
                self._index(each, (*location, key), base, not (is_schema and key in BY_NAME))

    def _name(self, part: JsonObject, location: Location, base: str) -> str:
        """Returns the base of the references inside it."""
        own = part.get("$id", part.get("id"))
        if isinstance(own, str):
            base, fragment = _joined(base, own)
            self._named.setdefault((base, ""), location)
            self._named.setdefault((base, fragment), location)
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(part.get(keyword), str):
                self._named.setdefault((base, part[keyword]), location)
        return base


def _joined(base: str, reference: str) -> tuple[str, str]:
    document, _, fragment = reference.partition("#")
    try:
        return (urljoin(base, document)[-LONGEST_ADDRESS:] if document else base), fragment
    except ValueError:
        return document, fragment


class _Reader:
    def __init__(self, root: JsonObject, has_ecma_patterns: bool) -> None:
        self._references = _References(root)
        self._has_ecma_patterns = has_ecma_patterns
        draft = re.search("|".join(DRAFTS), str(root.get("$schema")))
        self._draft = draft[0] if draft else "2020-12"
        self._homes: dict[Location, Location] = {}
        """Where each part that is referred to stands in the result."""
        self._taken: set[Location] = set()
        self._waiting: list[Location] = []
        self._is_reread = False

    def read(self) -> NormalSchema:
        self._read()  # once, to learn which parts are referred to
        return NormalSchema(self._read(), self._is_reread)

    def _read(self) -> JsonObject:
        self._waiting = list(self._homes)
        schema: JsonObject = self._part(())
        while self._waiting:
            location = self._waiting.pop()
            holder, name = self._homes[location]
            schema.setdefault(holder, {})[name] = self._part(location)
        if self._draft in DRAFTS:
            schema["$schema"] = DRAFTS[self._draft]
        return schema

    def _pointer_to(self, location: Location) -> str:
        if not location:
            return "#"
        if location not in self._homes:
            is_definition = len(location) == 2 and location[0] in DEFINITIONS
            holder = location[0] if is_definition else "$defs"
            home = holder, (location[1] if is_definition else ".".join(location))[-LONGEST_NAME:]
            while home in self._taken:
                home = home[0], f"{home[1]}.{len(self._taken)}"
            self._taken.add(home)
            self._homes[location] = home
            self._waiting.append(location)
        holder, name = self._homes[location]
        return f"#/{holder}/{quote(name.replace('~', '~0').replace('/', '~1'))}"

    def _inner(self, location: Location) -> Any:
        held = self._references.at(location)
        if isinstance(held, list):
            return [self._inner((*location, str(index))) for index in range(len(held))]
        if isinstance(held, dict) and location in self._homes:
            return {"$ref": self._pointer_to(location)}
        return self._part(location)

    def _part(self, location: Location) -> Any:
        """What is not valid is passed on, for the validator's library to name."""
        given = self._references.at(location)
        if not isinstance(given, dict):
            return given
        part: JsonObject = {}
        for key, held in given.items():
            if key in REFUSED:
                raise BadInput(f"the schema holds `{key}`, which is not supported")
            if key == "$ref":
                part[key] = self._pointer_to(self._references.target(held, location))
            elif key in ON_THE_SAME_VALUE or key in ON_A_PART:
                part[key] = self._inner((*location, key))
            elif key in DEFINITIONS:
                continue
            elif key in BY_NAME and isinstance(held, dict):
                part[key] = {name: self._inner((*location, key, name)) for name in held}
            elif key in BY_NAME or key in ON_THE_VALUE:
                part[key] = held
        self._drop_what_its_draft_ignores(part)
        if self._has_ecma_patterns:
            self._translate_patterns(part)
        if self._draft != "draft-04":
            _respell_exclusive_bounds(part)
        return part if self._draft in DRAFTS else with_prefix_items(part)

    def _drop_what_its_draft_ignores(self, part: JsonObject) -> None:
        ignored = set()
        if "$ref" in part and self._draft.startswith("draft-"):
            ignored |= part.keys() - {"$ref"}
        if not isinstance(part.get("items"), list):
            ignored.add("additionalItems")
        if self._draft in DRAFTS:
            ignored.add("prefixItems")
        for key in ignored & part.keys():
            self._is_reread = True
            del part[key]

    def _translate_patterns(self, part: JsonObject) -> None:
        named = part.get("patternProperties")
        if isinstance(named, dict):
            translated: JsonObject = {}
            for pattern, held in named.items():
                key = self._in_rust(pattern)
                translated[key] = {"allOf": [translated[key], held]} if key in translated else held
            part["patternProperties"] = translated
        if isinstance(part.get("pattern"), str) and isinstance(part.get("allOf", []), list):
            wanted, unwanted = split_look_aheads(self._in_rust(part["pattern"]))
            part["pattern"] = wanted[0]
            # A look-ahead that is wanted is `not` twice, so that the masks need not meet it.
            tests = [{"not": {"type": "string", "not": {"pattern": each}}} for each in wanted[1:]]
            tests += [{"not": {"type": "string", "pattern": each}} for each in unwanted]
            if tests:
                part["allOf"] = [*part.get("allOf", ()), *tests]

    def _in_rust(self, pattern: str) -> str:
        translated = in_rust(pattern)
        self._is_reread |= translated != pattern
        return translated


def _respell_exclusive_bounds(part: JsonObject) -> None:
    """Draft 4 has them as flags on `minimum` and `maximum`."""
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(part.get(flag), bool):
            is_exclusive = part.pop(flag)
            if is_exclusive and bound in part:
                part[flag] = part.pop(bound)
