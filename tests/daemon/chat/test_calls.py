import json

import pytest

from replaycert.daemon.chat.tools import Call, Offer
from replaycert.rules.rule import Rule
from replaycert.rules.validator import breach

NESTED = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "properties": {"at": {"$ref": "#/$defs/place"}},
    "$defs": {"place": {"type": "string"}},
}
OFFER = Offer([{"name": "wait"}, {"name": "go", "parameters": NESTED}], is_forced=False)
GO = '{"name": "go", "arguments": {"at":  "Rome"}}'


@pytest.mark.parametrize(
    ("text", "count"), [(GO, 1), (f"<tool_call>\n{GO}\n</tool_call>\n" * 2, 2)]
)
def test_a_reply_that_is_only_valid_calls_is_given_as_calls(text, count):
    assert (
        OFFER.calls_in(text, Rule(never_words=["Paris"])) == [Call("go", '{"at":  "Rome"}')] * count
    )


def quoted(arguments):
    return json.dumps({"name": "go", "arguments": arguments})


def test_arguments_may_be_given_as_a_string():
    assert OFFER.calls_in(quoted('{"at": "Rome"}'), None) == [Call("go", '{"at": "Rome"}')]


@pytest.mark.parametrize(
    "text",
    [
        quoted('{"at": 7}, "arguments": {}'),
        quoted('{"at": "P\\u0061ris"}'),
        '{"also": 1, ' + GO[1:],
        "",
        f"Sure. {GO}",
        GO.replace('"Rome"', "7"),
        GO.replace("go", "run"),
        GO.replace("Rome", "P\\u0061ris"),
        '{"name": 1, ' + GO[1:],
        '{"name": "wait", "arguments": {"for": 1}}',
    ],
)
def test_any_other_is_plain_text(text):
    assert OFFER.calls_in(text, Rule(never_words=["Paris"])) == []


TREE = {
    "$id": "https://example.com/tree",
    "type": "object",
    "properties": {
        "const": {"$ref": "#/$defs/place"},
        "link": {"const": {"$ref": "#"}},
        "next": {"$ref": "#"},
    },
    "additionalProperties": False,
    "$defs": {"place": {"type": "integer"}},
}


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        (GO, True),
        (GO.replace('"Rome"', "7"), False),
        ('{"const": 7, "link": {"$ref": "#"}, "next": {"const": 8}}', True),
        ('{"const": "Rome"}', False),
        (f'{{"next": {GO}}}', False),
    ],
)
def test_an_answers_schema_and_a_tools_keep_their_own_pointers(text, is_valid):
    rule = Rule(json_schema=OFFER._replace(answer=TREE).reply_schema)
    assert (breach(rule, text) is None) == is_valid


def test_beside_any_object_only_a_valid_call_is_one():
    offer = OFFER._replace(answer={"type": "object"})
    assert offer.calls_in(GO.replace("Rome", "</tool_call>"), None)
    assert not offer.calls_in('{"name": "Ann", "arguments": {}}', None)
