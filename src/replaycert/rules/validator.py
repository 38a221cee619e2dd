"""The second judge of a reply. It shares no code with the masks, and is linear in time."""

import json
import math
from collections.abc import Iterator

from replaycert.errors import BadInput
from replaycert.rules.pattern import compile_pattern
from replaycert.rules.rule import Rule
from replaycert.rules.schema import MAX_REPLY_DEPTH, compile_schema
from replaycert.wire.v2 import JsonObject

MAX_REPLY_CHARACTERS = 2**17
"""No model's reply is longer, and a forged one must not stall the verifier."""
BETWEEN_STRINGS = "\ud800"
"""No banned string holds it, since it is not valid text."""


def breach(rule: Rule, text: str) -> str | None:
    """The key of the rule that a text breaks, if any."""
    try:
        rule.check()  # a forged log could hold one that would stall what follows
    except BadInput:
        return "rule"
    if len(text) > MAX_REPLY_CHARACTERS:
        return "max_tokens"
    if rule.banned_in(text):
        return "never"
    if rule.has_stop(text):
        return "stop"
    if rule.one_of is not None and text not in rule.one_of:
        return "one_of"
    if rule.regex is not None and not compile_pattern(rule.regex)(text):
        return "regex"
    if rule.json_schema is not None:
        return _breach_in_json(rule, rule.json_schema, text)
    return None


def _breach_in_json(rule: Rule, schema: JsonObject, text: str) -> str | None:
    try:
        # As pairs, so that a key which is given twice hides neither of its values.
        strings = list(_strings(json.loads(text, object_pairs_hook=tuple), 0))
        value = json.loads(text, parse_constant=_finite_number, parse_float=_finite_number)
        is_valid = compile_schema(schema)(value)
    except (ValueError, RecursionError):
        return "json_schema"
    if not is_valid:
        return "json_schema"
    return "never" if rule.banned_in(BETWEEN_STRINGS.join(strings)) else None


def _strings(value: object, depth: int) -> Iterator[str]:
    if depth > MAX_REPLY_DEPTH:
        raise ValueError("it is nested too deeply")
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, depth + 1)
    elif isinstance(value, tuple):
        for key, item in value:
            yield key
            yield from _strings(item, depth + 1)


def _finite_number(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return float(text)
