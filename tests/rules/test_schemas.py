"""Schemas as people write them: the masks allow all that one does, and the validator no more."""

import json

import pytest

from replaycert import Rule
from replaycert.model.masks.loose_schema import departures
from replaycert.rules.ecma import in_rust
from replaycert.rules.overruns import overrun
from replaycert.rules.validator import breach, refusal_of
from tests.model.masks.test_masks import ending_of, matcher_of, say, token_bytes  # noqa: F401
from tests.rules.asking import END, ask

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "https://json-schema.org/draft-07/schema"}
STRING, NUMBER = {"type": "string"}, {"type": "number"}


def holding(**parts):
    return {"type": "object", "properties": parts, "required": list(parts)}


def to(name):
    return {"$ref": f"#/$defs/{name}"}


def matching(pattern):
    return STRING | {"pattern": pattern}


def pet(kind, **others):
    return {"type": "object", "properties": {"k": {"const": kind, "default": kind}, **others}}


FILTERS = {"type": "array", "items": {"anyOf": [to("And"), to("Or"), to("Eq")]}}
FILTER = holding(v=to("And")) | {
    "$defs": {"And": holding(all=FILTERS), "Or": holding(any=FILTERS), "Eq": holding(field=STRING)}
}
PETS = holding(v={"discriminator": {"propertyName": "k"}, "oneOf": [to("Cat"), to("Dog")]}) | {
    "$defs": {"Cat": pet("cat", lives=NUMBER), "Dog": pet("dog", name=STRING)}
}
RECORD = {"type": "object", "propertyNames": {"maxLength": 1}, "additionalProperties": NUMBER}
PAIR = {"type": "array", "items": [STRING, NUMBER], "additionalItems": False}
ABOVE_ONE = {"minimum": 1, "exclusiveMinimum": True}
INNER = {"$id": "b/c.json", "items": to("d"), "$defs": {"d": NUMBER}}
CASES = {
    "a note": (holding(a=STRING) | {"self": {"$ref": "elsewhere"}}, {"a": "b"}, {"a": 1}),
    "guidance": (holding(a=NUMBER | {"x-guidance": {"lenient": 3}}), {"a": 1}, {"a": "b"}),
    "a recursive filter": (FILTER, {"v": {"all": [{"any": []}]}}, {"v": {"all": [{}]}}),
    "pets with default kinds": (PETS, {"v": {"k": "dog"}}, {"v": {}}),
    "a set": ({"type": "array", "items": STRING, "uniqueItems": True}, ["a", "b"], ["a", "a"]),
    "a record": (RECORD, {"a": 1}, {"ab": 1}),
    "a control character": (holding(sep={"const": "a\x1fb"}), {"sep": "a\x1fb"}, {"sep": "ab"}),
    "not": ({"not": {"maximum": 3}}, 4, 3),
    "if": ({"if": STRING, "then": {"const": "a"}, "else": NUMBER}, "a", None),
    "contains": ({"contains": NUMBER}, ["a", 1], ["a"]),
    "one of by bounds": ({"oneOf": [{"maximum": 2}, {"minimum": 1}], "anyOf": [NUMBER]}, 3, 2),
    "dependencies": (DRAFT_4 | {"dependencies": {"a": ["b"]}}, {"a": 1, "b": 2}, {"a": 1}),
    "a format of its own": (STRING | {"format": "colour"}, "red", 1),
    "a format that only the validator knows": ({"format": "json-pointer"}, "/a", "a"),
    "a flag for a bound": (DRAFT_4 | ABOVE_ONE, 2, 1),
    "a flag with no draft": (ABOVE_ONE, 2, 1),
    "a tuple": (DRAFT_7 | PAIR, ["a", 1], ["a", 1, 2]),
    "a tuple with no draft": (PAIR, ["a", 1], [1, "a"]),
    "no tuple": (DRAFT_4 | {"items": NUMBER, "additionalItems": False}, [1, 2], ["a"]),
    "beside an old reference": (DRAFT_7 | STRING | to("a") | {"$defs": {"a": NUMBER}}, 1, "a"),
    "an anchor": ({"items": {"$ref": "#n"}, "$defs": {"a": NUMBER | {"$anchor": "n"}}}, [1], [""]),
    "an old anchor": (
        {"items": {"$ref": "#n"}, "definitions": {"a": {"id": "#n"} | NUMBER}},
        [1],
        [""],
    ),
    "an inner document": (
        {"$id": "urn:a", "$ref": "b/c.json", "$defs": {"c": INNER, "d": STRING}},
        [1],
        ["a"],
    ),
    "its own address": (
        {"$id": "file:///a/b", "items": {"$ref": "b#/a%20~1"}, "a /": NUMBER},
        [1],
        ["a"],
    ),
    "an id on every part": (
        holding(a={"id": "a"} | to("n")) | {"$defs": {"n": NUMBER}},
        {"a": 1},
        {"a": ""},
    ),
    "into what is dropped": (
        {"not": STRING, "items": {"$ref": "#/not"}},
        ["a"],
        [1],
    ),
    "keys named as keywords": (holding(id=STRING, enum=NUMBER), {"id": "", "enum": 1}, {"id": ""}),
    "patterns that overlap": (
        {"patternProperties": {"a": NUMBER, "b": {"minimum": 2}}, "additionalProperties": False},
        {"ab": 2},
        {"c": 1},
    ),
    "a recursive intersection": (
        {"properties": {"a": {"$ref": "#", "properties": {"b": NUMBER}}}},
        {"a": {"b": 1}},
        {"a": {"a": {"b": ""}}},
    ),
    "a word boundary": (matching(r"\bcat\b"), "a cat", "cats"),
    "a password": (matching(r"^(?=.*\d)(?!.*(x|y)).{3,}$"), "ab1", "ax1"),
    "a password with no digit": (matching(r"^(?=.*\d)(?!.*(x|y)).{3,}$"), "1ab", "abc"),
    "loose syntax": (matching(r"^[\w-.]+{a}[^]\<[[&&]$"), "a-.{a}\n<&", "a,{a}b<&"),
    "a pair of surrogates": (matching(r"^\uD83D\uDE42$"), "🙂", "a"),
}


