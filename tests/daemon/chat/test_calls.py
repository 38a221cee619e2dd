"""Each family's calls: found from its template, held by the masks and the validator, read back."""

import json
import random
from datetime import datetime
from functools import cache

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace
from tokenizers import AddedToken

from replaycert.daemon.chat.call_format import call_format
from replaycert.daemon.chat.request import read_request
from replaycert.daemon.chat.tools import calls_of
from replaycert.errors import BadInput
from replaycert.model.masks.grammar import Grammar
from replaycert.model.masks.matcher import ReplyMatcher
from replaycert.model.masks.token_bytes import TokenBytes
from replaycert.model.text.chat import chat_prompt
from replaycert.model.text.vocabulary import Vocabulary
from replaycert.rules.call_cuts import cuts_of
from replaycert.rules.call_splitter import CallSplitter
from replaycert.rules.calls import CallFormat, Calls
from replaycert.rules.cuts import CUT_LIST, CUT_NUMBER, Fork
from replaycert.rules.form_scope import FormScope
from replaycert.rules.policy import Policy
from replaycert.rules.reasoning import ReasoningTags
from replaycert.rules.rule import Rule
from replaycert.rules.validator import breach, refusal_of
from tests.chat_templates import CALLING, PLAIN
from tests.tiny import make_tokenizer
from tests.verify import second_verifier

END = 1
GO = {
    "type": "object",
    "properties": {
        "to": {"$ref": "#/$defs/place"},
        "days": {"type": "integer"},
        "by": {"enum": ["sea", "air"]},
        "fast": {"type": "boolean"},
        "via": {"type": "array", "items": {"type": "integer"}},
    },
    "required": ["to"],
    "additionalProperties": False,
    "$defs": {"place": {"type": "string"}},
}
UNUSABLE = {"type": "object", "properties": {"to": {"type": "text"}}}
TOOLS = {"go": GO, "go_on": {"type": "object", "additionalProperties": False}, "mail": UNUSABLE}
TRIP = {"days": 12, "by": "sea", "to": 'R"ö\n7', "fast": True, "via": [1, 2]}
FAMILIES = pytest.mark.parametrize("family", CALLING)


def xml(name, values):
    spelt = {k: json.dumps(v) if isinstance(v, list) else v for k, v in values.items()}
    inner = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in spelt.items())
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


def written(family, *calls):
    """As each family's models write them."""
    texts = [(name, json.dumps(values, ensure_ascii=False)) for name, values in calls]
    objects = [f'{{"name": "{name}", "arguments": {text}}}' for name, text in texts]
    return {
        "hermes": "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects),
        "llama3": "".join(objects).replace('"arguments"', '"parameters"'),
        "old_mistral": f"[TOOL_CALLS] [{', '.join(objects)}]",
        "mistral": "".join(f"[TOOL_CALLS]{name}[ARGS]{text}" for name, text in texts),
        "qwen_xml": "\n".join(xml(*each) for each in calls),
    }[family]


@cache
def tokenizer():
    made = make_tokenizer()
    made.add_tokens(["<tool_call>", "</tool_call>"])
    special = "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"
    made.add_tokens([AddedToken(each, special=True) for each in special])
    return made


@cache
def token_bytes():
    return TokenBytes(tokenizer(), len(tokenizer()), (END,))


@cache
def format_of(template):
    tokenizer().chat_template = template
    vocabulary = Vocabulary(tokenizer(), len(tokenizer()))

    def render(conversation):
        try:
            return chat_prompt(vocabulary, conversation, datetime(2025, 1, 1)).text
        except BadInput:
            return None

    return call_format(render)


def rule_of(family, required=False, **keys):
    return Rule(
        calls=Calls(tools=TOOLS, required=required, format=format_of(CALLING[family])), **keys
    )


def masks_allow(rule, text, form_scope=None):
    matcher = ReplyMatcher(Grammar(token_bytes(), rule, "", is_raw=False, form_scope=form_scope))
    for token in [*tokenizer().encode(text, add_special_tokens=False), END]:
        if matcher.ending is None:
            matcher.take(token)
    return matcher.ending == "token"


def judged(rule, text):
    is_valid, stored = breach(rule, text) is None, msgspec.to_builtins(rule)
    if second_verifier.opening_of_calls(stored, text) is not None:
        calls = second_verifier.calls_in(stored, text)
        keep = (second_verifier.keeps_its_schema(stored, *call) for call in calls or ())
        assert bool(calls and all(keep)) == is_valid
    return masks_allow(rule, text), is_valid


