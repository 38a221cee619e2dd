import json
import re

import openai
import pydantic
import pytest
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import Response, ResponseStreamEvent

from replaycert.audit.stored_run import StoredRun
from replaycert.daemon.chat import delivery
from replaycert.daemon.chat.events import (
    CallDelta,
    ContentDelta,
    Logprob,
    Provenance,
    ReasoningDelta,
    ReplyEnded,
    ReplyOpened,
    Usage,
    WholeReply,
)
from replaycert.daemon.problems import HttpRefusal
from replaycert.daemon.responses.request import read_response_request
from replaycert.daemon.responses.writer import ResponseWriter
from tests.daemon.serving import chat_client, in_thread
from tests.rules.asking import FLAG, ROOMY

SKY = {"role": "user", "content": "the sky is"}
ON = {"type": "function", "name": "on", "parameters": FLAG, "strict": True}
OFF = {"type": "function", "name": "off", "parameters": None}
JSON = {"text": {"format": {"type": "json_object"}}}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


class Flag(pydantic.BaseModel):
    a: bool


@pytest.fixture(scope="module")
def http(model, tmp_path_factory):
    store = tmp_path_factory.mktemp("responses") / "store"
    with in_thread(model, store, first=ROOMY) as connected:
        yield connected


@pytest.fixture(scope="module")
def client(http):
    with chat_client(http) as opened:
        yield opened


@pytest.fixture
def ask(model):
    return {"model": model, "input": [SKY], "max_output_tokens": 48, "temperature": 0}


def logged(http, response):
    return StoredRun.find(http.service.ledger.store, response.id)


def events_in(stream):
    """Each must have the official type's every field, its own name, and the next number."""
    named = re.findall(r"(?m)^event: (.*)\ndata: (.*)\n\n", stream)
    events = [EVENT.validate_json(data, strict=True) for _, data in named]
    assert [(n, name) for n, (name, _) in enumerate(named)] == [
        (event.sequence_number, event.type) for event in events
    ]
    return events


def test_a_response_is_the_reply_that_chat_gives(http, client, model, ask):
    ask |= {"input": SKY["content"], "instructions": "the moon", "max_output_tokens": 6}
    response = client.responses.create(**ask, store=True, truncation="auto", metadata={"id": "t7"})
    Response.model_validate(response.to_dict(), strict=True)
    messages = [{"role": "system", "content": "the moon"}, SKY]
    chat = client.chat.completions.create(
        model=model, messages=messages, max_tokens=6, temperature=0
    )
    run = logged(http, response)
    assert response.output_text == chat.choices[0].message.content == run.release.text
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens) == (chat.usage.prompt_tokens, 6)
    assert {"store", "truncation"} <= set(response.replaycert["ignored"])
    assert (run.subject.cell.id, response.store) == ("t7", False)

    events = events_in(http.post("/v1/responses", json=ask | {"stream": True}).text)
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == events[-1].response.output_text == response.output_text
    assert (events[0].type, events[-1].type) == ("response.created", "response.incomplete")


def test_a_sampled_response_has_logprobs_and_names_what_it_ignored(http, client, ask):
    ask |= {"temperature": 1, "max_output_tokens": 4, "extra_body": {"seed": 3}}
    include, reasoning = ["message.output_text.logprobs"], {"effort": "low", "summary": "auto"}
    response = client.responses.create(**ask, include=include, reasoning=reasoning)
    [part] = response.output[0].content
    run = logged(http, response)
    reply = run.reply(run.trials[-1])
    assert [bytes(each.bytes) for each in part.logprobs] == [each.spelling for each in reply.tokens]
    assert tuple(each.logprob for each in part.logprobs) == reply.logprobs
    assert response.replaycert["seed"] == 3
    assert set(response.replaycert["ignored"]) == {"reasoning.effort", "reasoning.summary"}


def test_a_structured_reply_is_parsed_whole_and_streamed(client, ask):
    parsed = client.responses.parse(**ask, text_format=Flag)
    assert (parsed.status, type(parsed.output_parsed)) == ("completed", Flag)
    with client.responses.stream(**ask, text_format=Flag) as stream:
        assert stream.get_final_response().output_parsed == parsed.output_parsed


