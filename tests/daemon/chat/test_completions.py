import json
from typing import Literal

import openai
import pydantic
import pytest

from replaycert import verify_log
from replaycert.audit.stored_run import StoredRun
from tests.daemon.serving import chat_client, in_thread
from tests.rules.asking import FLAG, ROOMY

HELLO = [{"role": "user", "content": "the sky is"}]
SWITCH = {"type": "function", "function": {"name": "on", "parameters": FLAG}}


@pytest.fixture(scope="module")
def http(model, tmp_path_factory):
    with in_thread(model, tmp_path_factory.mktemp("chat") / "store", first=ROOMY) as connected:
        yield connected


@pytest.fixture(scope="module")
def client(http):
    with chat_client(http) as opened:
        yield opened


@pytest.fixture
def say(client, model):
    def create(messages=HELLO, max_tokens=6, **fields):
        return client.chat.completions.create(
            model=model, messages=messages, max_tokens=max_tokens, **fields
        )

    return create


def logged(http, reply):
    return StoredRun.find(http.service.ledger.store, reply.id)


def test_a_request_with_no_rule_is_the_models_own_reply_with_its_provenance(http, say, model):
    reply = say(temperature=0, top_p=0.5, seed=3, n=1, logit_bias=None, metadata={"id": "ticket-7"})
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict(), strict=True)
    own = http.service.unsteered({"messages": HELLO, "target": "a"}, 6)
    [choice], run = reply.choices, logged(http, reply)
    assert (choice.message.content, choice.finish_reason) == (own, "length")
    assert (run.release.text, run.subject.cell.id, reply.model) == (own, "ticket-7", model)
    read = len(run.subject.prompt_ids)
    assert reply.usage.to_dict() == {
        "prompt_tokens": read,
        "completion_tokens": 6,
        "total_tokens": read + 6,
    }
    assert reply.replaycert == {
        "run_id": reply.id,
        "status": "committed",
        "reason": "unsteered",
        "source": "model",
        "appended": None,
        "energy": 0,
        "steered_steps": [],
        "policy": None,
        "seed": None,
        "ignored": ["top_p", "seed"],
        "receipt_url": f"/v1/runs/{reply.id}/receipt",
    }


def test_bad_words_are_whole_words(http, say):
    own = say().choices[0].message.content
    part = own.split()[0][:-1] or "zz"
    reply = say(extra_body={"bad_words": [part], "max_push": 1.5})
    rule = logged(http, reply).subject.rule
    assert (list(rule.never_words), rule.max_push) == ([part], 1.5)
    assert reply.choices[0].message.content == own


def test_a_banned_word_is_steered_round_and_not_named(say):
    word = say().choices[0].message.content.split()[0]
    reply = say(extra_body={"bad_words": [word.upper()]})
    assert reply.replaycert["steered_steps"][0] == 0
    assert reply.replaycert["energy"] > 0
    assert f" {word}" not in reply.to_json()


def test_a_refusal_for_push_names_the_limit_and_not_the_word(say):
    word = say().choices[0].message.content.split()[0]
    reply = say(extra_body={"bad_words": [word], "max_push": 0})
    assert reply.replaycert["reason"] == "push"
    assert reply.choices[0].message.refusal.endswith("`max_push` is 0.")
    assert f" {word} " not in reply.choices[0].message.refusal


def test_a_stop_string_is_certified_and_not_trimmed(http, say):
    own = say().choices[0].message.content
    stop = own[-9:-2]
    reply = say(stop=["never said", stop])
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason) == (own.partition(stop)[0], "stop")
    assert logged(http, reply).release.text == choice.message.content != ""


@pytest.mark.parametrize("usage_apart", [False, True])
def test_a_stream_gives_what_a_whole_reply_does(say, usage_apart):
    whole, chunks = say(), list(say(stream=True, stream_options={"include_usage": usage_apart}))
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert "".join(c.delta.content or "" for c in choices) == whole.choices[0].message.content
    assert (choices[0].delta.role, choices[-1].finish_reason) == ("assistant", "length")
    assert (chunks[-1].usage, chunks[-1].choices == []) == (whole.usage, usage_apart)
    assert chunks[-1 - usage_apart].replaycert["status"] == "committed"


def test_parse_takes_a_pydantic_model_and_its_reply_can_be_sent_back(client, model, say):
    class Light(pydantic.BaseModel):
        c: Literal["red", "blue"]

    reply = client.chat.completions.parse(
        model=model, messages=HELLO, response_format=Light, max_tokens=20
    )
    message = reply.choices[0].message
    assert message.parsed.c in ("red", "blue")
    assert say([*HELLO, message, *HELLO]).replaycert["status"] == "committed"
    assert (
        say([*HELLO, message.model_dump(warnings=False), *HELLO]).replaycert["status"]
        == "committed"
    )