def split(rule, pieces):
    splitter = CallSplitter(rule)
    content = "".join(map(splitter.add, pieces))
    rest, calls = splitter.end()
    return content + rest, [(name, json.loads(arguments)) for name, arguments in calls]


@FAMILIES
@pytest.mark.parametrize("required", [False, True])
def test_calls_as_the_model_writes_them_pass_both_judges_and_are_read_back(family, required):
    rule, calls = rule_of(family, required), [("go", TRIP), ("go_on", {})]
    for some in [calls[:1], calls[1:], *([] if family == "llama3" else [calls])]:
        text = written(family, *some)
        assert judged(rule, text) == (True, True)
        assert split(rule, text) == split(rule, [text]) == ("", some)


@FAMILIES
@pytest.mark.parametrize(
    "call",
    [
        ("go", {}),
        ("go", {"to": "a", "days": "x"}),
        ("go", {"to": "a", "by": "car"}),
        ("go_on", {"to": "a"}),
    ],
)
def test_both_judges_hold_arguments_to_their_own_tools_schema(family, call):
    assert judged(rule_of(family), written(family, call)) == (False, False)


@FAMILIES
def test_both_judges_refuse_a_broken_run_of_calls(family):
    rule, call = rule_of(family), ("go", {"to": "a", "days": 1})
    text = written(family, call)
    for broken in (text[:-1], text + " so", text.replace("days", "to")):
        assert judged(rule, broken) == (False, False)
    assert judged(rule_of(family, required=True), written(family, ("run", {}))) == (False, False)
    assert judged(rule_of(family, required=True), "the sky") == (False, False)
    one = replace(rule.calls, format=replace(rule.calls.format, between=None))
    assert judged(Rule(calls=one), written(family, call, call)) == (False, False)


@FAMILIES
def test_text_is_free_before_a_call_or_in_its_place(family):
    rule, text = rule_of(family), written(family, ("go_on", {}))
    for plain in ("the sky <tool [TOOL ", '{"name": "Ann"}'):
        assert judged(rule, plain) == (True, True)
        assert split(rule, plain) == (plain, [])
    both = "the sky\n" + ("<|python_tag|>" if family == "llama3" else "") + text
    assert judged(rule, both) == (True, True)
    assert split(rule, both) == ("the sky", [("go_on", {})])
    assert judged(rule, both.replace("go_on", "run")) == (False, False)


@FAMILIES
def test_beside_a_schema_the_reply_is_an_answer_or_calls(family):
    rule = rule_of(
        family, json_schema={"properties": {"name": {"type": "string"}}, "type": "object"}
    )
    call = written(family, ("go_on", {}))
    for text in ('{"name": "go [TOOL_CALLS] <tool_call>"}', call):
        assert breach(rule, text) is None
    assert masks_allow(rule, call)
    assert judged(rule, '{"name": "go"}') == (True, True)
    for text in ('{"name": 1}', "the sky", f"the sky {call}"):
        assert judged(rule, text) == (False, False)


@FAMILIES
def test_any_walk_through_the_masks_gives_calls_that_the_validator_takes(family):
    tools = {"go": GO | {"properties": {"to": {"enum": ["a", "b"]}, "on": {"type": "boolean"}}}}
    calls = Calls(tools=tools, required=True, format=format_of(CALLING[family]))
    rule, draw = Rule(calls=calls, max_tokens=2000), random.Random(0)
    grammar = Grammar(token_bytes(), rule, "", is_raw=False)
    for _ in range(4):
        matcher = ReplyMatcher(grammar)
        while matcher.ending is None:
            allowed = matcher.allowed()
            matcher.take(END if allowed[END] else draw.choice(np.flatnonzero(allowed).tolist()))
            if draw.random() < 0.05:
                matcher.rewind(max(len(matcher.ids) - 4, 0))
        assert matcher.ending == "token"
        assert breach(rule, matcher.said(-1).decode()) is None


@FAMILIES
def test_a_schema_that_cannot_be_checked_fails_only_a_call_to_its_tool(family):
    rule, text = rule_of(family), written(family, ("mail", {"to": "a"}))
    rule.check()
    assert judged(rule, text) == (True, False)
    assert "`mail` is called, and cannot be checked" in refusal_of(rule, text, "calls").cause


@pytest.mark.parametrize("family", ["hermes", "qwen_xml"])
def test_a_call_does_not_cut_what_the_model_is_giving(family):
    rule = rule_of(family)
    text = "the sky " + written(family, ("go", {"to": "a", "days": 12, "via": [3]}))
    for end, own, refusal in (
        ("12", ".5", CUT_NUMBER),
        ("[3", ", 4", CUT_LIST),
        ("sky", ",", None),
    ):
        at = text.index(end) + len(end)
        assert cuts_of(rule).at(Fork(text[:at], own, text[at:])) == refusal


