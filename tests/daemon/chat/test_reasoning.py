"""Reasoning comes back apart from the content, and a begun reply is continued."""

import openai
import pytest

from replaycert import Client, Rule
from replaycert.rules.policy import Policy
from tests.daemon.serving import TOKEN, chat_client, in_thread
from tests.rules.asking import ROOMY
from tests.rules.test_thinking import LIST, REASONING, asked, save_thinker

SKY = {"role": "user", "content": "sky"}
ASK = {"model": "any", "messages": [SKY], "max_tokens": 20}
THINK = ASK | {"reasoning_effort": "low"}
AS_LIST = {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": LIST}}}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return save_thinker(tmp_path_factory.mktemp("thinker"))


@pytest.fixture(scope="module")
def http(thinker, tmp_path_factory):
    with in_thread(thinker, tmp_path_factory.mktemp("log") / "store", first=ROOMY) as connected:
        yield connected


def said(http, **request):
    """The same whether it is streamed or not."""
    with chat_client(http) as client:
        [plain] = client.chat.completions.create(**request).choices
        chunks = [
            each.choices[0] for each in client.chat.completions.create(**request, stream=True)
        ]
    message, deltas = plain.message.to_dict(), [each.delta.to_dict() for each in chunks]
    parts = [message.get(key) or "" for key in ("reasoning_content", "content")]
    for key, part in zip(("reasoning_content", "content"), parts, strict=True):
        assert "".join(each.get(key) or "" for each in deltas) == part
    assert chunks[-1].finish_reason == plain.finish_reason
    return *parts, plain.finish_reason


@pytest.mark.parametrize(
    ("request_", "reply"),
    [
        (THINK, (REASONING, "[1,2]", "stop")),
        (THINK | AS_LIST, (REASONING, "[1,2]", "stop")),
        (THINK | {"max_tokens": 3}, (" grey owl", "", "length")),
        (THINK | AS_LIST | {"max_tokens": 3}, ("", "", "length")),
        (ASK | AS_LIST | {"reasoning_effort": "none"}, ("", "[1,2]", "stop")),
    ],
)
def test_reasoning_is_apart_from_the_content(http, request_, reply):
    assert said(http, **request_) == reply


def test_the_templates_own_switch_overrules_the_effort(http):
    def switched(on):
        return {"extra_body": {"chat_template_kwargs": {"enable_thinking": on}}}

    assert said(http, **THINK, **switched(False))[0] == ""
    assert said(http, **ASK, **switched(True), reasoning_effort="none")[0] == REASONING


def test_a_model_that_cannot_think_lists_the_effort_as_ignored(model, store):
    with in_thread(model, store) as http:
        reply = http.post("/v1/chat/completions", json=THINK | {"max_tokens": 2}).json()
    assert "reasoning_effort" in reply["replaycert"]["ignored"]


def test_a_policys_bans_hold_for_the_reasoning_and_its_form_for_the_answer(thinker, store):
    policy = Policy(name="lists", rule=Rule(regex=r"\[1,[34]\]", never=["owl"]))
    with in_thread(thinker, store, policy=policy, first=ROOMY) as http:
        assert said(http, **THINK) == (REASONING.replace("owl", "fox"), "[1,3]", "stop")


@pytest.mark.parametrize(("allow", "bird"), [([], "fox"), (["owl of the"], "owl")])
def test_patterns_hold_for_the_reasoning_and_append_follows_the_answer(thinker, store, allow, bird):
    rule = Rule(never_patterns=["ow+l", "card"], allow=allow)
    policy = Policy(name="birds", append="Note.", rule=rule)
    with in_thread(thinker, store, policy=policy, first=ROOMY) as http:
        assert said(http, **THINK) == (REASONING.replace("owl", bird), "[1,2]\n\nNote.", "stop")


def test_a_begun_reply_is_continued_or_refused(http):
    def after(begun):
        return ASK | AS_LIST | {"messages": [SKY, {"role": "assistant", "content": begun}]}

    assert said(http, **after("[7,1")) == ("", ",2]", "stop")
    with pytest.raises(openai.BadRequestError, match="cannot go on from the assistant's begun"):
        said(http, **after('{"a":'))


def test_the_client_is_given_the_parts_apart(http):
    cell = asked(json_schema=LIST)
    with Client(str(http.base_url), token=TOKEN) as client, client.stream(cell) as stream:
        parts = zip(*((each.reasoning, each.text) for each in stream), strict=True)
        assert tuple(map("".join, parts)) == (REASONING, "[1,2]")
        assert stream.result().reasoning == REASONING


def test_the_command_line_shows_the_parts_apart(thinker, store, cli):
    settings = "--chat-template-kwargs", '{"enable_thinking": true}'
    run = "run", "--model", thinker, "--store", store, "--prompt", "sky", *settings, "--never", "x"
    lines = [line.split() for line in cli(*run).out.splitlines()]
    assert ["reasoning", *REASONING.split()] in lines
    assert ["reply", "[1,2]"] in lines
    streamed = cli(*run, "--stream")
    assert (REASONING in streamed.err, streamed.out.split()[0]) == (True, "[1,2]")


def test_a_response_has_its_reasoning_as_an_item_that_can_be_sent_back(http):
    ask = {"model": "any", "input": [SKY], "reasoning": {"effort": "low"}, "max_output_tokens": 20}
    with chat_client(http) as client:
        with client.responses.stream(**ask) as stream:
            response = stream.get_final_response()
        cut = client.responses.create(**ask | {"max_output_tokens": 3})
        plain = client.responses.create(**ask | {"reasoning": None})
        after = client.responses.create(**ask | {"input": [SKY, *response.output, SKY]})
    reasoning, _ = response.output
    assert (reasoning.content[0].text, response.output_text) == (REASONING, "[1,2]")
    assert ([item.type for item in cut.output], after.status) == (["reasoning"], "completed")
    counts = [each.usage.output_tokens_details.reasoning_tokens for each in (response, cut, plain)]
    assert counts == [8, 3, 0]  # five words, two tags and a newline
