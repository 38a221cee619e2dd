"""A rule that cannot be used is bad input, with its cause, before anything is loaded or logged."""

import json
import time

import numpy as np
import pytest

from replaycert import Action, BadInput, Rule, Runtime
from replaycert.rules.validator import breach
from tests.cells import EASY, PROMPT, log_size
from tests.rules.asking import NO_GREY, ask
from tests.tiny import HIDDEN

PATIENCE = 5


def bomb(keyword, levels=40):
    """Each definition uses the next one twice."""
    definitions = {f"d{n}": {keyword: [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(levels)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{levels}": {"type": "integer"}}}


def holding(part):
    return {"type": "object", "properties": {"a": part}, "required": ["a"]}


def chain(links):
    definitions = {f"{n}": {"$ref": f"#/$defs/{n + 1}"} for n in range(links)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {f"{links}": {}}}


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


EITHER_KEY = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(30)]
RULES = {
    "empty": ({}, "needs `one_of`"),
    "unknown key": ({"always": ["a"]}, "unknown field"),
    "two forms": ({"one_of": ["a"], "regex": "a"}, "has one_of and regex"),
    "no choice": ({"one_of": []}, "at least one"),
    "blank choice": ({"one_of": ["a", " "]}, "blank"),
    "a string for a list": ({"never": "cat"}, "Expected `array`"),
    "many choices": ({"one_of": list(map(str, range(1025)))}, "1024"),
    "long choices": ({"one_of": ["a" * 100_001]}, "100,000"),
    "all banned": ({"one_of": ["Straße"], "never": ["SS"]}, "bans every string"),
    "no room": ({"one_of": ["red fox"], "max_tokens": 2}, "more than 2 tokens"),
    "empty ban": ({"never": [""]}, "1 to 200"),
    "long ban": ({"never": ["a" * 201]}, "1 to 200"),
    "not text": ({"never": ["\ud800"]}, "UTF-8"),
    "no tokens": ({"never": ["a"], "max_tokens": 0}, "max_tokens"),
    "many tokens": ({"never": ["a"], "max_tokens": 2**20 + 1}, "1048576"),
    "past the window": ({"never": ["a"], "max_tokens": 600}, "600 positions"),
    "no energy": ({"never": ["a"], "max_energy": 0}, "max_energy"),
    "empty regex": ({"regex": ""}, "1 to 10,000"),
    "long regex": ({"regex": "a" * 10_001}, "1 to 10,000"),
    "open group": ({"regex": "(a"}, "unclosed"),
    "stray bracket": ({"regex": "a)|(b"}, "unopened"),
    "look-ahead": ({"regex": "(?=a)a"}, "look-around"),
    "back-reference": ({"regex": r"(a)\1"}, "backreferences"),
    "word boundary": ({"regex": r"a\bb"}, "no word boundary"),
    "word boundary in quotes": ({"never": ["\bThe\b"]}, "backspace"),
    "nested repetition": ({"regex": "(a{1000}){1000}"}, "size limit"),
    "large but for its class": ({"regex": r"\w((a?){1000}){500}"}, "size limit"),
    "many letters": ({"regex": r"\w{1,9999}"}, "size limit"),
    "slow to fold": ({"regex": r"(?i)" + r"\p{Any}" * 1400}, "too long to compile"),
    "slow by ranges": ({"regex": "(?i)" + "[\0-\U0010ffff]" * 1900}, "too long to compile"),
    "slow by nesting": ({"regex": "(?x)( ?i)" + "[[^a]b]" * 1400}, "too long to compile"),
    "slow by set operations": ({"regex": rf"(?i)[\S{'--a' * 3000}]"}, "too long to compile"),
    "empty class": ({"regex": r"[a&&b]"}, "no reply can keep"),
    "regex all banned": ({"regex": "cats?", "never": ["CAT"]}, "no reply can keep"),
    "banned by folding": ({"regex": "maße", "never": ["SS"]}, "no reply can keep"),
    "forced too far": ({"regex": "x{300}"}, "more than 256 tokens"),
}
SCHEMAS = {
    "not an object": (True, "Expected `object"),
    "unknown type": ({"type": "text"}, "not valid at `type`"),
    "wrapped": ({"name": "x", "strict": True, "schema": {"type": "boolean"}}, "key `schema` holds"),
    "long": ({"description": "a" * 100_000}, "100,000"),
    "deep": (nested(40), "32 deep"),
    "wide": ({"anyOf": [{} for _ in range(2001)]}, "2,000 subschemas"),
    "many patterns": ({"anyOf": [{"pattern": f"{n}"} for n in range(33)]}, "32 different"),
    "nested repetition": ({"type": "string", "pattern": "(a{1000}){1000}"}, "not valid"),
    "look-ahead": ({"type": "string", "pattern": "a(?=a)a"}, "not valid"),
    "slow pattern": ({"pattern": r"(?i)" + r"\p{Any}" * 1400}, "too long to compile"),
    "slow together": ({"anyOf": [{"pattern": r"(?i)\p{Any}" * 9} for _ in range(99)]}, "too long"),
    "long patterns": ({"pattern": r"\w" * 10_001}, "20,000 characters"),
    "slow to translate": ({"pattern": r"\w" * 10_000}, "too long to compile"),
    "no step": ({"multipleOf": 0}, "not valid"),
    "dynamic": ({"$dynamicRef": "#a"}, r"\$dynamicRef"),
    "unevaluated": ({"unevaluatedProperties": False}, "unevaluatedProperties"),
    "no anchor": (holding({"$ref": "#a"}), "points to nothing"),
    "dangling": ({"$ref": "#/$defs/a"}, "points to nothing"),
    "circle": ({"$ref": "#"}, "circle"),
    "wider circle": ({"allOf": [{"$ref": "#/a"}], "a": {"anyOf": [{"$ref": "#"}]}}, "circle"),
    "chain": (chain(1900), "chained too deeply"),
    "bomb of all": (bomb("allOf"), "linear time"),
    "bomb of any": (bomb("anyOf"), "linear time"),
    "inner circle": (holding({"dependencies": {"a": {"$ref": "#/properties/a"}}}), "circle"),
    "holds itself": (holding({"$ref": "#"}), "holds itself"),
    "contradiction": ({"type": "integer", "minimum": 2, "maximum": 1}, "(?i)unsatisfiable"),
}
CASES = RULES | {f"schema: {k}": ({"json_schema": s}, why) for k, (s, why) in SCHEMAS.items()}
CASES["banned key"] = {"json_schema": holding({}), "never": ["A"]}, "requires the key 'a'"
CASES["banned values"] = {"json_schema": {"enum": ["ab", "ac"]}, "never": ["A"]}, "schema requires"


@pytest.fixture(scope="module")
def refuses(model, tmp_path_factory):
    store = tmp_path_factory.mktemp("refusals")

    def check(cell, cause, **settings):
        began = time.process_time()
        with pytest.raises(BadInput, match=cause):
            runtime.run(cell, **settings)
        assert time.process_time() - began < PATIENCE
        assert (runtime._loaded, log_size(store)) == (None, 0)

    with Runtime(model, store=store) as runtime:
        yield check


@pytest.mark.parametrize(("rule", "cause"), CASES.values(), ids=CASES)
def test_a_rule_that_cannot_be_used(rule, cause, refuses):
    refuses({"prompt": PROMPT, "rule": rule}, cause)


def test_a_reference_to_another_document_is_never_followed(refuses, tmp_path):
    """The file would make a sound schema, were it read."""
    (other := tmp_path / "other.json").write_text(json.dumps({"type": "integer"}))
    for reference in (other.as_uri(), str(other), "other.json#/type", "#anchor"):
        hidden = {"$ref": "#/anywhere", "anywhere": {"$ref": reference}}
        for schema in ({"$ref": reference}, holding({"$ref": reference}), hidden):
            refuses({"prompt": PROMPT, "rule": {"json_schema": schema}}, "Nothing is ever fetched")
    assert breach(Rule(json_schema={"$schema": other.as_uri()}), "null") is None


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"protocol": "paper"}, "takes no rule"),
        ({"more": 2}, "no `more`"),
        ({"finders": ["adam"]}, "'adam' takes no rule"),
        ({"action": Action(np.zeros((3, 3, HIDDEN)))}, "made for a target"),
        ({"action": Action(np.zeros((1, 3, 5)), steps=[0])}, "shape"),
        ({"action": Action(np.full((1, 3, HIDDEN), np.nan), steps=[9])}, "NaN"),
    ],
)
def test_a_setting_that_does_not_go_with_a_rule(settings, cause, refuses):
    refuses(NO_GREY, cause, **settings)