def test_a_tool_loop_sends_back_what_it_was_given(http, client, ask):
    choice = {"type": "function", "name": "on"}
    with client.responses.stream(**ask, tools=[OFF, ON], tool_choice=choice) as stream:
        first = stream.get_final_response()
    [call] = first.output
    assert (call.type, call.name, list(call.parsed_arguments)) == ("function_call", "on", ["a"])
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "the moon"}
    ask |= {"input": [SKY, call, result], "max_output_tokens": 4}
    second = client.responses.create(**ask, tools=[ON])
    given = logged(http, second).subject.cell.prompt_text
    assert all(part in given for part in ('"name": "on", "arguments"', "the moon"))
    third = client.responses.create(**ask | {"input": [SKY, *second.output, SKY]})
    assert second.output_text.strip() in logged(http, third).subject.cell.prompt_text


def test_the_items_of_one_turn_are_one_message():
    said = {"type": "output_text", "text": "Wait.", "annotations": [], "logprobs": []}
    reasoning = {"type": "reasoning_text", "text": "Hm."}
    call = {"type": "function_call", "id": "fc_1", "name": "off", "arguments": "{}"}
    result = {"type": "function_call_output", "output": [{"type": "input_text", "text": "done"}]}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Go."}]},
        {"type": "reasoning", "id": "rs_0", "summary": [], "encrypted_content": "opaque"},
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": [reasoning]},
        {
            "type": "message",
            "id": "m",
            "role": "assistant",
            "status": "completed",
            "content": [said],
        },
        *(call | {"call_id": each} for each in "ab"),
        *(result | {"call_id": each} for each in "ab"),
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
    ]
    messages = read_response_request({"input": items}).chat.messages
    assert [(each.role, each.text, each.tool_call_id) for each in messages] == [
        ("user", "Go.", None),
        ("assistant", "Wait.", None),
        ("tool", "done", "a"),
        ("tool", "done", "b"),
        ("assistant", "No.", None),
    ]
    assert [each.id for each in messages[1].tool_calls] == ["a", "b"]
    assert messages[1].reasoning_content == "Hm."


def test_what_asks_for_nothing_is_as_in_chat():
    turns = [SKY, {"role": "assistant", "content": None}, SKY]
    chat = read_response_request({"input": turns, "max_output_tokens": -1, "n": 1}).chat
    assert (chat.max_tokens, chat.n) == (None, 1)
    assert [each.text for each in chat.messages] == [SKY["content"], "", SKY["content"]]


def test_only_the_allowed_tools_are_offered():
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [OFF]}
    chat = read_response_request({"input": "Go.", "tools": [ON, OFF], "tool_choice": allowed}).chat
    assert chat.tools == ({"type": "function", "function": {"name": "off"}},)
    assert chat.tool_choice == "required"


@pytest.mark.parametrize(
    ("fields", "param", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "no conversation is stored"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "no conversation is stored"),
        ({"background": True}, "background", "no response is stored"),
        ({"input": [SKY, {"type": "item_reference", "id": "m"}]}, "input", "`store` is false"),
        ({"input": [{"id": "m"}]}, "input", "`item_reference`"),
        ({"input": [{"type": "web_search_call", "id": "w"}]}, "input", "web_search_call"),
        ({"input": [SKY | {"content": [{"type": "input_image"}]}]}, "input", "input_image"),
        ({"input": [SKY | {"content": [{"type": "input_text"}]}]}, "input", "lacks its `text`"),
        ({"input": [7]}, "input[0]", "got `int`"),
        ({"input": [SKY | {"content": None}]}, None, "content"),
        ({"reasoning": {"effort": 3}}, "reasoning.effort", "`reasoning.effort` is not valid"),
        ({"reasoning": {"effort": "banana"}}, "reasoning.effort", "banana"),
        ({"max_output_tokens": 0.0}, "max_output_tokens", ">= 1"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "text.format", ""),
        ({"tools": [{"type": "web_search"}]}, "tools", "web_search"),
        ({"tools": [{"type": "function", "function": OFF}]}, "tools", "no `name`"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice", "a list of `tools`"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "needs its `schema`"),
        ({"max_tokens": 4}, "max_tokens", "on this route it is `max_output_tokens`"),
        (JSON | {"structured_outputs": {"regex": "a"}}, "structured_outputs.regex", "one form"),
        ({"n": 2}, "n", "one reply"),
        ({"colour": "red"}, "colour", "not a field"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(http, ask, fields, param, named):
    answer = http.post("/v1/responses", json=ask | fields)
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, param)
    assert named in answer.json()["error"]["message"]


def test_no_response_can_be_fetched(client):
    with pytest.raises(openai.BadRequestError, match="none is stored"):
        client.responses.retrieve("resp_1")


def test_an_error_after_the_status_is_raised_by_the_client(client, ask, monkeypatch):
    monkeypatch.setattr(delivery, "SHORT_DEADLINE_SECONDS", 0)
    stream = client.responses.create(**ask, stream=True, extra_body={"deadline": 1e-9})
    with pytest.raises(openai.APIError, match="deadline"):
        list(stream)


def test_the_route_is_in_the_openapi_document(http):
    document = http.get("/openapi.json").json()
    assert "ResponseRequest" in json.dumps(document["paths"]["/v1/responses"])
    named = set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document)))
    assert named <= set(document["components"]["schemas"])


