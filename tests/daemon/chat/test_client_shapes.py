"""What agents and other servers' clients really send."""

from functools import partial

import pytest

from replaycert.audit.stored_run import StoredRun
from tests.daemon.serving import chat_client, in_thread
from tests.rules.asking import ROOMY

HI, BEGUN = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It is"}


@pytest.fixture(scope="module")
def ask(model, tmp_path_factory):
    """It gives the reply, and what the log says that the model was given."""
    store = tmp_path_factory.mktemp("shapes") / "store"
    with in_thread(model, store, first=ROOMY) as http, chat_client(http) as client:
        create = partial(client.chat.completions.create, model=model, max_tokens=3)

        def asked(*messages, **fields):
            reply = create(messages=messages, extra_body=fields)
            assert reply.replaycert["status"] == "committed"
            return reply, StoredRun.find(http.service.ledger.store, reply.id).subject

        yield asked


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning"])
def test_an_earlier_turns_reasoning_is_kept(ask, name):
    _, subject = ask(HI, BEGUN | {name: "A greeting."}, HI)
    assert subject.cell.messages[1].reasoning_content == "A greeting."


def test_an_assistants_turn_with_nothing_in_it(ask):
    _, subject = ask(HI, {"role": "assistant", "content": None}, HI)
    assert [message.text for message in subject.cell.messages] == ["Hi", "", "Hi"]


def test_an_empty_user_message(ask):
    reply, _ = ask({"role": "user", "content": ""})
    assert reply.choices[0].message.content


def test_the_model_is_shown_arguments_that_were_cut_off(ask):
    function = {"name": "weather", "arguments": '{"city": "Os'}
    call = {"id": "c1", "type": "function", "function": function}
    called = {"role": "assistant", "content": None, "tool_calls": [call]}
    _, subject = ask(HI, called, {"role": "tool", "tool_call_id": "c1", "content": None}, HI)
    assert r'{"invalid_json": "{\"city\": \"Os"}' in subject.cell.prompt_text


def test_max_tokens_of_minus_one_is_no_limit(ask):
    unlimited, default = (ask(HI, max_tokens=n, guided_choice=["a"])[1] for n in (-1, None))
    window = 600
    assert unlimited.rule.max_tokens == default.rule.max_tokens == window - len(default.prompt_ids)


def test_the_last_message_is_continued_unless_a_new_turn_is_asked_for(ask):
    def prompt(**fields):
        return ask(HI, BEGUN, **fields)[1].prompt_ids

    continued, opened = prompt(), prompt(add_generation_prompt=True)
    assert prompt(continue_final_message=True, add_generation_prompt=False) == continued
    assert prompt(continue_final_message=False) == opened
    assert opened[: len(continued)] == continued != opened


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"guided_choice": ["yes"]}, "yes"),
        ({"guided_regex": "a"}, "a"),
        ({"guided_json": {"const": 7}}, "7"),
        ({"guided_json": '{"const": 7}'}, "7"),
    ],
)
def test_vllms_earlier_names_for_a_form(ask, fields, text):
    assert ask(HI, max_tokens=8, **fields)[0].choices[0].message.content == text


def test_vllms_defaults_pass_and_its_hints_are_listed(ask):
    defaults = {"echo": False, "skip_special_tokens": True, "min_tokens": 0, "stop_token_ids": []}
    options = {"continuous_usage_stats": True}
    reply, subject = ask(HI, **defaults, priority=2, request_id="r7", stream_options=options)
    assert reply.replaycert["ignored"] == ["priority", "stream_options.continuous_usage_stats"]
    assert subject.cell.id == "r7"