@pytest.mark.parametrize(("schema", "valid", "invalid"), CASES.values(), ids=CASES)
def test_a_schema_is_kept(schema, valid, invalid, token_bytes):  # noqa: F811
    rule, text = Rule(json_schema=schema), json.dumps(valid, ensure_ascii=False)
    matcher = matcher_of(token_bytes, rule)
    assert (say(matcher, text), ending_of(matcher, [END])) == (None, "token")
    assert (breach(rule, text), breach(rule, json.dumps(invalid))) == (None, "json_schema")
    assert " of the schema" in refusal_of(rule, json.dumps(invalid), "json_schema").cause


@pytest.mark.parametrize("pattern", [r"^[\w-.]{a}[^][][\b\0a-\-&&]\cA\>", r"[-a-z-]\p{L}{2,}\["])
def test_a_pattern_is_translated_only_once(pattern):
    assert in_rust(in_rust(pattern)) == in_rust(pattern)


def test_a_repeated_unicode_class_is_enforced(token_bytes):  # noqa: F811
    rule = Rule(regex=r"\w{1,255}")
    assert [say(matcher_of(token_bytes, rule), each) for each in ("猫é", "a b")] == [None, "miss"]


def test_a_deep_reply_to_a_recursive_schema_is_quick_to_judge():
    begun = '{"v":' + '{"all":[' * 30
    assert breach(Rule(json_schema=FILTER), begun + "]}" * 30 + "}") is None
    either = {"maxLength": 1, "anyOf": [{"items": {"$ref": "#"}}] * 2}
    assert overrun(either, "[" * 40 + '"abc').reason == "length"


@pytest.mark.parametrize(
    ("schema", "said"),
    [
        (holding(a=STRING | {"title": "secret"}) | DRAFT_7, []),
        (
            STRING | {"format": "secret", "not": {}, "maxLength": 3},
            ["without bounds", "without format", "without not"],
        ),
        (DRAFT_7 | to("a") | STRING | {"$defs": {"a": {}}}, ["read by its draft"]),
        ({"enum": ["a", "\x1f"]}, ["with escapes"]),
        ({"enum": ["a\n", r"\u001f"]}, []),
    ],
)
def test_the_label_says_what_is_left_to_the_validator(schema, said):
    assert departures(schema) == said


def test_what_only_the_validator_refuses_is_an_abstention(runtime):
    kept = runtime.run(ask(json_schema={"const": 7, "not": {"const": 8}, "note": "a"}))
    broken = runtime.run(ask(json_schema={"const": 7, "not": {"const": 7}}))
    assert (kept.text, broken.status, broken.reason) == ("7", "abstained", "validator")
    assert "`not`" in broken.detail
