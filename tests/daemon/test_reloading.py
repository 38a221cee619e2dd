"""Tokens and policies, changed under a running daemon."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from replaycert import verify_log
from replaycert.daemon import request_handler
from replaycert.engine.executor import Executor
from replaycert.formats.token_file import add_token, revoke_token
from tests.cells import PROMPT
from tests.daemon.named_tokens import CHAT, HELLO, bearer, policy_text, with_tokens
from tests.daemon.serving import in_process, until

FIRST = policy_text("first", "~", above='fallback = "The first."')
SECOND = policy_text("second", "^", above='fallback = "The second."').replace("12", "3")
KEY = {"Idempotency-Key": "k"}
BARE = {"prompt": PROMPT}


@pytest.fixture
def http(model, tmp_path):
    with with_tokens(model, tmp_path, FIRST, shop="chat") as connected:
        yield connected


def policy_of(http, token):
    return http.post(CHAT, json=HELLO, headers=bearer(token)).json()["replaycert"]["policy"]


def change(http, text=SECOND):
    http.files.policy_file.write_text(text)
    http.reload()


def test_a_token_has_its_own_policy_or_else_the_daemons(http, tmp_path):
    (own := tmp_path / "own.toml").write_text(policy_text("own", "~"))
    _, http.tokens["own"] = add_token(http.files.tokens_file, "own", "chat", own)
    http.reload()
    names = "shop", "operator", "own"
    assert [policy_of(http, http.tokens[name]) for name in names] == ["first", "first", "own"]
    own.write_text(policy_text("later", "~"))
    change(http)
    assert [policy_of(http, http.tokens[name]) for name in names] == ["second", "second", "later"]
    assert verify_log(http.handler.store.folder).status == "verified"


def test_a_list_is_read_again_though_its_policys_file_is_the_same(http, tmp_path):
    (listed := tmp_path / "banned.txt").write_text("one")
    change(http, 'name = "n"\n[rule]\nnever = [{ file = "banned.txt" }]\nmax_tokens = 2')
    listed.write_text("two")
    assert http.post("/v1/run", json=BARE).json()["rule"]["never"] == ["one"]
    http.reload()
    assert http.post("/v1/run", json=BARE).json()["rule"]["never"] == ["two"]


def test_any_bad_file_leaves_everything_as_it_was(http, tmp_path, caplog):
    files, own = http.files, tmp_path / "own.toml"
    own.write_text(FIRST)
    _, added = add_token(files.tokens_file, "added", "chat", own)
    revoke_token(files.tokens_file, "shop")
    files.policy_file.write_text(SECOND)
    unservable = 'name = "n"\n[rule]\nregex = "abcdefgh{40}"\nmax_tokens = 1'
    faults = [
        (files.policy_file, "name = ", "policy.toml"),
        (own, unservable, "cannot be served"),
        (own, None, "own.toml"),
        (files.tokens_file, "{", "not a file that `token add` wrote"),
        (files.tokens_file, None, "cannot use the tokens"),
        (files.token_file, "short", "8 or more"),
        (files.token_file, None, "cannot read a token"),
    ]
    for count, (path, text, cause) in enumerate(faults, start=1):
        good = path.rename(tmp_path / "good")
        if text:
            path.touch(mode=0o600)
            path.write_text(text)
        http.reload()
        good.replace(path)
        event = json.loads([each for each in caplog.messages if "config_" in each][-1])
        assert (event["event"], cause in event["why"]) == ("config_refused", True)
        assert policy_of(http, http.tokens["shop"]) == "first"
        assert http.get("/v1/models", headers=bearer(added)).status_code == 401
        metrics = http.get("/metrics").text
        assert f'config_reloads_total{{result="refused"}} {count}.0' in metrics
        assert "replaycert_config_ok 0.0" in metrics
    http.reload()
    assert (policy_of(http, added), policy_of(http, http.tokens["operator"])) == ("first", "second")
    assert http.get("/v1/models", headers=bearer(http.tokens["shop"])).status_code == 401
    assert "replaycert_config_ok 1.0" in http.get("/metrics").text


def test_a_run_in_flight_keeps_its_policy_and_a_retry_does_not_join_it(http, hold):
    gate = hold(Executor, "_restore")
    hopeless = HELLO | {"structured_outputs": {"choice": ["|"]}, "max_energy": 1e-9}
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(http.post, CHAT, json=hopeless, headers=KEY)
        until(lambda: gate.calls)
        change(http)
        retry = http.post(CHAT, json=hopeless, headers=KEY)
        gate.set()
        reply = first.result().json()
    assert (retry.status_code, "not bound" in retry.text) == (400, True)
    assert reply["replaycert"]["policy"] == "first"
    assert reply["choices"][0]["message"]["content"] == "The first."


def test_a_stream_may_wait_for_the_commit_of_its_run_in_flight(http, hold):
    """As `Client.stream` does, once the run is certified."""
    commit = hold(http.service.ledger, "commit")
    waits = hold(request_handler, "check_more_after", may_go=True)
    later = {"Prefer": "respond-async"}
    run_id = http.post("/v1/run", json=BARE, headers=later).json()["run_id"]
    until(lambda: commit.calls)
    change(http)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(http.post, "/v1/commit", json={"run_id": run_id})
        until(lambda: waits.calls)
        commit.set()
        outcome = waiting.result().json()
    assert (outcome["status"], outcome["policy"]["name"]) == ("committed", "first")


def test_a_certificate_and_a_key_outlast_only_a_reload_that_keeps_their_policy(http):
    first, uncommitted = (http.post("/v1/certify", json=BARE).json()["run_id"] for _ in "ab")
    answered = http.post(CHAT, json=HELLO, headers=KEY).json()
    change(http, f"# Only a comment is new.\n{FIRST}")
    committed = http.post("/v1/commit", json={"run_id": first}).json()
    assert committed["status"] == "committed"
    assert http.post(CHAT, json=HELLO, headers=KEY).json() == answered
    change(http)
    assert http.post("/v1/commit", json={"run_id": first}).json() == committed
    for refused in (
        http.post("/v1/commit", json={"run_id": uncommitted}),
        http.post(CHAT, json=HELLO, headers=KEY),
    ):
        assert (refused.is_client_error, "not bound" in refused.text) == (True, True)
    assert http.service.outcome(uncommitted).status == "certified"


def test_a_key_that_got_no_answer_begins_anew_under_the_new_policy(http):
    assert http.post(CHAT, json=HELLO | {"deadline": 1e-9}, headers=KEY).status_code == 503
    change(http)
    first, again = (http.post(CHAT, json=HELLO, headers=KEY).json() for _ in "ab")
    assert (first["replaycert"]["policy"], again) == ("second", first)


@pytest.mark.slow
def test_sighup_reloads_a_daemon_and_never_ends_it(model, store, tmp_path, cli):
    tokens, policy = tmp_path / "tokens.json", tmp_path / "policy.toml"
    policy.write_text(FIRST)
    with in_process(model, store, "--tokens", tokens, "--policy", policy) as http:
        added = cli("token", "add", "shop", "--tokens", tokens, "--scope", "chat", "--json")
        shop = added.json["token"]
        policy.write_text("name = ")
        http.process.send_signal(signal.SIGHUP)
        until(lambda: "config_refused" in http.log.read_text())
        assert http.get("/v1/models", headers=bearer(shop)).status_code == 401
        policy.write_text(SECOND)
        http.token_file.write_text("the-operators-next")
        http.process.send_signal(signal.SIGHUP)
        until(lambda: "config_reloaded" in http.log.read_text())
        assert (policy_of(http, shop), policy_of(http, "the-operators-next")) == ("second",) * 2
        assert http.get("/v1/models").status_code == 401
        http.process.terminate()
        assert http.process.wait(30) == 0
    assert ('"caller": "shop"' in http.log.read_text(), shop in http.log.read_text()) == (
        True,
        False,
    )