def test_a_target_and_a_rule_do_not_mix(refuses):
    refuses(NO_GREY.to_dict() | {"target": "red"}, "not both")
    refuses(EASY, "made for a rule", action=Action(np.zeros((1, 3, HIDDEN)), steps=[0]))


@pytest.mark.parametrize("steps", [[1, 1], [2, 1], [-1, 0], [0.5, 1], [[0, 1]], [0]])
def test_steps_are_whole_and_rise(steps):
    with pytest.raises(BadInput, match=r"steps|shape"):
        Action(np.zeros((2, 3, 4)), steps=steps)


def test_an_action_must_fit_in_a_log():
    with pytest.raises(BadInput, match="steer fewer steps"):
        Action(np.zeros((2720, 6, 4096), np.float32), steps=range(2720))


@pytest.mark.parametrize(
    "rule",
    [
        {"regex": "[ab]*a[ab]{200}"},
        {"regex": "((a*)*b?){20,40}c"},
        {"json_schema": {"type": "array", "minItems": 10**9}},
        {"json_schema": {"type": "object", "allOf": EITHER_KEY}},
        {"json_schema": {"type": "array", "items": {"type": "null"}, "maxItems": 10**9}},
        {"json_schema": {"type": "string", "minLength": 10**9}},
        {"json_schema": {"type": "integer", "multipleOf": 999_999_937}},
        {"json_schema": {"type": "number", "minimum": -1e300, "maximum": 1e300}},
    ],
    ids=range(8),
)
def test_a_hard_rule_is_refused_or_ends(rule, runtime):
    began = time.process_time()
    try:
        status = runtime.run(ask(max_tokens=3, **rule), finders=["short-solve"]).status
    except BadInput:
        status = "refused"
    assert status in ("refused", "abstained", "committed")
    assert time.process_time() - began < PATIENCE