@FAMILIES
@pytest.mark.parametrize("keys", [{}, {"required": True}, {"json_schema": GO}])
def test_reasoning_may_speak_of_calls_and_is_followed_by_real_ones(family, keys):
    rule, form_scope = (
        rule_of(family, **keys),
        FormScope(reasoning_tags=ReasoningTags("<think>", "</think>", False)),
    )
    reasoning, call = "<think>a <tool_call> so</think>\n\n", written(family, ("go_on", {}))
    assert masks_allow(rule, reasoning + call, form_scope)
    assert masks_allow(rule, call, form_scope)
    assert not masks_allow(rule, reasoning + written(family, ("go", {})), form_scope)
    assert masks_allow(rule, reasoning + "the sky", form_scope) == (not keys)


def test_no_arguments_are_given_as_two_braces():
    splitter = CallSplitter(Rule(calls=Calls(tools=TOOLS)))
    splitter.add('{"name": "go_on", "arguments": {\n  }}')
    assert splitter.end() == ("", [("go_on", "{}")])


def test_tools_do_not_share_one_limit_on_patterns():
    tools = {f"t{n}": {"properties": {"id": {"pattern": f"^k{n}$"}}} for n in range(33)}
    rule = Rule(calls=Calls(tools=tools))
    rule.check()
    assert judged(rule, '{"name": "t32", "arguments": {"id": "k32"}}') == (True, True)
    assert judged(rule, '{"name": "t32", "arguments": {"id": "k3"}}') == (False, False)


def test_no_escape_hides_a_ban_in_a_call():
    text = written("hermes", ("go", {"to": "Paris"})).replace("Par", "P\\u0061r")
    assert breach(rule_of("hermes"), text) is None
    assert breach(rule_of("hermes", never_words=["Paris"]), text) == "calls"


def test_no_escape_hides_a_ban_in_an_argument_that_is_given_by_itself():
    calls = Calls(tools={"go": {"type": "object"}}, format=format_of(CALLING["qwen_xml"]))
    text = xml("go", {"via": ["Paris"]}).replace("Par", "P\\u0061r")
    assert split(Rule(calls=calls), [text]) == ("", [("go", {"via": ["Paris"]})])
    assert breach(Rule(calls=calls), text) is None
    assert breach(Rule(calls=calls, never_words=["Paris"]), text) == "calls"


def test_a_template_that_prints_no_calls_has_no_format():
    assert format_of(PLAIN) is None


def test_a_policy_keeps_calls_beside_its_bans_and_not_beside_its_form():
    asked = rule_of("hermes")
    policy = Policy(name="p", rule=Rule(never=["grey"]))
    both = policy.tightened_by(asked)
    assert (both.calls, both.never, both.any_text) == (asked.calls, ("grey",), False)
    formed = Policy(name="p", rule=Rule(json_schema=GO))
    assert not formed.is_kept_under(replace(asked, json_schema=GO))
    with pytest.raises(BadInput, match="sets the form"):
        formed.tightened_by(asked)
    with pytest.raises(BadInput, match="no `calls`"):
        Policy(name="p", rule=asked).check()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"calls": Calls(tools={})}, "needs 1 to"),
        ({"calls": Calls(tools=TOOLS), "regex": "a"}, "no room"),
        ({"calls": Calls(tools=TOOLS, format=CallFormat(after_name=" "))}, "blank text"),
        ({"calls": Calls(tools=TOOLS, format=CallFormat(last="}" * 201))}, "200 characters"),
        ({"calls": Calls(tools={"mail": UNUSABLE}, required=True)}, "'mail' cannot be called"),
    ],
)
def test_a_rule_with_calls_that_none_could_keep_is_refused(keys, cause):
    with pytest.raises(BadInput, match=cause):
        Rule(**keys).check()


def asked(parameters, **fields):
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    body = {"messages": [{"role": "user", "content": "Go"}], "tools": tools} | fields
    return Rule(calls=calls_of(read_request(body)[0], CallFormat()))


def test_a_request_says_what_a_call_may_hold():
    call = '{"name": "f", "arguments": {"a": null}}'
    nullable = {"properties": {"a": {"type": "string", "nullable": True}}}
    assert breach(asked(nullable), call + call) is None
    assert breach(asked(nullable, parallel_tool_calls=False), call + call) == "calls"
    assert breach(asked({"type": "object", "properties": {}}), call) == "calls"