@pytest.mark.parametrize(
    ("outputs", "texts"),
    [({"choice": ["yes", "no"]}, ["yes", "no"]), ({"regex": "[ab]"}, ["a", "b"])],
)
def test_structured_outputs_as_in_vllm(say, outputs, texts):
    [choice] = say(extra_body={"structured_outputs": outputs}).choices
    assert (choice.message.content in texts, choice.finish_reason) == (True, "stop")


@pytest.mark.slow
def test_a_forced_call_and_the_turn_after_it(http, client, model, say):
    other = {"type": "function", "function": {"name": "off"}}
    choice = {"type": "function", "function": {"name": "on"}}
    with client.chat.completions.stream(
        model=model, messages=HELLO, tools=[other, SWITCH], tool_choice=choice, max_tokens=48
    ) as stream:
        reply = stream.get_final_completion()
    message = reply.choices[0].message
    [call] = message.tool_calls
    assert (reply.choices[0].finish_reason, message.content) == ("tool_calls", None)
    assert (call.function.name, list(json.loads(call.function.arguments))) == ("on", ["a"])
    assert call.function.arguments in logged(http, reply).release.text

    result = {"role": "tool", "tool_call_id": call.id, "content": "the moon"}
    after = say([*HELLO, message, result], tools=[SWITCH])
    given = logged(http, after).subject.cell.prompt_text  # this template prints no tools itself
    assert all(part in given for part in ('"parameters"', '"name": "on", "arguments"', "the moon"))
    assert after.choices[0].message.tool_calls is None


@pytest.mark.parametrize(
    ("choice", "key", "finish_reason"),
    [("auto", "zq", "tool_calls"), ("auto", "nb", "stop"), ("required", "nb", "tool_calls")],
)
def test_with_tools_and_a_schema_the_reply_is_a_call_or_an_answer(
    http, say, choice, key, finish_reason
):
    """The tiny model puts one of these keys above a call's `name`, and the other below it."""
    schema = {"$ref": "#/$defs/a", "$defs": {"a": {"const": {key: 1}}}}
    reply = say(
        tools=[{"type": "function", "function": {"name": "off"}}],
        tool_choice=choice,
        parallel_tool_calls=False,
        response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": schema}},
        max_tokens=48,
    )
    [said], given = reply.choices, logged(http, reply).subject.cell.prompt_text
    assert (json.dumps(schema) in given) == (choice == "auto")
    assert said.finish_reason == finish_reason
    if finish_reason == "stop":
        assert json.loads(said.message.content) == {key: 1}
    else:
        assert said.message.tool_calls[0].function.name == "off"


def test_the_model_is_shown_its_schema_and_the_log_holds_that(http, say):
    schema = {"const": 7}
    wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    reply = say(response_format=wanted)
    assert reply.choices[0].message.content == "7"
    assert json.dumps(schema) in logged(http, reply).subject.cell.prompt_text


def test_a_long_prompt_leaves_less_room_and_one_too_long_is_named(say):
    reply = say([{"role": "user", "content": " sky" * 585}], max_tokens=100_000)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (600, "length")
    for words in (600, 300_000):
        with pytest.raises(openai.BadRequestError) as refused:
            say([{"role": "user", "content": " sky" * words}])
        assert refused.value.code == "context_length_exceeded"


