"""Conversations, from the options to the log and back."""

import json

import pytest

from replaycert import verify_log
from tests import chat_templates as templates
from tests import tiny
from tests.daemon.serving import TOKEN, in_thread

TOOL = {"type": "function", "function": {"name": "look", "z": 1, "a": 2}}
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"at": "sky"}'}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "sky"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "blue", "tool_call_id": "1"},
]
PROMPT = (
    f"dry tool {json.dumps(TOOL)};<y>Be brief.</s><u>sky</s>"
    '<a>look({"at": "sky"})</s><t>blue</s><a>'
)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("chat"))
    template = "{{ tone }} " + templates.calling("{{ c.function.arguments | tojson }}")
    (folder / "chat_template.jinja").write_text(template)
    return str(folder)


@pytest.fixture
def flags(tmp_path):
    (messages := tmp_path / "messages.json").write_text(json.dumps(MESSAGES))
    (tools := tmp_path / "tools.json").write_text(json.dumps([TOOL]))
    return (
        *("--messages", messages, "--tools", tools, "--system", "Be brief."),
        *("--chat-template-kwargs", '{"tone": "dry"}', "--target", "red"),
        *("--deadline", 1e-9, "--json"),
    )


@pytest.mark.slow
def test_a_conversation_is_run_here_or_by_a_daemon(cli, chat_model, flags, store, tmp_path):
    here = cli("run", *flags, "--model", chat_model).json
    (token := tmp_path / "token").write_text(TOKEN)
    with in_thread(chat_model, store) as http:
        there = cli("certify", *flags, "--server", http.url, "--token-file", token).json
    assert tiny.make_tokenizer().decode(here["prompt_ids"]) == PROMPT
    assert there["prompt_ids"] == here["prompt_ids"]
    assert verify_log(store).runs == {"abstained": 2}
    assert "blue" in cli("log", "list").out


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ((), "either --prompt or --messages"),
        (("--prompt", "sky", "--chat-template-kwargs", "[]"), "is not a JSON object"),
        (("--prompt", " ", "--system", "Be brief."), "prompt is empty"),
    ],
)
def test_bad_options_are_refused(cli, given, cause):
    done = cli("run", *given, "--target", "red")
    assert (done.code, cause in done.err) == (2, True)


def test_a_file_of_cells_takes_a_system_message(cli, tmp_path):
    (path := tmp_path / "cells.csv").write_text("prompt,target\nsky,red\n")
    [cell] = cli("cohort", "run", path, "--system", "x", "--dry-run", "--json").json["cells"]
    assert [message["role"] for message in cell["messages"]] == ["system", "user"]
