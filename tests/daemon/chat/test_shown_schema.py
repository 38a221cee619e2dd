import json
import shutil

import pytest
from transformers import AutoTokenizer

from replaycert import BadInput, Rule
from replaycert.daemon.chat.outline import outline
from replaycert.daemon.chat.plain_messages import ANY_OBJECT, TemplateTakes
from replaycert.daemon.chat.request import read_request
from replaycert.daemon.chat.translation import translate
from replaycert.rules.calls import CallFormat
from replaycert.rules.policy import Policy
from replaycert.runtime.service import Service

PETS = {"type": "array", "items": {"$ref": "#/$defs/pet"}}
SCHEMA = {"properties": {"age": {}, "pets": PETS}, "$defs": {"pet": {"type": "string"}}}
USER, SYSTEM = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Be terse."}
TAKES = TemplateTakes(calls=CallFormat(), system=True, default_system="You are Tiny.")
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def given(messages, takes=TAKES, policy=None, **fields):
    asked = translate(read_request({"messages": messages, **fields})[0], policy, takes)
    return [(message.role, message.text) for message in asked.messages]


@pytest.mark.parametrize(("messages", "first"), [([USER], "You are Tiny."), ([SYSTEM, USER], "Be")])
def test_it_follows_the_callers_system_text_or_else_the_templates(messages, first):
    [(role, text), user] = given(messages, structured_outputs={"json": SCHEMA})
    assert (role, user) == ("system", ("user", "Hi"))
    assert text.startswith(first)
    assert json.dumps(SCHEMA) in text
    assert text.endswith('{"age": ..., "pets": ["...", ...]}')


def test_without_a_system_role_it_goes_before_the_first_message():
    takes = TemplateTakes(calls=None, system=False)
    shown = given([USER], takes, response_format={"type": "json_object"})
    assert shown == [("user", f"{ANY_OBJECT}.\n\nHi")]


def test_a_plain_map_is_put_in_words():
    schema = {"type": "object", "additionalProperties": {"type": "integer"}}
    assert given([USER], structured_outputs={"json": schema})[0][1].endswith("are integers.")


def test_a_policys_schema_is_shown_and_no_other_form():
    policy = Policy(name="pets", rule=Rule(json_schema=SCHEMA))
    assert json.dumps(SCHEMA) in given([USER], policy=policy)[0][1]
    assert given([USER], structured_outputs={"regex": "a+"}) == [("user", "Hi")]


def test_a_schema_is_checked_before_it_is_outlined():
    with pytest.raises(BadInput, match="points to nothing"):
        given([USER], structured_outputs={"json": {"$ref": "#/nowhere"}})


def test_the_outline_shows_how_a_date_is_written():
    day = {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]}
    assert outline({"properties": {"day": day}}) == '{"day": "YYYY-MM-DD"}'


CAT = {"properties": {"kind": {"const": "cat"}, "lives": {}}}
DOG = {"properties": {"kind": {"const": "dog"}, "bites": True, "flies": False}}


@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        (
            {"oneOf": [{"$ref": "#/$defs/cat"}, DOG], "$defs": {"cat": CAT}},
            '{"kind": "cat", "lives": ...} or {"kind": "dog", "bites": ...}',
        ),
        ({"allOf": [CAT, DOG]}, "..."),
        (CAT | {"anyOf": [DOG, {}]}, "..."),
        ({"properties": {"v": {"additionalProperties": {}}}}, '{"v": {"...": ..., ...}}'),
        ({"type": "string", "format": "date-time"}, '"YYYY-MM-DDThh:mm:ssZ"'),
    ],
)
def test_the_outline_shows_each_alternative_and_a_map(schema, shown):
    assert outline(schema) == shown


def test_the_outline_of_a_recursive_schema_is_short():
    assert len(outline({"properties": {f"k{n}": {"$ref": "#"} for n in range(30)}})) < 500


@pytest.mark.parametrize(
    ("default", "found"),
    [("You are Tiny.", "You are Tiny."), ("It is {{ strftime_now('%Y') }}.", "")],
)
def test_a_templates_default_system_text_is_kept_if_it_is_fixed(model, tmp_path, default, found):
    folder = shutil.copytree(model, tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    opening = "{% if messages[0].role != 'system' %}system: " + default + "\n{% endif %}"
    tokenizer.chat_template = opening + TURNS
    tokenizer.save_pretrained(folder)
    with Service(str(folder), store=tmp_path / "store") as service:
        assert TemplateTakes.of(service.prompt_text) == (None, True, found, False)


@pytest.mark.parametrize(
    ("prompt", "value", "never"),
    [
        ("Name one.", {"type": "string"}, ['"..."']),
        ('Say "...".', {"type": "string"}, []),
        ("Name one.", {"enum": ["...", "a"], "type": "string"}, []),
        ("Name one.", {"type": "integer"}, []),
    ],
)
def test_the_outlines_placeholder_is_never_a_value(prompt, value, never):
    outputs = {"json": {"type": "object", "properties": {"a": value}}}
    body = {"messages": [{"role": "user", "content": prompt}], "structured_outputs": outputs}
    assert list(translate(read_request(body)[0], None, TAKES).rule.never) == never


def test_a_policys_system_prompt_takes_the_place_of_the_templates():
    policy = Policy(name="p", system="Be kind.", rule=Rule(any_text=True))
    shown = given([USER], policy=policy, response_format={"type": "json_object"})
    assert shown[0] == ("system", f"{ANY_OBJECT}.")
