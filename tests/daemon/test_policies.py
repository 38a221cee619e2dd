import openai
import pytest
from msgspec.structs import replace

from replaycert import BadInput, Client, Rule, Runtime, verify_log
from replaycert.audit import reply_check, run_audit
from replaycert.audit.stored_run import StoredRun
from replaycert.rules.policy import Policy
from replaycert.rules.refusal import Refusal
from replaycert.wire.encoding import encode
from tests.cells import EASY, PROMPT
from tests.daemon.serving import TOKEN, chat_client, in_thread
from tests.rules.asking import ROOMY

HELLO = [{"role": "user", "content": "the sky is"}]
NO_GREY = Policy(name="no grey", fallback="Ask a person.", rule=Rule(never=["grey"], max_tokens=4))
STRING = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"type": "string"}}}
HOPELESS = {"structured_outputs": {"choice": ["~"]}, "max_energy": 1e-9}


@pytest.fixture(scope="module")
def http(model, tmp_path_factory):
    store = tmp_path_factory.mktemp("policy") / "store"
    with in_thread(model, store) as before:
        keyed = {"Idempotency-Key": "from before"}
        certified = before.post("/v1/certify", json=EASY.to_dict()).json()
        before.post("/v1/run", json=EASY.to_dict(), headers=keyed)
    with in_thread(model, store, policy=NO_GREY, first=ROOMY) as connected:
        connected.unbound = certified["run_id"]
        yield connected


def say(http, **fields):
    with chat_client(http) as client:
        return client.chat.completions.create(model="any", messages=HELLO, **fields)


def say_in_chunks(http, **fields):
    with chat_client(http) as client:
        chunks = client.chat.completions.create(model="any", messages=HELLO, stream=True, **fields)
        return [chunk.choices[0] for chunk in chunks]


def test_a_bare_prompt_takes_the_policys_rule_and_the_log_has_it_whole(http):
    outcome = http.post("/v1/run", json={"prompt": PROMPT}).json()
    assert (outcome["status"], len(outcome["reply_ids"])) == ("committed", 4)
    assert ("grey" in outcome["text"], outcome["steered"][0]["instead"]) == (False, " grey")
    run = StoredRun.find(http.service.ledger.store, outcome["run_id"])
    assert encode(run.subject.policy.policy) == encode(NO_GREY)
    assert outcome["policy"] == {"name": "no grey", "digest": run.terms.policy.digest.hex()}
    assert verify_log(http.service.ledger.store.folder, replay=True).status == "verified"


def test_a_request_tightens_it_and_cannot_loosen_it(http):
    with Client(http.url, TOKEN) as client:
        asked = Rule(never=["red"], max_tokens=100, max_energy=20)
        rule = client.run({"prompt": PROMPT, "rule": asked}).rule
    assert (list(rule.never), rule.max_tokens, rule.max_energy) == (["grey", "red"], 4, 20)
    reply = say(http, max_tokens=100, extra_body={"structured_outputs": {"choice": ["grey", "a"]}})
    assert (reply.choices[0].message.content, reply.replaycert["policy"]) == ("a", "no grey")


def test_a_target_that_keeps_it_is_bound_to_it(http):
    outcome = http.post("/v1/run", json={"prompt": PROMPT, "target": "red"}).json()
    assert (outcome["text"], outcome["policy"]["name"]) == ("red", "no grey")
    assert http.post("/v1/commit", json={"run_id": outcome["run_id"], "more": 1}).status_code == 422


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"target": "GREY"}, "breaks `never`"),
        ({"target": "one two three four"}, "breaks `max_tokens`"),
        ({"target": "red", "more": 3}, "nothing certifies `more`"),
        ({"target": "red", "candidates": ["blue"], "protocol": "paper"}, "selects from a list"),
        ({"rule": {"one_of": ["grey"]}}, "bans every string"),
    ],
)
def test_nothing_gets_round_it(http, body, cause):
    response = http.post("/v1/run", json={"prompt": PROMPT} | body)
    assert (response.status_code, cause in response.json()["detail"]) == (422, True)


def test_a_run_from_before_it_is_neither_committed_nor_repeated(http):
    commit = http.post("/v1/commit", json={"run_id": http.unbound})
    retry = http.post("/v1/run", json=EASY.to_dict(), headers={"Idempotency-Key": "from before"})
    for response in (commit, retry):
        assert (response.status_code, "not bound" in response.json()["detail"]) == (422, True)
    assert http.service.outcome(http.unbound).status == "certified"


def test_an_abstention_gives_the_fallback_and_says_whose_it_is(http):
    reply = say(http, extra_body=HOPELESS)
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason) == ("Ask a person.", "content_filter")
    assert (reply.replaycert["status"], reply.replaycert["source"]) == ("abstained", "fallback")
    assert reply.usage.completion_tokens == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_missed_deadline_is_an_error_and_no_fallback(http, stream):
    with pytest.raises(openai.InternalServerError, match="deadline") as refused:
        say(http, stream=stream, extra_body={"deadline": 1e-9})
    assert (refused.value.status_code, refused.value.response.headers["Retry-After"]) == (503, "2")


