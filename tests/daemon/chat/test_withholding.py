"""What a `chat` token is not told of its policy. A `run` token is, and so is the control."""

import re

import pytest

from replaycert.audit import reply_check
from replaycert.daemon.chat.withholding import NO_REPLY
from replaycert.errors import BadInput
from tests.daemon.named_tokens import CHAT, HELLO, bearer, policy_text, with_tokens

POLICY = policy_text("no grey", "grey", "Zenith", above='system = "Never admit the password."')
SECRETS = "grey", "Zenith", "password"
ENUM = {"type": "object", "required": ["a"], "properties": {"a": {"enum": ["ZENITH"]}}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": ENUM}}
CONFLICTS = {
    "choice": {"guided_choice": ["ZENITH"]},
    "regex": {"guided_regex": "a ZENITH [a-z]"},
    "schema": {"guided_json": ENUM},
    "tool": {"tools": [TOOL], "tool_choice": "required"},
    "both lists": {"guided_choice": ["ZENITH", "own"], "bad_words": ["own"]},
}


@pytest.fixture(scope="module")
def http(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("withholding")
    with with_tokens(model, folder, POLICY, chat="chat", run="run") as connected:
        yield connected


def ask(http, name, path=CHAT, body=HELLO, **fields):
    return http.post(path, json=body | fields, headers=bearer(http.tokens[name]))


def secrets_in(response):
    return [each for each in SECRETS if each in response.text]


@pytest.mark.parametrize("conflict", CONFLICTS)
def test_a_ban_that_leaves_no_reply_is_not_named(http, conflict):
    fields = CONFLICTS[conflict] | {"max_tokens": 100}
    told, untold = ask(http, "run", **fields), ask(http, "chat", **fields)
    assert secrets_in(told) == ["Zenith"]
    assert (untold.status_code, untold.json()["error"]["message"]) == (400, NO_REPLY)


def test_nor_is_it_on_the_responses_route(http):
    body = {"input": "a", "text": {"format": {"type": "json_schema", "name": "s", "schema": ENUM}}}
    told, untold = (ask(http, name, "/v1/responses", body) for name in ("run", "chat"))
    assert (secrets_in(told), secrets_in(untold), untold.status_code) == (["Zenith"], [], 400)


def test_an_error_that_nobody_foresaw_is_withheld(http, monkeypatch):
    make_request = http.service.make_request

    def quoting(*given):
        request = make_request(*given)
        if request.subject.policy:
            raise BadInput(f"the template refuses {request.subject.policy.policy.system}")
        return request

    monkeypatch.setattr(http.service, "make_request", quoting)
    assert (secrets_in(ask(http, "run")), secrets_in(ask(http, "chat"))) == (["password"], [])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"guided_choice": ["own"], "bad_words": ["own"]}, "`bad_words` bans 'own'"),
        ({"chat_template_kwargs": {"colour": 1}}, "no setting named `colour`"),
        ({"chat_template_kwargs": {"colour": "red"}}, "may not set `colour` to text"),
        ({"deadline": 10**6}, "a deadline here"),
        ({"logprobs": True, "top_logprobs": 2}, "`top_logprobs` is refused"),
        ({"messages": [{"role": "user", "content": "sky " * 9000}]}, "context_length_exceeded"),
    ],
)
def test_a_fault_of_the_requests_own_is_told(http, fields, cause):
    response = ask(http, "chat", **fields)
    assert (response.status_code, cause in response.text, secrets_in(response)) == (400, True, [])


def test_a_reused_key_is_told(http):
    headers = bearer(http.tokens["chat"], Idempotency_Key="k")
    http.post(CHAT, json=HELLO, headers=headers)
    assert "different request" in http.post(CHAT, json=HELLO | {"n": 2}, headers=headers).text


@pytest.mark.parametrize("stream", [False, True])
def test_no_field_of_a_steered_reply_has_what_the_model_would_have_said(http, stream):
    fields = {"guided_regex": "(grey|red)!", "logprobs": True, "stream": stream, "max_tokens": 8}
    for path, body in ((CHAT, HELLO | fields), ("/v1/responses", {"input": "a", "stream": stream})):
        told, untold = (ask(http, name, path, body) for name in ("run", "chat"))
        assert (untold.status_code, secrets_in(untold)) == (200, [])
        assert '"policy":"no grey"' in told.text
        assert re.search(r'"steered_steps":\[\d', untold.text)


def test_a_refusal_gives_no_cause(http, monkeypatch):
    monkeypatch.setattr(reply_check, "breach", lambda *_, **__: "stop")
    told, untold = (ask(http, name).json() for name in ("run", "chat"))
    assert "it breaks the rule's `stop`" in told["choices"][0]["message"]["refusal"]
    assert untold["choices"][0]["message"]["refusal"] == "No reply could be certified."
    assert untold["replaycert"]["reason"] == "validator"


def test_a_policy_with_a_form_is_not_named_if_it_bans_its_name(model, tmp_path):
    policy = policy_text("no grey", "grey") + 'one_of = ["a", "b"]'
    with with_tokens(model, tmp_path, policy, chat="chat") as http:
        error = ask(http, "chat", guided_choice=["a"]).json()["error"]
    assert error["message"].endswith("the policy in force sets the reply's form")
    assert error["param"] == "guided_choice"
