"""A schema as the outline of a reply. Shown only the schema, a small model repeats it."""

from replaycert.daemon.chat.tools import as_json
from replaycert.rules.json_place import Path
from replaycert.rules.schema_places import parts_at
from replaycert.wire.v2 import JsonObject

MOST_DEPTH = 4
MOST_KEYS = 200
"""At any one depth."""
ANY = "..."
DATE = "YYYY-MM-DD"
"""Without it, a small model begins a date as its prompt does, with the day or the month."""


def outline(schema: JsonObject, path: Path = (), room: int = MOST_KEYS) -> str:
    """Such as {"age": ..., "pets": ["...", ...]}. The schema must have been checked."""
    parts = parts_at(schema, path) if len(path) < MOST_DEPTH else []
    named = [part["properties"] for part in parts if part.get("properties")]
    if len(named) == 1 and len(named[0]) <= room:
        room //= len(named[0])
        pairs = (f"{as_json(key)}: {outline(schema, (*path, key), room)}" for key in named[0])
        return "{" + ", ".join(pairs) + "}"
    types = [] if named else [part.get("type") for part in parts]
    if "array" in types:
        return f"[{outline(schema, (*path, 0), room)}, {ANY}]"
    if any(part.get("format") == "date" for part in parts):
        return as_json(DATE)
    return as_json(ANY) if "string" in types else ANY