def test_a_form_that_does_not_end_gives_length_and_no_content_or_fallback(http):
    reply, chunks = say(http, response_format=STRING), say_in_chunks(http, response_format=STRING)
    [choice] = reply.choices
    assert choice.message.to_dict() == {"role": "assistant", "content": None, "refusal": None}
    assert (choice.finish_reason, reply.replaycert["source"]) == ("length", None)
    assert [(each.delta.to_dict(), each.finish_reason) for each in chunks] == [
        ({"role": "assistant"}, None),
        ({}, "length"),
    ]
    with chat_client(http) as client, pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(model="any", messages=HELLO, response_format=STRING)


def test_a_fallback_that_the_request_bans_becomes_a_refusal(http):
    reply = say(http, extra_body=HOPELESS | {"bad_words": ["person"]})
    message = reply.choices[0].message
    assert (message.content, reply.replaycert["source"]) == (None, "refusal")
    assert message.refusal == "No reply could be certified."
    with chat_client(http) as client:
        after = client.chat.completions.create(model="any", messages=[*HELLO, message, *HELLO])
    assert (
        message.refusal
        in StoredRun.find(http.service.ledger.store, after.id).subject.cell.prompt_text
    )


def test_a_reply_that_the_validator_refuses_is_not_given(http, monkeypatch):
    monkeypatch.setattr(run_audit, "why_refused", lambda *_: Refusal("validator", "it is wrong"))
    reply = say(http)
    assert (reply.replaycert["status"], reply.replaycert["source"]) == ("abstained", "fallback")


def test_the_validators_refusal_gives_its_cause_unless_that_is_banned(http, monkeypatch):
    def refusal(*banned):
        return say(http, extra_body={"bad_words": ["person", *banned]}).choices[0].message.refusal

    monkeypatch.setattr(reply_check, "breach", lambda *_, **__: "stop")
    assert refusal() == (
        "No reply could be certified: the validator refuses the reply: it breaks the rule's `stop`."
    )
    assert refusal("stop") == "No reply could be certified."


def test_a_policy_with_a_form_refuses_a_requests_own(model, store):
    policy = Policy(name="labels", rule=Rule(one_of=["yes", "no"], max_energy=20))
    with in_thread(model, store, policy=policy, first=ROOMY) as http:
        assert say(http).choices[0].message.content in ("yes", "no")
        with pytest.raises(openai.BadRequestError) as refused:
            say(http, response_format={"type": "json_object"})
        assert refused.value.param == "response_format"
        tools = [{"type": "function", "function": {"name": "on"}}]
        with pytest.raises(openai.BadRequestError, match="`tools` is refused"):
            say(http, tools=tools)
        assert say(http, tools=tools, tool_choice="none").choices[0].finish_reason == "stop"
        for body in ({"rule": {"regex": "yes"}}, {"target": "red"}):
            assert http.post("/v1/run", json={"prompt": PROMPT} | body).status_code == 422


def test_another_policy_of_the_same_name_does_not_commit_its_runs(model, store):
    with in_thread(model, store, policy=NO_GREY, first=ROOMY) as http:
        run_id = http.post("/v1/certify", json={"prompt": PROMPT, "target": "red"}).json()["run_id"]
    with Runtime(model, store=store) as runtime, pytest.raises(BadInput, match="`more`"):
        runtime.commit(run_id, more=1)
    for policy, status in ((replace(NO_GREY, rule=Rule(never=["red"])), 422), (NO_GREY, 200)):
        with in_thread(model, store, policy=policy) as http:
            assert http.post("/v1/commit", json={"run_id": run_id}).status_code == status


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ('name = "p"\nfallback = "A GREY day"\n[rule]\nnever = ["grey"]', [], "fallback holds"),
        ('name = "p"\nfallback = " "\n[rule]\nnever = ["grey"]', [], "a fallback is text"),
        ('name = "p"\n[rule]\nnever = ["grey"]\nfallback = "x"', [], "above the line"),
        ('name = "p"\nnever = ["grey"]', [], "no key 'never'"),
        ('name = "p"', [], "[rule] table"),
        ('[rule]\nnever = ["grey"]', [], "`name`"),
        ('name = "p"\n[rule]\nregex = "a\\\\b"', [], "cannot be served"),
        ('name = "p"\n[rule]\nnever = ["a"]', ["--protocol", "paper"], "selects from a list"),
    ],
)
def test_a_policy_that_cannot_be_served_stops_the_daemon(
    cli, model, tmp_path, monkeypatch, text, flags, cause
):
    monkeypatch.setattr("replaycert.terminal.options.show_events", lambda _: None)
    (path := tmp_path / "policy.toml").write_text(text)
    flags = "--token-file", tmp_path / "token", "--model", model, "--policy", path, *flags
    done = cli("serve", "--port", 0, *flags)
    assert (done.code, cause in done.err) == (2, True)
