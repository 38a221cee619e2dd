"""The second judge, alone."""

import subprocess
import sys

import pytest

from replaycert import Rule
from replaycert.rules.validator import MAX_REPLY_CHARACTERS, breach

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
        (Rule(json_schema={}, never=["cat"]), '["c", "at"]', None),
        (Rule(), "anything", "rule"),
        (Rule(regex="(a{1000}){1000}"), "a", "rule"),
        (Rule(json_schema={"$ref": "#"}), "1", "rule"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_it_names_the_key_that_a_text_breaks(rule, text, broken):
    assert breach(rule, text) == broken


def test_it_needs_neither_the_masks_nor_torch():
    code = (
        "import sys, replaycert.verify.verifier\n"
        "assert 'replaycert.rules.validator' in sys.modules\n"
        "assert not {'llguidance', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
