"""A loosened schema in normal form: each value is one of some scalars, lists and objects.

`allOf` and `$ref` are merged and `anyOf` is multiplied out, so llguidance and the mask of keys
read the same alternatives.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from replaycert.rules.schema import referred
from replaycert.wire.v2 import JsonObject

MOST_ALTERNATIVES = 2048
MOST_SHAPES = 20_000
"""Past either, further choices are left to the validator."""
SCALARS = "string", "number", "integer", "boolean", "null"
ANY_SCALAR = {"type": SCALARS}
ON_A_STRING = "pattern", "format", "minLength"
SHAPING = frozenset(
    {"type", "const", "enum", *ON_A_STRING, "prefixItems", "items", "minItems"}
    | {"properties", "patternProperties", "additionalProperties", "required", "minProperties"}
)
KINDS = {str: "string", float: "number", int: "integer", bool: "boolean", type(None): "null"}

Matches = Callable[[str, bytes], bool]
"""Whether a pattern matches a key, which is spelt with its quotes."""


@dataclass(eq=False)
class ValueShapes:
    shapes: list["Shape"] = field(default_factory=list)
    """None are left if no value can stand here."""


@dataclass(eq=False)
class ScalarShape:
    kinds: list[str]
    listed: dict[bytes, Any] | None
    """The values of a `const` or an `enum`, by their spellings."""
    on_a_string: list[JsonObject]

    @property
    def schema(self) -> JsonObject:
        schema: JsonObject = {"type": self.kinds}
        if self.listed is not None:
            schema["enum"] = list(self.listed.values())
        return schema | {"allOf": self.on_a_string} if self.on_a_string else schema


@dataclass(eq=False)
class ArrayShape:
    first: list[ValueShapes]
    others: ValueShapes
    least: int

    def item(self, index: int) -> ValueShapes:
        return self.first[index] if index < len(self.first) else self.others


@dataclass(eq=False)
class ObjectShape:
    named: dict[bytes, ValueShapes]
    """By the spellings of the keys, in the schema's order."""
    patterned: dict[str, ValueShapes]
    others: ValueShapes
    required: frozenset[bytes]
    least: int


Shape = ScalarShape | ArrayShape | ObjectShape


def spelt(value: Any) -> bytes:
    if isinstance(value, float):
        return (str(int(value)) if value.is_integer() else f"{Decimal(repr(value)):f}").encode()
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f").encode()


