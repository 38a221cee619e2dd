"""A schema under which llguidance takes an object's keys in any order, each with its own values.

llguidance fixes the order of `properties` but not of `patternProperties`, so names become
patterns. It then knows of no repeated key and no missing one, which keys.py forbids.
"""

import json
from collections import defaultdict
from typing import Any

from llguidance import LLMatcher

from replaycert.errors import BadInput
from replaycert.model.masks.shapes import ArrayShape, ObjectShape, ScalarShape, Shapes, ValueShapes
from replaycert.model.masks.token_bytes import TokenBytes
from replaycert.wire.v2 import JsonObject

MOST_PATTERNS = 64
"""llguidance compares every two. Past so many in one object, keys share a choice of values."""


class AnyOrder:
    def __init__(self, token_bytes: TokenBytes, loose_schema: JsonObject) -> None:
        self.token_bytes = token_bytes
        self._matchers: dict[str, LLMatcher] = {}
        self._shapes = Shapes(loose_schema, self.matches)
        self.root = self._shapes.root
        if not self.root.shapes:
            raise BadInput("no reply can keep this rule: the schema is unsatisfiable")
        self._names: dict[ArrayShape | ObjectShape, str] = {}
        self._waiting: list[ArrayShape | ObjectShape] = []
        self._enums: dict[tuple[bytes, ...], str] = {}
        self._definitions: JsonObject = {}
        top = self._of([self.root])
        while self._waiting:
            shape = self._waiting.pop()
            written = self._array(shape) if isinstance(shape, ArrayShape) else self._object(shape)
            self._definitions[self._names[shape]] = written
        self.schema: JsonObject = {**top, "$defs": self._definitions}

    def matches(self, pattern: str, text: bytes) -> bool:
        return self.begins({"type": "string", "pattern": pattern}, text)

    def begins(self, schema: JsonObject, text: bytes) -> bool:
        """Whether a string of this schema is or begins with the text, which has its quotes."""
        source = json.dumps(schema)
        if source not in self._matchers:
            grammar = f'%llguidance {{"no_forcing": true}}\nstart: %json {source}'
            self._matchers[source] = LLMatcher(self.token_bytes.tokenizer, grammar, log_level=0)
        tokens = list(self.token_bytes.usual_tokens(text))
        return self._matchers[source].deep_copy().validate_tokens(tokens) == len(tokens)

    def _of(self, values: list[ValueShapes]) -> Any:
        """The schema of any of them."""
        if self._shapes.anything in values:
            return {}
        shapes = dict.fromkeys(shape for value in values for shape in value.shapes)
        choices = [self._scalar(s) if isinstance(s, ScalarShape) else self._ref(s) for s in shapes]
        if not choices:
            return False
        return {"anyOf": choices} if choices[1:] else choices[0]

    def _scalar(self, shape: ScalarShape) -> JsonObject:
        """An `enum` is written once, however many keys share it."""
        if shape.listed is None or shape.on_a_string:
            return shape.schema
        name = self._enums.setdefault(tuple(shape.listed), f"enum{len(self._enums)}")
        self._definitions[name] = shape.schema
        return {"$ref": f"#/$defs/{name}"}

    def _ref(self, shape: ArrayShape | ObjectShape) -> JsonObject:
        if shape not in self._names:
            self._names[shape] = str(len(self._names))
            self._waiting.append(shape)
        return {"$ref": f"#/$defs/{self._names[shape]}"}

    def _array(self, shape: ArrayShape) -> JsonObject:
        schema = {"type": "array", "items": self._of([shape.others]), "minItems": shape.least}
        first = [self._of([each]) for each in shape.first]
        return schema | {"prefixItems": first} if first else schema

    def _object(self, shape: ObjectShape) -> JsonObject:
        values = {pattern: [value] for pattern, value in shape.patterned.items()}
        alike = defaultdict(list)
        for key, value in shape.named.items():
            pattern = next((each for each in shape.patterned if self.matches(each, key)), None)
            if pattern is None:
                alike[json.dumps(self._of([value]))].append(key)
            else:  # llguidance takes no patterns that overlap
                values[pattern].append(value)
        groups = list(alike.values())
        for start in range(min(len(groups), MOST_PATTERNS)):
            shared = groups[start::MOST_PATTERNS]
            names = "|".join(_escaped(key) for keys in shared for key in keys)
            values[f"^({names})$"] = [shape.named[keys[0]] for keys in shared]
        return {
            "type": "object",
            "patternProperties": {pattern: self._of(each) for pattern, each in values.items()},
            "additionalProperties": self._of([shape.others]),
        }


def _escaped(key: bytes) -> str:
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in json.loads(key))
