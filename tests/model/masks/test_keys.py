"""JSON keys in the model's order, on a vocabulary whose tokens span several marks."""

import json
import random
from itertools import permutations, product

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from replaycert import BadInput, Rule
from replaycert.model.masks.any_order import MOST_PATTERNS
from replaycert.model.masks.grammar import Grammar
from replaycert.model.masks.matcher import ReplyMatcher
from replaycert.model.masks.token_bytes import TokenBytes
from replaycert.rules.validator import breach
from tests.rules.asking import END

WHOLE, FLAG = {"type": "integer"}, {"type": "boolean"}


def closed(required="", **properties):
    named = {"properties": properties, "required": required.split()}
    return {"type": "object", **named, "additionalProperties": False}


def opened(required="", **properties):
    return closed(required, **properties) | {"additionalProperties": WHOLE}


def call_to(**functions):
    calls = (closed("name arguments", name={"const": n}, arguments=a) for n, a in functions.items())
    return {"anyOf": list(calls)}


PAIR = closed("a", a=WHOLE, ab=FLAG)
TOOLS = call_to(a=closed("a b", a=WHOLE, b=WHOLE), b=closed("a", a=WHOLE))
TREE = closed("a", a=FLAG, b={"type": "array", "items": {"$ref": "#"}})
MERGED = {"allOf": [{"properties": {"a": WHOLE}, "required": ["b"]}, closed(a={}, b=FLAG)]}
PATTERNED = closed(a=FLAG, b1={"const": 1}) | {"patternProperties": {"^b[0-9]+$": WHOLE}}
BY_PATTERN = {
    "anyOf": [
        closed("a b", a={"type": "string", "pattern": "^a$"}, b=FLAG),
        closed("a", a={"type": "string", "pattern": "^b$"}),
    ]
}
LISTED = {"enum": [{"a": 1, "b": [{"a": None}]}, {"a": 2}, "a"]}
ODD = closed() | {"properties": {"": FLAG, 'a"\\': FLAG, "é.|\n": FLAG}, "minProperties": 1}
NO_WAY_IN = closed(a=FLAG, b=closed("a", a=False))


@pytest.fixture(scope="module")
def token_bytes():
    pieces = set(pre_tokenizers.ByteLevel.alphabet()) | {'"a":1,"a"', '{"a":1}', "true}"}
    pieces |= {"".join(each) for size in (2, 3) for each in product('{}[]",:ab1', repeat=size)}
    ids = {piece: token for token, piece in enumerate(["<s>", "</s>", *sorted(pieces)])}
    tokenizer = Tokenizer(models.BPE(ids, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    return TokenBytes(fast, len(fast), (END,))


def grammar_of(token_bytes, schema):
    return Grammar(token_bytes, Rule(json_schema=schema, max_tokens=400), "", is_raw=False)


def after(grammar, text):
    matcher = ReplyMatcher(grammar)
    for byte in text.encode():
        matcher.take(grammar.token_bytes.single_bytes[bytes([byte])])
        assert matcher.ending is None, matcher.said()
    return matcher


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (PAIR, {"a": 1, "ab": True}),
        (TOOLS, {"name": "a", "arguments": {"b": 1, "a": 2}}),
        (TREE, {"a": True, "b": [{"b": [], "a": False}]}),
        (MERGED, {"a": 1, "b": True}),
        (PATTERNED, {"a": True, "b1": 1, "b12": 3}),
        (BY_PATTERN, {"a": "a", "b": True}),
        (LISTED, {"a": 1, "b": [{"a": None}]}),
        (ODD, dict.fromkeys(ODD["properties"], True)),
    ],
)
def test_keys_come_in_any_order(token_bytes, schema, value):
    grammar = grammar_of(token_bytes, schema)
    for pairs in permutations(value.items()):
        assert after(grammar, json.dumps(dict(pairs), ensure_ascii=False)).allowed()[END]