OPENED = ReplyOpened("run", 1, "model")


def ended(finish_reason, **texts):
    provenance = Provenance(**dict.fromkeys(Provenance.__struct_fields__) | {"ignored": []})
    return ReplyEnded(finish_reason, Usage(2, 3, 5), provenance, **texts)


def outline(item):
    if item.type == "function_call":
        return item.name + item.arguments
    return [(part.type, getattr(part, "refusal", None) or part.text) for part in item.content]


@pytest.mark.parametrize(
    ("fields", "said", "ending", "wanted"),
    [
        (
            {},
            [
                *(ReasoningDelta("H"), ReasoningDelta("m")),
                *(ContentDelta("O", [Logprob("O", -1.0, [79], [])]), ContentDelta("K")),
                *(CallDelta("a", "on", "{}"), CallDelta("b", "off", "{}"), ContentDelta("!")),
            ],
            ended("tool_calls"),
            [
                [("reasoning_text", "Hm")],
                [("output_text", "OK")],
                "on{}",
                "off{}",
                [("output_text", "!")],
            ],
        ),
        (
            {},
            [ContentDelta("", [Logprob("<", -1.0, [60], [])]), CallDelta("a", "on", "{}")],
            ended("tool_calls"),
            ["on{}"],
        ),
        ({}, [], ended("stop"), [[("output_text", "")]]),
        (JSON, [], ended("length"), []),
        (
            {},
            [ContentDelta("So")],
            ended("content_filter", refusal="No."),
            [[("output_text", "So"), ("refusal", "No.")]],
        ),
        ({}, [], ended("content_filter", fallback="Sorry."), [[("output_text", "Sorry.")]]),
        (JSON, [], ended("content_filter", fallback="Sorry."), [[("refusal", "Sorry.")]]),
    ],
)
def test_a_stream_builds_the_plain_response(fields, said, ending, wanted):
    writer = ResponseWriter(read_response_request({"input": "Go."} | fields))
    sent = [b"".join(writer.streamed(0, event)) for event in (OPENED, *said, ending)]
    events = events_in(b"".join(sent).decode())
    state = ResponseStreamState(input_tools=openai.omit, text_format=openai.omit)
    for event in events:
        state.handle_event(event)
    response = events[-1].response
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert (list(map(outline, response.output)), done) == (wanted, response.output)
    is_whole = ending.finish_reason in ("stop", "tool_calls")
    assert response.status == ("completed" if is_whole else "incomplete")
    whole = writer.whole([WholeReply(OPENED, said, ending)])
    assert delivery.server_sent(whole).removeprefix(b"data: ").strip() in sent[-1]
    if ending.fallback:
        assert all(event.replaycert for event in events if event.type.endswith(".delta"))


def test_a_stream_that_fails_keeps_what_it_had_sent():
    writer = ResponseWriter(read_response_request({"input": "Go."}))
    sent = [b"".join(writer.streamed(0, event)) for event in (OPENED, ContentDelta("So"))]
    sent += writer.failed(HttpRefusal(503, "draining"))
    *_, error, failed = events_in(b"".join(sent).decode())
    assert (error.message, failed.response.error.message) == ("draining", "draining")
    assert (failed.response.status, failed.response.output_text) == ("failed", "So")
