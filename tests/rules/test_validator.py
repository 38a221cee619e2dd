"""The second judge, alone."""

import subprocess
import sys

import pytest

from replaycert import Rule
from replaycert.rules.validator import MAX_REPLY_CHARACTERS, breach, refusal_of

ANY_JSON = Rule(json_schema={})


@pytest.mark.parametrize(
    ("rule", "text", "broken"),
    [
        (Rule(one_of=["Yes", "No"]), "No", None),
        (Rule(one_of=["Yes", "No"]), "no", "one_of"),
        (Rule(one_of=["Yes", "No"]), "No ", "one_of"),
        (Rule(one_of=["Yes", "No"], never=["O"]), "No", "never"),
        (Rule(regex="a|ab"), "ab", None),
        (Rule(regex="a|b"), "ab", "regex"),
        (Rule(regex="a$"), "a\n", "regex"),
        (Rule(regex="(?m)^a$"), "a\na", "regex"),
        (Rule(regex="(?x) a b # a comment"), "ab", None),
        (Rule(regex="(?x) a b # a comment"), "abc", "regex"),
        (Rule(regex="(a+)+b"), "a" * 10_000, "regex"),
        (Rule(never=["cat"]), "loCATion", "never"),
        (Rule(never=["cat"]), "c a t", None),
        (Rule(never=["straße"]), "STRASSE", "never"),
        (Rule(never=["STRASSE"]), "straẞe", "never"),
        (Rule(never=["οδος"]), "ΟΔΟΣ", "never"),
        (Rule(never=["office"]), "oﬃce", "never"),
        (Rule(never=["x"], stop=["."]), "a.b", "stop"),
        (Rule(never=["x"]), "a" * MAX_REPLY_CHARACTERS, None),
        (Rule(never=["x"]), "a" * (MAX_REPLY_CHARACTERS + 1), "max_tokens"),
        (Rule(json_schema={"type": "integer"}), "12", None),
        (Rule(json_schema={"type": "integer"}), "12 13", "json_schema"),
        (Rule(json_schema={"type": "integer"}), "true", "json_schema"),
        (Rule(json_schema={"format": "date"}), '"2026-02-30"', "json_schema"),
        (Rule(json_schema={"pattern": "^(a+)+b"}), f'"{"a" * 10_000}"', "json_schema"),
        (Rule(json_schema={"type": "null"}), "1e999", "json_schema"),
        (ANY_JSON, "NaN", "json_schema"),
        (ANY_JSON, "[" * 64 + "1" + "]" * 64, None),
        (ANY_JSON, "[" * 65 + "1" + "]" * 65, "json_schema"),
        (ANY_JSON, '{"a":' * 65 + "1" + "}" * 65, "json_schema"),
        (ANY_JSON, "[" * 50_000, "json_schema"),
        (Rule(json_schema={}, never=["cat"]), '["\\u0043at"]', "never"),
        (Rule(json_schema={}, never=["cat"]), '{"\\u0043at": 1}', "never"),
        (Rule(json_schema={}, never=["cat"]), '{"a": "\\u0043at", "a": 1}', "never"),
        (ANY_JSON, '[{"a": 1, "\\u0061": 1}]', "json_schema"),
        (Rule(regex=r"\w{1,255}"), "é猫_1" * 63, None),
        (Rule(regex=r"\w{1,255}"), "a" * 256, "regex"),
        (Rule(regex=r"\w{1,255}"), "a\n", "regex"),
        (Rule(regex=r"[\w.-]{1,255}\s\d."), "é-.\u2003٣\r", None),
        (Rule(json_schema={}, never=["cat"]), '["c", "at"]', None),
        (Rule(regex="(?i)" + r"\p{Any}" * 1400), "a", "rule"),
        (Rule(regex="(?i)" + "[a-z0-9._-]" * 500), "a" * 500, None),
        (Rule(), "anything", "rule"),
        (Rule(regex="(a{1000}){1000}"), "a", "rule"),
        (Rule(json_schema={"$ref": "#"}), "1", "rule"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_it_names_the_key_that_a_text_breaks(rule, text, broken):
    assert breach(rule, text) == broken


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"maximum": 2**64 - 1}, "18446744073709551615", "18446744073709551616"),
        ({"minimum": -(2**63)}, "-9223372036854775808", "-9223372036854775808.5"),
        ({"exclusiveMinimum": 1}, "1.00000000000000000001", "1.00"),
        ({"exclusiveMaximum": 0.1}, "0.09999999999999999999", "0.1"),
        ({"maximum": 0.1}, "0.10", "0.10000000000000000001"),
        ({"exclusiveMinimum": 0}, "1e-400", "0e9"),
        ({"minimum": 0}, "1e300", "-1e-400"),
        ({"type": "number"}, "1e308", "1e400"),
        ({"type": "number"}, "1e-4300", "1e-999999999"),
        ({"type": "integer"}, "3.0", "3.00000000000000000001"),
        ({"multipleOf": 2}, "4.0", "4.00000000000000000001"),
        ({"multipleOf": 0.01}, "19.99", "19.990000000000000001"),
        ({"uniqueItems": True}, "[1, 1.00000000000000000001, true]", "[100, 1.0e2]"),
        ({"uniqueItems": True}, '[0, "0", false, [0], 1e-400]', "[0, -0.0]"),
        ({"uniqueItems": True}, '[{"a": 1}, {"b": 1}]', '[{"a": 1, "b": 2}, {"b": 2, "a": 1.0}]'),
        ({"enum": [2**53 + 1]}, "9007199254740993.0", "9007199254740992.0"),
    ],
)
def test_numbers_are_judged_exactly(schema, valid, invalid):
    rule = Rule(json_schema=schema)
    assert (breach(rule, valid), breach(rule, invalid)) == (None, "json_schema")
    assert refusal_of(rule, invalid, "json_schema").reason == "validator"