@pytest.mark.parametrize(
    ("schema", "said", "allowed", "forbidden"),
    [
        (PAIR, '{"a":1,"a', "b", '"'),
        (PAIR, '{"ab":true,"a', '":', "b"),
        (PAIR, '{"ab":true', ',"a', "}"),
        (PAIR, '{"ab":', "t", "1"),
        (PAIR, '{"ab":true,"a":', "1}", "1,"),
        (PAIR, "{", '"a"', '"a":1,"a"'),
        (PAIR, "", '{"a":1}', "{}"),
        (TOOLS, '{"arguments":{"a":1},"name":"', "b", "a"),
        (TOOLS, '{"name":"a","arguments":{"a":1', ",", "}}"),
        (TREE, '{"a":true,"b":[', '{"a', "{}]"),
        (PATTERNED, '{"a":true,"', "b", "a"),
        (PATTERNED, '{"b1":', "1", "2"),
        (BY_PATTERN, '{"a":"a', '",', '"}'),
        (NO_WAY_IN, '{"', "a", "b"),
        (opened("a"), '{"', "a", "b"),
        (opened("a"), '{"a":1,"b":1,"', 'ab"', 'b":'),
        ({}, '[{"a":1,"a', "a", '"'),
    ],
)
def test_what_may_follow(token_bytes, schema, said, allowed, forbidden):
    mask = after(grammar_of(token_bytes, schema), said).allowed()
    assert mask[token_bytes.of.index(allowed.encode())]
    assert not mask[token_bytes.of.index(forbidden.encode())]


@pytest.mark.parametrize(
    "schema",
    [PAIR, TOOLS, TREE, MERGED, PATTERNED, BY_PATTERN, LISTED, ODD, NO_WAY_IN, opened("a b")],
)
def test_random_replies_meet_no_dead_end_and_keep_the_schema(token_bytes, schema):
    grammar, draw, ended = grammar_of(token_bytes, schema), random.Random(0), 0
    for _ in range(15):
        matcher = ReplyMatcher(grammar)
        while matcher.ending is None:
            matcher.take(draw.choice(np.flatnonzero(matcher.allowed()).tolist()))
        if matcher.ending == "token":
            ended += 1
            text, objects = matcher.said(-1).decode(), []
            assert breach(grammar.rule, text) is None, text
            json.loads(text, object_pairs_hook=objects.append)
            assert all(len(dict(pairs)) == len(pairs) for pairs in objects), text
    assert ended >= 10


def test_keys_that_share_a_pattern_keep_their_own_values(token_bytes):
    schema = closed(**{f"k{n}": {"const": n} for n in range(5 * MOST_PATTERNS)})
    matcher = after(grammar_of(token_bytes, schema), '{"k300":300,"k1":')
    assert matcher.allowed()[token_bytes.single_bytes[b"1"]]
    assert not matcher.allowed()[token_bytes.single_bytes[b"6"]]


def test_an_enum_that_many_objects_share_is_compiled_once(token_bytes):
    schema = closed(**{f"k{n}": closed(a={"$ref": "#/$defs/a"}) for n in range(300)})
    schema["$defs"] = {"a": {"enum": [f"v{n}" for n in range(300)]}}
    assert after(grammar_of(token_bytes, schema), '{"k7":{"a":"v299"}}').allowed()[END]


def test_many_tools_are_told_apart_by_a_name_that_comes_last(token_bytes):
    functions = {
        f"f{n}": closed(**{f"k{k}": {"const": k + n} for k in range(12)}) for n in range(128)
    }
    grammar = grammar_of(token_bytes, call_to(**functions))
    matcher = after(grammar, '{"arguments":{"k3":10},"name":"f')
    assert token_bytes.of[matcher.forced(1)[0]] == b"7"


def test_an_object_that_no_keys_could_keep_is_refused(token_bytes):
    with pytest.raises(BadInput, match="unsatisfiable"):
        grammar_of(token_bytes, closed("b", a=WHOLE))


def test_the_last_key_is_forced_and_the_next_is_likely(token_bytes):
    grammar = grammar_of(token_bytes, closed(name=WHOLE, age=WHOLE, town=WHOLE))
    forced = after(grammar, '{"town":1,"name":1,"').forced(9)
    assert b"".join(token_bytes.of[token] for token in forced).startswith(b"age")
    keys = ReplyMatcher(grammar).keys
    assert keys.likely(b'{\n  "name": 1,') == b'\n  "age":'
    assert keys.likely(b'{"age": 1, "t') == b'own":'
    assert keys.likely(b'{"age": 1') == b""
