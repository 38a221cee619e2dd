"""The second judge of a reply. It shares no code with the masks, and is linear in time."""

import json
import math
from typing import Any

from jsonschema_rs import ValidationError, ValidationErrorKind

from replaycert.errors import BadInput
from replaycert.rules.bans_v2 import banned_in_version_2
from replaycert.rules.call_reader import CallReader
from replaycert.rules.exact_numbers import exact_number
from replaycert.rules.pattern import compile_pattern
from replaycert.rules.refusal import Refusal
from replaycert.rules.rule import Rule
from replaycert.rules.schema import MAX_REPLY_DEPTH, compile_schema, without
from replaycert.rules.schema_drafts import LENGTH_BOUNDS, plain, read_schema
from replaycert.rules.schema_visits import MAX_REPLY_VISITS, is_quick_to_judge
from replaycert.wire.codec import LATEST
from replaycert.wire.v2 import MAX_TOOLS, JsonObject

MAX_REPLY_CHARACTERS = 2**23
"""Eight for each token of the longest reply. A forged one must not stall the verifier."""
MAX_CHARACTERS_IN_VERSION_2 = 2**17
MAX_ERROR_CHARACTERS, ERROR_OVERHEAD = 10_000_000, 2000
"""Each visit may make an error that copies the reply. Past this, no keyword is named."""


class _RepeatedKey(ValueError):
    pass


def breach(
    rule: Rule, text: str, before: str = "", version: int = LATEST, begun_json: str = ""
) -> str | None:
    """The key of the rule that a text breaks, if any. A ban may begin in the text `before` it.

    A schema holds for any `begun_json` and the text together.

    Format version 2 was not exact: it rounded numbers, let a key be repeated, left a
    schema's patterns untranslated, limited visits only for each value, and normalised no text.
    """
    key = breach_in_free_text(rule, text, before, version)
    if key:
        return key
    if rule.has_stop(text):
        return "stop"
    if rule.calls and has_call(rule, text):
        return "calls" if _refusal_of_calls(rule, text) else None
    if rule.one_of is not None and text not in rule.one_of:
        return "one_of"
    if rule.regex is not None and not compile_pattern(rule.regex)(text):
        return "regex"
    if rule.json_schema is not None:
        return _breach_in_json(rule.json_schema, begun_json + text, is_exact=version > 2)
    return None


def breach_in_free_text(
    rule: Rule, text: str, before: str = "", version: int = LATEST
) -> str | None:
    """In a text that is held to the bans, and to no form and no `stop`, as reasoning is."""
    try:
        rule.check_limits()  # a forged log could hold one that would stall what follows
    except BadInput:
        return "rule"
    if len(text) > (MAX_REPLY_CHARACTERS if version > 2 else MAX_CHARACTERS_IN_VERSION_2):
        return "max_tokens"
    if version < 3:
        return "never" if banned_in_version_2(rule.never, text) else None
    ban = rule.banned_in(text, before)
    return None if ban is None else rule.key_of(ban)