def test_format_2_keeps_its_rounding():
    rule = Rule(json_schema={"maximum": 0.1})
    assert breach(rule, "0.10000000000000000001", version=2) is None


def test_format_2_lets_a_key_be_repeated():
    text = '{"secret": 1, "secret": 2}'
    assert breach(ANY_JSON, text, version=2) is None
    assert refusal_of(ANY_JSON, text, "json_schema").cause == "an object gives one key twice"


def test_format_2_reads_a_pattern_as_it_did():
    rule = Rule(json_schema={"pattern": r"\<a"})
    assert (breach(rule, '"a"', version=2), breach(rule, '"a"')) == (None, "json_schema")


@pytest.mark.parametrize("version", [3, 2])
def test_a_reply_for_which_alternatives_multiply_is_refused_unread(version):
    rule = Rule(json_schema={"allOf": [{"items": {"$ref": "#"}}] * 2})
    assert breach(rule, "[" * 8 + "]" * 8, version=version) is None
    assert breach(rule, deep := "[" * 60 + "]" * 60, version=version) == "json_schema"
    assert "too many subschemas" in refusal_of(rule, deep, "json_schema").cause


def test_the_visits_of_a_whole_reply_are_limited():
    rule = Rule(json_schema={"items": {"allOf": [{} for _ in range(1000)]}})
    assert (breach(rule, str([0] * 9)), breach(rule, str([0] * 1000))) == (None, "json_schema")


def test_items_that_are_compared_count_as_visited():
    rule = Rule(json_schema={"allOf": [{"uniqueItems": True} for _ in range(1000)]})
    assert (breach(rule, "[[0]]"), breach(rule, str([[0] * 1000]))) == (None, "json_schema")


SHORT = {"anyOf": [{"type": "null"}, {"additionalProperties": {"maxLength": 2, "minimum": 0}}]}


@pytest.mark.parametrize(
    ("schema", "text", "reason", "where"),
    [
        (SHORT, '{"secret": "abc"}', "length", "`maxLength` at `#/anyOf/1/additionalProperties`"),
        (SHORT, '{"secret": -1, "b": "abc"}', "validator", "`minimum` at `#/anyOf/1/"),
        ({"maxItems": 1, "items": {}}, str([0] * 2000), "length", "a bound on length"),
        ({"items": {"minimum": 1}}, str([0] * 2000), "validator", "does not accept"),
        ({"maxItems": 1}, "[1, 2]", "length", "`maxItems` at `#`"),
        ({"maxProperties": 0}, '{"secret": 1}', "length", "`maxProperties` at `#`"),
        ({"additionalProperties": False}, '{"secret": 1}', "validator", "`additionalProperties`"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause_and_nothing_of_the_reply(schema, text, reason, where):
    rule = Rule(json_schema=schema)
    refusal = refusal_of(rule, text, breach(rule, text))
    assert refusal.reason == reason
    assert where in refusal.cause
    assert "secret" not in refusal.cause


def test_it_needs_neither_the_masks_nor_torch():
    code = (
        "import sys, replaycert.verify.verifier\n"
        "assert 'replaycert.rules.validator' in sys.modules\n"
        "assert not {'llguidance', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
