"""Finds a ban that no reply of a form could avoid. It follows only what every reply must hold."""

import json
import re
from collections.abc import Callable, Iterator, Sequence

from replaycert.rules.schema import referred, under
from replaycert.wire.v2 import JsonObject

BannedIn = Callable[[str], str | None]
Conflict = tuple[str, str]
"""The ban, and a clause that names the part of the form that holds it."""

BRACKETS = {"object": "{}", "array": "[]", "string": '"'}
UNKNOWN = "\u01c2"
"""Stands for what a regex leaves open. It is a rare letter, so no word is taken to end at it."""
REGEX_PART = re.compile(
    r"""(?P<opening>\((?:\?P?<\w+>|\?[a-zA-Z-]*:)?(?!\?))
    |(?P<nothing>\(\?[a-zA-Z-]*\)|[$^]|\\[Az])
    |(?P<optional>(?:[?*]|\{\s*0*\s*(?:,[\s\d]*)?\})\??)
    |(?P<repeated>(?:\+|\{[\s\d,]*\})\??)
    |(?P<open>\.|\\[pPxuU]\{[^}]*\}|\\[pP].|\\x..|\\u.{4}|\\U.{8}|\\[\w<>]
        |\[\^?+\]?+(?:\\.|[^\[\]\\])*+\])
    |(?P<literal>\\.|[^\[(])
    |(?P<unread>.)""",
    re.VERBOSE | re.DOTALL,
)
IGNORES_SPACES = re.compile(r"\(\?[a-zA-Z-]*x")


def conflict_in_choices(choices: Sequence[str], banned_in: BannedIn) -> Conflict | None:
    if not all(map(banned_in, choices)):
        return None
    clause = f"the rule bans every string of `one_of`, such as {choices[0][:100]!r}"
    return _conflict(banned_in(choices[0]), clause)


def conflict_in_schema(schema: JsonObject, banned_in: BannedIn) -> Conflict | None:
    found: dict[int, Conflict | None] = {}

    def conflict_in(part: JsonObject) -> Conflict | None:
        if id(part) not in found:
            found[id(part)] = None  # while it is looked into, since it may refer to itself
            found[id(part)] = next(filter(None, conflicts_in(part)), None)
        return found[id(part)]

    def conflicts_in(part: JsonObject) -> Iterator[Conflict | None]:
        yield from _own_conflicts(part, banned_in)
        properties = part.get("properties")
        for name in _required(part):
            if isinstance(properties, dict) and isinstance(properties.get(name), dict):
                yield conflict_in(properties[name])
        yield from map(conflict_in, [*under(part, "allOf"), *referred(part, schema)])
        for keyword in ("anyOf", "oneOf"):
            options = part.get(keyword)
            if isinstance(options, list | tuple) and options:
                each = [conflict_in(one) if isinstance(one, dict) else None for one in options]
                yield each[0] if all(each) else None

    try:
        return conflict_in(schema)
    except RecursionError:  # then a run finds it out, and abstains
        return None


def _own_conflicts(part: JsonObject, banned_in: BannedIn) -> Iterator[Conflict | None]:
    kind = str(part.get("type"))
    for bracket in BRACKETS.get(kind, ""):
        yield _conflict(banned_in(bracket), f"the schema requires the type `{kind}`")
    for name in _required(part):
        key = json.dumps(name, ensure_ascii=False)
        yield _conflict(banned_in(f"{key}:"), f"the schema requires the key {name[:100]!r}")
    values = [part["const"]] if "const" in part else part.get("enum")
    if isinstance(values, list | tuple) and values:
        spelt = [json.dumps(value, ensure_ascii=False) for value in values]
        if all(map(banned_in, spelt)):
            others = ", or another banned value of its `enum`" if spelt[1:] else ""
            clause = f"the schema requires {spelt[0][:100]}{others}"
            yield _conflict(banned_in(spelt[0]), clause)


def _required(part: JsonObject) -> list[str]:
    required = part.get("required")
    is_required = part.get("type") == "object" and isinstance(required, list | tuple)
    return list(map(str, part["required"])) if is_required else []


def conflict_in_regex(pattern: str, banned_in: BannedIn) -> Conflict | None:
    """Of a valid pattern. One with nested classes, or that ignores white space, is passed over."""
    parts = [(part.lastgroup, part[0]) for part in REGEX_PART.finditer(pattern)]
    if IGNORES_SPACES.search(pattern) or any(kind == "unread" for kind, _ in parts):
        return None
    return _in_group(iter(parts), banned_in, edge="")[1]


def _in_group(
    parts: Iterator[tuple[str | None, str]], banned_in: BannedIn, edge: str
) -> tuple[str, Conflict | None]:
    """Reads up to the group's end. Gives the text that it forces, and any conflict within it."""
    options: list[list[tuple[str, Conflict | None]]] = [[]]
    for kind, spelt in parts:
        pieces = options[-1]
        if spelt == ")":
            break
        if spelt == "|":
            options.append([])
        elif kind == "opening":
            pieces.append(_in_group(parts, banned_in, edge=UNKNOWN))
        elif kind == "optional":
            pieces[-1:] = [(UNKNOWN, None)]
        elif kind == "repeated" and pieces:
            pieces[-1] = pieces[-1][0] + UNKNOWN, pieces[-1][1]
        elif kind != "nothing":
            pieces.append((spelt[-1] if kind == "literal" else UNKNOWN, None))
    texts = ["".join(text for text, _ in pieces) for pieces in options]
    conflicts = []
    for text, pieces in zip(texts, options, strict=True):
        shown = text.strip(UNKNOWN).replace(UNKNOWN, "…")[:100]
        own = _conflict(banned_in(edge + text + edge), f"the regex forces {shown!r}")
        conflicts.append(own or next((inner for _, inner in pieces if inner), None))
    return UNKNOWN if texts[1:] else texts[0], conflicts[0] if all(conflicts) else None


def _conflict(ban: str | None, clause: str) -> Conflict | None:
    return None if ban is None else (ban, clause)