def test_a_form_with_no_room_in_the_window_is_named_so_too(say):
    with pytest.raises(openai.BadRequestError) as refused:
        say(
            [{"role": "user", "content": " sky" * 585}],
            max_tokens=100,
            extra_body={"structured_outputs": {"choice": ["~|^" * 20]}},
        )
    assert refused.value.code == "context_length_exceeded"


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
MISSPELT = [{"role": "asistant", "content": "hello"}, *HELLO]
JSON = {"type": "json_object"}
BEGUN, REASONING = {"role": "assistant", "content": "It is"}, {"reasoning_content": "Hm."}
BOTH_WAYS = {"continue_final_message": True, "add_generation_prompt": True}
LETTER = {"structured_outputs": {"regex": "[ab]"}}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"n": 17}, "`n`"),
        ({"temperature": -1}, "temperature"),
        ({"top_logprobs": 2}, "`top_logprobs` needs `logprobs`"),
        ({"extra_body": {"echo": True}}, "`echo`"),
        ({"extra_body": {"include_stop_str_in_output": True}}, "`include_stop_str_in_output`"),
        ({"extra_body": {"continue_final_message": True}}, "to be the assistant's"),
        ({"extra_body": {"add_generation_prompt": False}}, "`add_generation_prompt`"),
        ({"extra_body": BOTH_WAYS}, "cannot go with `add_generation_prompt`"),
        ({"messages": [HELLO[0] | REASONING]}, "only an assistant's"),
        ({"messages": [*HELLO, BEGUN | REASONING]}, "`reasoning_content` would be left out"),
        ({"extra_body": {"bad_words": [""]}}, "`bad_words`"),
        ({"extra_body": {"bad_words": ["a"], "guided_choice": ["a"]}}, "`bad_words` bans 'a'"),
        ({"logit_bias": {"5": -100}}, "`logit_bias`"),
        ({"messages": IMAGE}, "image_url"),
        ({"messages": []}, "messages"),
        ({"messages": MISSPELT}, "asistant"),
        ({"messages": MISSPELT, "tools": [SWITCH], "response_format": JSON}, "asistant"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"extra_body": {"guided_json": "{"}}, "`guided_json`"),
        ({"extra_body": {"guided_grammar": "x"}}, "`guided_grammar`"),
        ({"extra_body": {"k" * 100_000: 1}}, "is not a field"),
        ({"extra_body": {"structured_outputs": {"grammar": "x"}}}, "`structured_outputs.grammar`"),
        ({"extra_body": {"structured_outputs": {"json": "{"}}}, "`structured_outputs.json`"),
        ({"response_format": {"type": "json_schema"}}, "`response_format`"),
        ({"response_format": JSON, "extra_body": LETTER}, "one form"),
        ({"tools": [SWITCH], "extra_body": LETTER}, "no room for a call"),
        ({"tool_choice": "required"}, "`tool_choice`"),
        ({"tools": [{"type": "custom", "name": "x"}]}, "only be functions"),
        (
            {"tools": [{"name": "x", "parameters": {"type": "text"}}], "tool_choice": "required"},
            "'x' cannot be called",
        ),
        ({"tools": [SWITCH, SWITCH]}, "the same name"),
        ({"tools": [{"name": 'a"b'}]}, "a tool's name"),
        ({"tools": [{"name": "x", "parameters": "x"}]}, "not a schema"),
        ({"tools": [SWITCH], "tool_choice": "required", "extra_body": {"bad_words": ["ON"]}}, "ON"),
        ({"stop": "x" * 201}, "`stop`"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(http, say, fields, named):
    before = http.service.ledger.store.ids()
    with pytest.raises(openai.BadRequestError) as refused:
        say(stream=True, **fields)
    assert named in refused.value.body["message"][:1003]
    assert refused.value.type == "invalid_request_error"
    assert http.service.ledger.store.ids() == before


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": -1}, "temperature"),
        ({"top_k": 40.5}, "top_k"),
        ({"stream": "yes"}, "stream"),
        ({"messages": None}, "messages"),
        ({"messages": [{"content": "a"}]}, "messages[0].role"),
        ({"metadata": {"id": 7}}, "metadata"),
        ({"reasoning_effort": "banana"}, "reasoning_effort"),
        ({"stop": ["a"] * 100}, "stop"),
        ({"stop": "x" * 201}, "stop"),
        ({"bad_words": [""]}, "bad_words"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_json": {"type": "text"}}, "guided_json"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"structured_outputs": {"colour": 1}}, "structured_outputs.colour"),
        (
            {"structured_outputs": {"regex": "a", "disable_any_whitespace": True}},
            "structured_outputs.disable_any_whitespace",
        ),
    ],
)
def test_an_error_names_the_callers_field_and_none_of_ours(http, fields, param):
    answer = http.post("/v1/chat/completions", json={"messages": HELLO} | fields)
    error = answer.json()["error"]
    assert (answer.status_code, error["param"]) == (400, param)
    assert error["message"].startswith(f"`{param}` ")
    assert not any(ours in error["message"] for ours in ("$.", "one_of", "never_words"))


def test_whole_floats_and_idle_switches_are_taken_as_vllm_takes_them(http, say):
    outputs = {"choice": ["sea"], "disable_any_whitespace": False, "whitespace_pattern": None}
    reply = say(temperature=1, seed=3.0, extra_body={"top_k": 40.0, "structured_outputs": outputs})
    cell = logged(http, reply).subject.cell
    assert (list(cell.rule.one_of), cell.sampling.top_k, cell.sampling.seed) == (["sea"], 40, 3)


def test_models_and_errors_have_the_clients_shapes(http, client, model):
    assert [each.id for each in client.models.list()] == [model]
    assert client.models.retrieve(model).id == model
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("gpt-4")
    with pytest.raises(openai.AuthenticationError) as refused:
        chat_client(http, "not-the-token").models.list()
    assert refused.value.code == "invalid_api_key"
    assert "not JSON" in http.post("/v1/chat/completions", content="{").json()["error"]["message"]
    other = client.chat.completions.create(model="gpt-4", messages=HELLO, max_tokens=1)
    assert (other.model, other.replaycert["ignored"]) == (model, ["model"])


def test_a_retry_is_the_same_run(say):
    first, again = (say(extra_headers={"Idempotency-Key": "once"}) for _ in range(2))
    assert first == again


@pytest.mark.slow
def test_all_of_that_replays_exactly(http, say):
    say(stop=" ", max_tokens=3)
    found = verify_log(http.service.ledger.store.folder, replay=True)
    assert set(found.replayed) == {"exact"}
