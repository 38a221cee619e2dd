"""A schema as the outline of a reply. Shown only the schema, a small model repeats it."""

from typing import Any

from replaycert.daemon.chat.tools import as_json
from replaycert.rules.schema import under
from replaycert.rules.schema_drafts import plain
from replaycert.rules.schema_places import ALTERNATIVES, with_alternatives
from replaycert.wire.v2 import JsonObject

MOST_DEPTH = 4
MOST_KEYS = 200
"""At any one depth."""
ANY = "..."
SPELLINGS = {"date": "YYYY-MM-DD", "date-time": "YYYY-MM-DDThh:mm:ssZ"}
"""Without one, a small model begins a date as its prompt does, with the day or the month."""


def outline(schema: JsonObject) -> str:
    """Such as {"age": ..., "pets": ["...", ...]}. The schema must have been checked."""
    root = plain(schema)

    def of(here: list[JsonObject], depth: int, room: int) -> str:
        parts = with_alternatives(here, root)[::-1] if depth < MOST_DEPTH else []
        named = [part for part in parts if part.get("properties")]
        if named:
            keys = sum(len(part["properties"]) for part in named)
            if keys > room or (len(named) > 1 and not _are_alternatives(parts)):
                return ANY
            return " or ".join(of_object(each["properties"], depth, room // keys) for each in named)
        types = [part.get("type") for part in parts]
        if "array" in types:
            return f"[{of(_first_items(parts), depth + 1, room)}, {ANY}]"
        values = [each for part in parts for each in under(part, "additionalProperties")]
        if values:
            return f"{{{as_json(ANY)}: {of(values, depth + 1, room)}, {ANY}}}"
        return _single_value(parts)

    def of_object(properties: dict[str, Any], depth: int, room: int) -> str:
        pairs = (
            f"{as_json(key)}: {of([] if part is True else [part], depth + 1, room)}"
            for key, part in properties.items()
            if part is not False
        )
        return "{" + ", ".join(pairs) + "}"

    return of([root], 0, MOST_KEYS)


def _are_alternatives(parts: list[JsonObject]) -> bool:
    """Whether each part that names keys names all of one object's."""
    for part in parts:
        ways = [key for key in ("properties", "$ref", *ALTERNATIVES) if key in part]
        if len(ways) + len(part.get("allOf", ())) > 1:
            return False
    return True


def _first_items(parts: list[JsonObject]) -> list[JsonObject]:
    firsts = (next(under(part, "prefixItems", "items"), None) for part in parts)
    return [each for each in firsts if each is not None]


def _single_value(parts: list[JsonObject]) -> str:
    if len(parts) == 1 and isinstance(parts[0].get("const"), str):
        return as_json(parts[0]["const"])
    for name, spelling in SPELLINGS.items():
        if any(part.get("format") == name for part in parts):
            return as_json(spelling)
    return as_json(ANY) if any(part.get("type") == "string" for part in parts) else ANY