def refusal_of(rule: Rule, text: str, key: str) -> Refusal:
    """The breach of this key, with its cause. It is one of `length` if that is its only fault."""
    if key == "max_tokens":
        return Refusal("length", f"it has more than {MAX_REPLY_CHARACTERS:,} characters")
    if key == "calls" and (refusal := _refusal_of_calls(rule, text)):
        return refusal
    if key != "json_schema" or rule.json_schema is None:
        return Refusal("validator", f"it breaks the rule's `{key}`")
    schema = plain(rule.json_schema)
    try:
        value = _value_of(text, is_exact=True)
        _check_depth(json.loads(text, object_pairs_hook=tuple), 0)
    except _RepeatedKey:
        return Refusal("validator", "an object gives one key twice")
    except (ValueError, RecursionError):
        return Refusal("validator", "it is not JSON of finite numbers and bounded depth")
    if not is_quick_to_judge(schema, value, MAX_REPLY_VISITS):
        return Refusal("validator", "it would be held against too many subschemas")
    unbounded = without(schema, LENGTH_BOUNDS)
    if not is_quick_to_judge(schema, value, MAX_ERROR_CHARACTERS // (len(text) + ERROR_OVERHEAD)):
        if compile_schema(unbounded).is_valid(value):
            return Refusal("length", "it breaks a bound on length")
        return Refusal("validator", "the schema does not accept it")
    for error in compile_schema(unbounded).iter_errors(value):
        return Refusal("validator", _cause(error))
    for error in compile_schema(schema).iter_errors(value):
        return Refusal("length", _cause(error))
    return Refusal("validator", "the schema does not accept it")


def has_call(rule: Rule, text: str) -> bool:
    """Whether one has opened, as it has from the start where one is required."""
    return rule.calls is not None and CallReader(rule).opening(text) is not None


def _refusal_of_calls(rule: Rule, text: str) -> Refusal | None:
    reader = CallReader(rule)
    reading = reader.read(text)
    if reading is None or not reading.is_whole:
        return Refusal("validator", "it does not end in whole calls to its tools")
    if len(reading.spans) > MAX_TOOLS:
        return Refusal("length", f"it makes more than {MAX_TOOLS} calls")
    for span in reading.spans:
        name, arguments = reader.call(span, text)
        if fault := reader.fault_of(name):
            return Refusal("validator", f"`{name}` is called, and cannot be checked: {fault}")
        schema = reader.schema_of(name)
        if not arguments.startswith("{") or _breach_in_json(schema, arguments, is_exact=True):
            reason, cause = refusal_of(Rule(json_schema=schema), arguments, "json_schema")
            return Refusal(reason, f"in a call to `{name}`, {cause}")
        values = [text[start:end] for _, start, end in span.arguments] or [arguments]
        if any(map(rule.banned_in, values)):  # each by itself, so that its escapes are read
            return Refusal("validator", f"a call to `{name}` breaks a ban")
    return None


def _cause(error: ValidationError) -> str:
    """The place is given in the schema, since the reply's own keys are not released."""
    alternatives = [errors for errors in getattr(error.kind, "context", ()) if errors]
    if alternatives and not isinstance(error.kind, ValidationErrorKind.OneOfMultipleValid):
        return _cause(min(alternatives, key=_unlikeness)[0])
    *place, keyword = map(str, error.schema_path or ["false"])
    return f"it breaks `{keyword[:100]}` at `{'/'.join(['#', *place])[:300]}` of the schema"


def _unlikeness(errors: list[ValidationError]) -> tuple[int, int]:
    """Least for the alternative that the reply was meant to be, such as the tool it names."""
    return sum(error.kind.name in ("type", "const", "required") for error in errors), len(errors)


def _value_of(text: str, is_exact: bool) -> Any:
    if not is_exact:
        return json.loads(text, parse_constant=_finite_number, parse_float=_finite_number)
    return json.loads(
        text, parse_constant=_finite_number, parse_float=exact_number, object_pairs_hook=_object
    )


def _object(pairs: list[tuple[str, Any]]) -> JsonObject:
    """Readers of JSON differ on which of a repeated key's values counts."""
    found = dict(pairs)
    if len(found) < len(pairs):
        raise _RepeatedKey
    return found


def _breach_in_json(schema: JsonObject, text: str, is_exact: bool) -> str | None:
    try:
        # As pairs, so that a key which is given twice hides neither of its values.
        _check_depth(json.loads(text, object_pairs_hook=tuple), 0)
        schema, value = read_schema(json.dumps(schema), is_exact).schema, _value_of(text, is_exact)
        is_quick = is_quick_to_judge(schema, value, MAX_REPLY_VISITS if is_exact else None)
        is_valid = is_quick and compile_schema(schema, is_exact).is_valid(value)
    except (ValueError, RecursionError):
        return "json_schema"
    return None if is_valid else "json_schema"


def _check_depth(value: object, depth: int) -> None:
    if depth > MAX_REPLY_DEPTH:
        raise ValueError("it is nested too deeply")
    if isinstance(value, list):
        for item in value:
            _check_depth(item, depth + 1)
    elif isinstance(value, tuple):
        for _, item in value:
            _check_depth(item, depth + 1)


def _finite_number(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return float(text)
