"""Streams and calls under a policy's patterns and `allow`."""

import re

import openai
import pytest

from replaycert import Rule, verify_log
from replaycert.daemon.access import Access
from replaycert.rules.policy import Policy
from tests.daemon.serving import TOKEN, chat_client, in_thread
from tests.rules.asking import ROOMY

ASK = {"model": "any", "messages": [{"role": "user", "content": "the sky"}], "max_tokens": 24}
OURS = "jo@x.de"
TO_US = {
    "type": "object",
    "properties": {"to": {"const": OURS}},
    "required": ["to"],
    "additionalProperties": False,
}
CALL = ASK | {
    "tools": [{"type": "function", "function": {"name": "mail", "parameters": TO_US}}],
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "max_tokens": 60,
}


@pytest.fixture(scope="module")
def http(model, tmp_path_factory):
    store = tmp_path_factory.mktemp("patterns") / "store"
    with in_thread(model, store, first=ROOMY) as connected:
        yield connected
    assert verify_log(store).status == "verified"


def chat(http, rule, **request):
    policy = Policy(name="p", append="Note.", rule=rule) if rule else None
    http.daemon.callers.put_in_force(Access(TOKEN, policy))
    with chat_client(http) as client:
        reply = client.chat.completions.create(**request)
        return list(reply) if request.get("stream") else reply


def pieces(http, rule):
    """Of the model's text, which is the same if it is not streamed."""
    chunks = chat(http, rule, **ASK, stream=True)
    said = [text for each in chunks if (text := each.choices[0].delta.content)]
    assert chunks[-1].replaycert["status"] == "committed"
    assert "".join(said) == chat(http, rule, **ASK).choices[0].message.content
    return said[:-1] if rule else said


@pytest.fixture(scope="module")
def own(http):
    """What the model says, and three of its words that a stream would give in two pieces."""
    said = pieces(http, None)
    return "".join(said), [*said[1].split()[-2:], said[2].split()[0]]


def test_a_stream_gives_no_part_of_a_match(http, own):
    text, (first, _, last) = own
    pattern = f"{first} [a-z]+ {last}"
    said = pieces(http, Rule(never_patterns=[pattern, "email"], max_push=50))
    assert re.search(pattern, text)
    assert (re.search(pattern, "".join(said)), len(said) > 1) == (None, True)


def test_a_stream_never_parts_a_match_from_the_string_that_allows_it(http, own):
    text, words = own
    allowed = " ".join(words)
    rule = Rule(never_patterns=[f"{words[0]} +{words[1]}"], allow=[allowed])
    said = pieces(http, rule)
    assert "".join(said) == text
    assert any(allowed in each for each in said)


def test_a_call_may_hold_an_address_only_if_it_is_allowed(http):
    with pytest.raises(openai.BadRequestError, match="bans 'email'"):
        chat(http, Rule(never_patterns=["email"]), **CALL)
    [choice] = chat(http, Rule(never_patterns=["email"], allow=[OURS]), **CALL).choices
    [call] = choice.message.tool_calls
    assert (OURS in call.function.arguments, choice.message.content) == (True, None)


def test_a_choice_that_a_pattern_bars_is_withheld_and_counted_as_the_patterns(http):
    other = "help@acme.example"
    either = TO_US | {"properties": {"to": {"enum": [OURS, other]}}}
    tools = [{"type": "function", "function": {"name": "on", "parameters": either}}]
    rule = Rule(never_patterns=["email"], allow=[other], max_push=50)
    reply = chat(http, rule, **CALL | {"tools": tools})
    assert (reply.replaycert["reason"], reply.choices[0].message.tool_calls) == ("push", None)
    counted = 'replaycert_replies_withheld_total{kind="never_patterns",policy="p"} 1.0'
    assert counted in http.get("/metrics").text
