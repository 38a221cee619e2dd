"""Whether the beginning of a JSON reply is already longer than its schema lets it be."""

import re
from collections.abc import Iterator

from replaycert.rules.json_place import JsonPath, JsonPlace, JsonReader
from replaycert.rules.refusal import Refusal
from replaycert.rules.schema_places import longest_at, parts_at
from replaycert.wire.v2 import JsonObject

ESCAPE = re.compile(r"(?:\\u[0-9a-fA-F]{0,4})+|\\.?")


def overrun(schema: JsonObject, text: str) -> Refusal | None:
    """It spares a run the rest of a reply that the validator would refuse for its length."""
    return overrun_at(schema, JsonReader().place(text))


def overrun_at(schema: JsonObject, place: JsonPlace) -> Refusal | None:
    for keyword, path, size in _sizes(place):
        most = longest_at(schema, path, keyword)
        if most is not None and 0 <= most < size:
            return Refusal("length", f"it breaks `{keyword}` {most} at `{_name(schema, path)}`")
    return None


def _name(schema: JsonObject, path: JsonPath) -> str:
    """A key that the schema does not name is the reply's own, and is not released."""
    steps = []
    for depth, step in enumerate(path):
        parts = parts_at(schema, path[:depth])
        is_named = any(step in part.get("properties", ()) for part in parts)
        steps.append(str(step) if is_named else "*")
    return "/" + "/".join(steps)[:300]


def _sizes(place: JsonPlace) -> Iterator[tuple[str, JsonPath, int]]:
    """The least that the open string, and the list or object around it, will come to."""
    if place.at == "string":
        yield "maxLength", place.path, len(ESCAPE.sub("x", place.begun)) - 1
    if place.keys:
        yield "maxProperties", place.path[:-1], len(set(place.keys))
    elif place.path and isinstance(place.path[-1], int) and place.path[-1] > 0:
        yield "maxItems", place.path[:-1], place.path[-1] + 1