class Shapes:
    def __init__(self, schema: JsonObject, matches: Matches) -> None:
        self._schema, self._matches = schema, matches
        self._values: dict[frozenset[int], ValueShapes] = {}
        self._waiting: list[tuple[ValueShapes, list[Any]]] = []
        self._literals: dict[int, JsonObject] = {}
        self._merged: dict[frozenset[int], list[Shape]] = {}
        self._count = 0
        self.anything = self._value([])
        self.root = self._value([schema])
        while self._waiting:
            value, parts = self._waiting.pop()
            for merged in self._alternatives(parts):
                key = frozenset(id(part) for part in merged if not SHAPING.isdisjoint(part))
                if key not in self._merged:  # so that all the pointers to a part share its shapes
                    self._merged[key] = list(self._shapes(merged))
                value.shapes += self._merged[key]
            self._count += len(value.shapes)
        self._drop_the_impossible()

    def _value(self, parts: list[Any]) -> ValueShapes:
        """The one that keeps all these subschemas. Its shapes are filled in later."""
        parts = [part for part in parts if part is not True and part != {}]
        key = frozenset(map(id, parts))
        if key not in self._values:
            self._values[key] = ValueShapes()
            self._waiting.append((self._values[key], parts))
        return self._values[key]

    def _alternatives(self, parts: list[Any]) -> Iterator[list[JsonObject]]:
        """Each is the subschemas that hold together, once every choice is made."""
        branches: list[tuple[dict[int, JsonObject], list[Any]]] = [({}, parts[::-1])]
        room = MOST_ALTERNATIVES if self._count < MOST_SHAPES else 0
        while branches:
            held, waiting = branches.pop()
            while waiting:
                part = waiting.pop()
                if part is False:
                    break
                if isinstance(part, list) and len(part) - 1 <= room:
                    room -= len(part) - 1
                    branches += [(dict(held), [*waiting, each]) for each in reversed(part)]
                    break
                if isinstance(part, dict) and id(part) not in held:
                    held[id(part)] = part
                    waiting += self._beside(part)[::-1]
            else:
                yield list(held.values())

    def _beside(self, part: JsonObject) -> list[Any]:
        """What else holds of the same value. A list is a choice."""
        beside = [*referred(part, self._schema), *part.get("allOf", ())]
        if "anyOf" in part:
            beside.append(part["anyOf"])
        for values in _listings(part):
            literals = [self._literal(each) for each in values if type(each) not in KINDS]
            if literals:
                beside.append([ANY_SCALAR, *literals])
        return beside

    def _literal(self, value: Any) -> JsonObject:
        """The schema of just this list or object. It is kept, since parts are told by `id`."""
        if id(value) not in self._literals:
            schema: JsonObject
            if isinstance(value, dict):
                named = {key: {"const": each} for key, each in value.items()}
                schema = {"type": "object", "properties": named, "required": list(value)}
            else:
                items = [{"const": each} for each in value]
                schema = {"type": "array", "prefixItems": items, "minItems": len(items)}
            self._literals[id(value)] = schema | {"items": False, "additionalProperties": False}
        return self._literals[id(value)]

    def _shapes(self, parts: list[JsonObject]) -> Iterator[Shape]:
        kinds = {*SCALARS, "array", "object"}
        for part in parts:
            if "type" in part:
                given = [part["type"]] if isinstance(part["type"], str) else part["type"]
                kinds &= {*given, "integer"} if "number" in given else set(given)
            for values in _listings(part):
                if all(type(each) in KINDS for each in values):
                    kinds &= set(SCALARS)
        scalar = _scalar(parts, [kind for kind in SCALARS if kind in kinds])
        if scalar.kinds and scalar.listed != {}:
            yield scalar
        if "array" in kinds:
            yield self._array(parts)
        if "object" in kinds:
            yield self._object(parts)

    def _array(self, parts: list[JsonObject]) -> ArrayShape:
        items = [(part.get("prefixItems", []), part.get("items", True)) for part in parts]

        def item(index: int) -> ValueShapes:
            return self._value([first[index] if first[index:] else rest for first, rest in items])

        size = max((len(first) for first, _ in items), default=0)
        return ArrayShape(list(map(item, range(size))), item(size), _least(parts, "minItems"))

    def _object(self, parts: list[JsonObject]) -> ObjectShape:
        required = [name for part in parts for name in part.get("required", ())]
        names = [name for part in parts for name in part.get("properties", ())]
        named = {
            spelt(name): self._value([each for part in parts for each in self._of_key(part, name)])
            for name in dict.fromkeys(names + required)
        }
        patterned = {
            pattern: self._value([_of_pattern(part, pattern) for part in parts])
            for owner in parts
            for pattern in owner.get("patternProperties", ())
        }
        others = self._value([part.get("additionalProperties", True) for part in parts])
        least = _least(parts, "minProperties")
        return ObjectShape(named, patterned, others, frozenset(map(spelt, required)), least)

    def _of_key(self, part: JsonObject, name: str) -> list[Any]:
        patterned = part.get("patternProperties", {}).items()
        found = [each for pattern, each in patterned if self._matches(pattern, spelt(name))]
        if name in part.get("properties", ()):
            found.append(part["properties"][name])
        return found or [part.get("additionalProperties", True)]

    def _drop_the_impossible(self) -> None:
        """So that no reply is led into a value that it could not finish."""
        values, possible = list(self._values.values())[::-1], set[ValueShapes]()
        before = -1
        while before < len(possible):
            before = len(possible)
            for value in values:
                if any(_is_possible(shape, possible) for shape in value.shapes):
                    possible.add(value)
        for value in values:
            value.shapes = [shape for shape in value.shapes if _is_possible(shape, possible)]


def _is_possible(shape: Shape, possible: set[ValueShapes]) -> bool:
    if isinstance(shape, ArrayShape):
        return possible.issuperset([*shape.first, shape.others][: shape.least])
    if isinstance(shape, ObjectShape):
        is_open = not possible.isdisjoint([shape.others, *shape.patterned.values()])
        usable = {key for key, value in shape.named.items() if value in possible}
        return shape.required <= usable and (is_open or len(usable) >= shape.least)
    return True


def _scalar(parts: list[JsonObject], kinds: list[str]) -> ScalarShape:
    listed: dict[bytes, Any] | None = None
    for values in (values for part in parts for values in _listings(part)):
        own = {spelt(each): each for each in values if _kind_of(each) in kinds}
        listed = {text: each for text, each in own.items() if listed is None or text in listed}
    on_a_string = [{key: part[key]} for part in parts for key in ON_A_STRING if key in part]
    return ScalarShape(kinds, listed, on_a_string if "string" in kinds else [])


def _kind_of(value: Any) -> str | None:
    return "integer" if isinstance(value, float) and value.is_integer() else KINDS.get(type(value))


def _listings(part: JsonObject) -> Iterator[list[Any]]:
    if "const" in part:
        yield [part["const"]]
    if "enum" in part:
        yield part["enum"]


def _of_pattern(part: JsonObject, pattern: str) -> Any:
    """What holds of every key that matches it, and that no part names."""
    if part.get("patternProperties"):
        return part["patternProperties"].get(pattern, True)
    return part.get("additionalProperties", True)


def _least(parts: list[JsonObject], keyword: str) -> int:
    return max((int(part.get(keyword, 0)) for part in parts), default=0)
